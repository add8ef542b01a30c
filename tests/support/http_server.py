"""An HTTP server on loopback that answers from a script."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP, HANG, CUT_BODY, DROP_AND_DIE = "drop", "hang", "cut body", "drop and die"


class Server(ThreadingHTTPServer):
    """Each item of `script` is a status, a (status, headers) pair, or one of the ways to misbehave."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.script = []
        self.body = b""
        self.received = []
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.002,)).start()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        self.released.set()
        self.shutdown()
        self.socket.close()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(self.command)
        reply = self.server.script.pop(0)
        if reply == HANG:
            self.server.released.wait()
        elif reply == DROP_AND_DIE:
            self.server.stop()
        elif reply == CUT_BODY:
            self.send(200, {"Content-Length": "1000"})
        elif reply != DROP:
            self.send(*(reply if isinstance(reply, tuple) else (reply, {})))

    def send(self, status, headers):
        self.send_response_only(status)
        for name, value in {"Content-Length": str(len(self.server.body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(self.server.body)

    do_GET = do_POST = do_PUT = do_DELETE = answer
