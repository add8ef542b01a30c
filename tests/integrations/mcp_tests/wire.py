"""A faulty connection to a server: python wire.py FOLDER COMMAND...

It notes each call in FOLDER/calls. A file FOLDER/FAULT strikes, once, the next call that has the text in it.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

folder, proxy = Path(sys.argv[1]), os.getppid()
server = subprocess.Popen(sys.argv[2:], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
faults = {}
(folder / "proxy.pid").write_text(str(proxy))


def to_server():
    for line in sys.stdin.buffer:
        message = json.loads(line)
        if message.get("method") == "tools/call":
            with (folder / "calls").open("a") as calls:
                print(message["params"]["name"], file=calls)
            for fault in ("lose_request", "lose_reply", "hold_reply", "kill_proxy", "crash"):
                if (folder / fault).exists() and (folder / fault).read_text() in line.decode():
                    (folder / fault).unlink()
                    faults[message["id"]] = fault
        if faults.get(message.get("id")) != "lose_request":
            server.stdin.write(line)
    server.stdin.close()


def send(line, held=False):
    while held and not (folder / "release").exists():
        time.sleep(0.01)
    os.write(1, line)


threading.Thread(target=to_server, daemon=True).start()
for line in open(server.stdout.fileno(), "rb", closefd=False):  # noqa: SIM115
    match faults.get(json.loads(line).get("id")):
        case None:
            send(line)
        case "hold_reply":
            threading.Thread(target=send, args=(line, True), daemon=True).start()
        case "kill_proxy":
            os.kill(proxy, signal.SIGKILL)
        case "crash":
            os._exit(3)
os._exit(server.wait())
