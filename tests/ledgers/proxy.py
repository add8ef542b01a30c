"""A TCP proxy in front of the test's own server, which mishandles one chosen statement."""

import select
import socket
import threading
from contextlib import suppress

from support.processes import PATIENCE

FAULTS = ("request lost", "reply lost", "reply never comes", "request overtaken")


class Proxy:
    def __init__(self, server):
        self._server = server
        self._listening = socket.create_server(("127.0.0.1", 0))
        self._port = self._listening.getsockname()[1]
        self._marker, self._held = None, None
        self.requests, self.struck = [], threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def url(self, **query):
        return self._server.url(**query).replace(f":{self._server.port}/", f":{self._port}/")

    def strike(self, function, fault, *, number=1, meanwhile=lambda: None):
        """At that call of the schema's function. `meanwhile` runs before the client hears of any trouble."""
        self._fault, self._left, self._meanwhile = fault, number, meanwhile
        self._marker = b"sha256:" if function == "write" else f".{function}_".encode()  # `write` is prepared

    def deliver_overtaken_request(self):
        if self._held is not None:
            (upstream, request), self._held = self._held, None
            with upstream:
                _exchange(upstream, request)

    def close(self):
        with suppress(OSError):
            self._listening.shutdown(socket.SHUT_RDWR)
        self._listening.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=self._listening.accept()[:1], daemon=True).start()

    def _relay(self, client):
        with client, socket.create_connection(("127.0.0.1", self._server.port)) as upstream, suppress(OSError):
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                if not (data := source.recv(2**20)):
                    return None
                if source is client:
                    self.requests.append(data)
                    if self._marker and self._marker in data:
                        self._left -= 1
                        if self._left == 0:
                            return self._mishandle(client, upstream, data)
                (upstream if source is client else client).sendall(data)

    def _mishandle(self, client, upstream, request):
        if self._fault == "request overtaken":
            self._held = upstream.dup(), request
        elif self._fault != "request lost":
            _exchange(upstream, request)
        self._meanwhile()
        self.struck.set()
        if self._fault == "reply never comes":
            client.recv(1)


def _exchange(upstream, request):
    upstream.settimeout(PATIENCE)
    upstream.sendall(request)
    reply = b""
    while not reply.endswith(b"Z\0\0\0\5I"):  # ReadyForQuery, outside a transaction
        reply += (more := upstream.recv(2**20))
        assert more, "the server hung up"
