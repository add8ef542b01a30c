"""Starts a CalDAV server, an SMTP server and a Stripe mock, each in its own process on loopback."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .proxy import HOST, Proxy

# localstripe's own command listens on every interface, and overwrites a fixed file in /tmp.
LOCALSTRIPE = """
import sys, aiohttp.web, localstripe.server
localstripe.server.store.dump_to_disk = lambda: None
aiohttp.web.run_app(localstripe.server.app, host=sys.argv[1], port=int(sys.argv[2]))
"""


@dataclass(frozen=True)
class Servers:
    """The proxy in front of each server, and the folder that mail is delivered to."""

    caldav: Proxy
    smtp: Proxy
    stripe: Proxy
    maildir: Path


@contextmanager
def start_servers(folder: Path) -> Iterator[Servers]:
    caldav, smtp, stripe = free_ports(3)
    maildir = folder / "mail"
    commands = {
        caldav: [
            *("-m", "radicale", "--config", "", "--hosts", f"{HOST}:{caldav}"),
            *("--auth-type", "none", "--storage-filesystem-folder", str(folder / "calendars")),
        ],
        smtp: [
            *("-m", "aiosmtpd", "--nosetuid", "--listen", f"{HOST}:{smtp}"),
            *("--class", "aiosmtpd.handlers.Mailbox", str(maildir)),
        ],
        stripe: ["-c", LOCALSTRIPE, HOST, str(stripe)],
    }
    log = folder / "servers.log"
    with ExitStack() as stack:
        started = {port: stack.enter_context(python(args, log)) for port, args in commands.items()}
        for port, process in started.items():
            wait_until_listening(port, process, log)
        yield Servers(
            caldav=stack.enter_context(Proxy(caldav)),
            smtp=stack.enter_context(Proxy(smtp)),
            stripe=stack.enter_context(Proxy(stripe)),
            maildir=maildir,
        )


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


@contextmanager
def python(arguments: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, *arguments]
    with log.open("a") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until_listening(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        try:
            socket.create_connection((HOST, port)).close()
            return
        except ConnectionRefusedError:
            time.sleep(0.05)
    raise RuntimeError(f"the server for port {port} did not start:\n{log.read_text()}")
