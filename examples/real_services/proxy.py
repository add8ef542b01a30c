"""A TCP proxy that can lose a reply after the server has acted on the request."""

import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Self

HOST = "127.0.0.1"


class Proxy(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, server_port: int) -> None:
        super().__init__((HOST, 0), Relay)
        self.server_port = server_port
        self.port = self.server_address[1]
        self.doomed: list[bytes] = []

    def drop_reply_to(self, marker: bytes) -> None:
        """Let the next request that contains `marker` through, and hang up when it is answered."""
        self.doomed.append(marker)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.server_close()


class Relay(BaseRequestHandler):
    server: Proxy

    def handle(self) -> None:
        client = self.request
        upstream = socket.create_connection((HOST, self.server.server_port))
        with upstream, suppress(ConnectionError):
            request = b""
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if source is client:
                    request += data
                    upstream.sendall(data)
                elif self.reply_is_doomed(request):
                    return
                else:
                    request = b""
                    client.sendall(data)

    def reply_is_doomed(self, request: bytes) -> bool:
        for marker in self.server.doomed:
            if marker in request:
                self.server.doomed.remove(marker)
                return True
        return False
