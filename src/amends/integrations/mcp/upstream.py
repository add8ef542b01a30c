"""The server behind the proxy: its process, and the requests that the proxy itself makes of it."""

import asyncio
import itertools
import json
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from mcp import types

from amends import Failed, InvalidInput, Transient
from amends.integrations.mcp.remote import Json

_LONGEST_LINE = 2**30
_GRACE = 1.0  # seconds for the server to stop, before each firmer way of asking
_ENVELOPE = (types.PROTOCOL_VERSION_META_KEY, types.CLIENT_INFO_META_KEY, types.CLIENT_CAPABILITIES_META_KEY)


def server_environment() -> dict[str, str]:
    """Returns our environment, without what would let a server into the ledger."""
    return {name: value for name, value in os.environ.items() if name not in ("AMENDS_AUDIT_KEY", "AMENDS_LEDGER")}


def find_program(name: str) -> str:
    if (program := shutil.which(name)) is None:
        raise InvalidInput(f"cannot start the server: there is no program {name!r} on PATH")
    return program


def encode(message: Json) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"


def decode(line: bytes) -> Any:
    """Returns None for a line that is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(line.decode(errors="replace"))
    return None


class Upstream:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout
        self._process, self._input, self._output = process, process.stdin, process.stdout
        self._prefix, self._serial = f"amends-{os.urandom(4).hex()}-", itertools.count(1)  # apart from the client's ids
        self._pending: dict[str, asyncio.Future[Json]] = {}
        self._gone = False
        self._envelope: Json = {}

    @classmethod
    async def start(cls, command: Sequence[str]) -> "Upstream":
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            find_program(command[0]),
            *command[1:],
            stdin=pipe,
            stdout=pipe,
            env=server_environment(),
            limit=_LONGEST_LINE,
        )
        return cls(process)

    def speak_as(self, meta: Json) -> None:
        """Where the protocol has no handshake, each request says who is asking. Ours say what the client's do."""
        self._envelope = {name: meta[name] for name in _ENVELOPE if name in meta}

    def write(self, line: bytes) -> None:
        if not (self._gone or self._input.is_closing()):
            self._input.write(line)

    async def request(self, method: str, params: Json) -> Json:
        """Returns the whole response. Being cancelled cancels the request."""
        if self._gone:
            raise Transient("the server has stopped")
        id = f"{self._prefix}{next(self._serial)}"
        meta = self._envelope | (params.get("_meta") or {})
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        self._pending[id] = answer
        self.write(encode({"id": id, "method": method, "params": params | ({"_meta": meta} if meta else {})}))
        try:
            return await answer
        except asyncio.CancelledError:
            self.write(encode({"method": "notifications/cancelled", "params": {"requestId": id}}))
            raise
        finally:
            del self._pending[id]

    async def schemas(self) -> Json:
        """Returns the input schema of each tool."""
        found: Json = {}
        cursors: list[str] = []
        while True:
            response = await self.request("tools/list", {"cursor": cursors[-1]} if cursors else {})
            if not isinstance(page := response.get("result"), dict):
                raise Failed(f"the server did not list its tools ({response.get('error')})")
            found |= {tool["name"]: tool.get("inputSchema") or {} for tool in page["tools"]}
            if (cursor := page.get("nextCursor")) is None or cursor in cursors:
                return found
            cursors.append(cursor)

    async def messages(self) -> AsyncIterator[tuple[bytes, Any]]:
        """Yields each line that is meant for the client, as it came and decoded, until the server stops."""
        try:
            async for line in self._output:
                message = decode(line)
                id = message.get("id") if isinstance(message, dict) and "method" not in message else None
                if not (isinstance(id, str) and id.startswith(self._prefix)):
                    yield line, message
                elif (answer := self._pending.get(id)) and not answer.done():
                    answer.set_result(message)
        finally:
            self._gone = True
            for answer in self._pending.values():
                if not answer.done():
                    answer.set_exception(ConnectionError("the server stopped before it answered"))

    async def stop(self) -> int:
        for ask in (self._input.close, self._process.terminate, self._process.kill):
            with suppress(ProcessLookupError, TimeoutError):
                ask()
                return await asyncio.wait_for(self._process.wait(), _GRACE)
        return self._process.returncode or 0
