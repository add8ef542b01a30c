"""What the proxy does with each message. It relays lines, so whatever it does not know passes through unchanged."""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from mcp import types
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from amends import AmbiguousCall, DefinitionError, Orchestrator, OutcomeUnknown
from amends.adapters import printable
from amends.integrations.mcp.config import Config, incompatibility, key
from amends.integrations.mcp.controls import NAMES, control_tools, explain
from amends.integrations.mcp.remote import (
    Json,
    Question,
    Refused,
    Response,
    ServerError,
    Tools,
    client_params,
    text_block,
)
from amends.integrations.mcp.session import Session, client_call_id
from amends.integrations.mcp.upstream import Upstream, decode, encode

# A client acts on these codes, so it must see them. They prove nothing, since a tool that has acted can raise them.
_FOR_THE_CLIENT = (
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.URL_ELICITATION_REQUIRED,
)


class Proxy:
    def __init__(
        self,
        config: Config,
        server: str,
        tools: Tools,
        orchestrator: Orchestrator,
        session: Session,
        upstream: Upstream,
        write: Callable[[bytes], None],
    ) -> None:
        self._rules, self._server, self._tools, self._session = config.tools, server, tools, session
        self._ledger, self._upstream, self._write = orchestrator.ledger.location, upstream, write
        self._controls: MCPServer[None] = MCPServer(log_level=None)
        for binding in control_tools(lambda: session):
            self._controls.add_tool(binding.fn, **binding.kwargs)
        self._schemas: Json = {}
        self._arrivals = asyncio.Lock()  # Calls reach the session in the order in which they came.
        self._listings: set[str | int] = set()  # ids of the `tools/list` requests that await the server
        self.calls: dict[str | int, asyncio.Task[None]] = {}
        self.introduced = asyncio.Event()  # the client has opened the connection, so we too may use it

    def from_client(self, line: bytes) -> None:
        if not isinstance(message := decode(line), dict):  # a batch, for one, could carry a call past us
            if line.strip():
                code = types.PARSE_ERROR if message is None else types.INVALID_REQUEST
                self._write(encode({"id": None, **_protocol_error(code, "send one JSON-RPC message on each line")}))
            return
        method, params, id = message.get("method"), _table(message.get("params")), _id(message.get("id"))
        if method == "tools/call" and not self._only_reads(params.get("name")):
            if id is not None:
                self.calls[id] = task = asyncio.create_task(self._serve(id, params))
                task.add_done_callback(lambda _: self.calls.pop(id, None))
        elif method == "notifications/cancelled" and (cancelled := _id(params.get("requestId"))) in self.calls:
            self.calls[cancelled].cancel()
        else:
            if method == "tools/list" and id is not None:
                self._listings.add(id)
            self._upstream.write(line.rstrip(b"\r\n") + b"\n")
        # A client may yet follow `server/discover` with a handshake, so only what comes after it counts.
        if method == "notifications/initialized":
            self.introduced.set()
        elif _has_envelope(params) and id is not None and method not in ("server/discover", "initialize"):
            self._upstream.speak_as(params["_meta"])
            self.introduced.set()

    async def from_server(self, line: bytes, message: Any) -> None:
        message = _table(message)
        if message.get("method") == "notifications/tools/list_changed":
            self._schemas = {}
        elif "method" not in message and (id := _id(message.get("id"))) in self._listings:
            self._listings.remove(id)
            if isinstance(_table(message.get("result")).get("tools"), list):
                line = encode(message | {"result": await self._listing(message["result"])})
        self._write(line)

    def _only_reads(self, name: object) -> bool:
        return isinstance(name, str) and name in self._rules and name not in self._tools

    async def _listing(self, page: Json) -> Json:
        tools = [tool for tool in page["tools"] if str(_table(tool).get("name")) in self._rules]
        for tool in tools:
            if tool["name"] in self._tools:
                tool.pop("execution", None)  # run as a task, its outcome would not come through us
        if page.get("nextCursor") is None:
            tools += map(_wire, await self._controls.list_tools())
        return page | {"tools": tools}

    async def _serve(self, id: str | int, params: Json) -> None:
        message = await self._answer(params)
        if _has_envelope(params) and "result" in message:
            message = {"result": {"resultType": "complete"} | message["result"]}
        self._write(encode(message | {"id": id}))

    async def _answer(self, params: Json) -> Json:
        name, arguments = params.get("name"), {} if params.get("arguments") is None else params["arguments"]
        if not (isinstance(name, str) and isinstance(arguments, dict) and isinstance(params.get("_meta") or {}, dict)):
            return _protocol_error(types.INVALID_PARAMS, "a call needs a name, and its arguments as an object")
        if params.get("task") is not None:
            return _protocol_error(types.METHOD_NOT_FOUND, f"{name} cannot be run as a task")
        if name not in NAMES and name not in self._tools:
            return _tool_error(
                f"{name} was not called: the proxy's config has no [{key('tools', name)}], so nothing could undo it."
                " Do not retry or work around it; tell the user."
            )
        try:
            if name in NAMES:
                async with self._arrivals:
                    pass
                return {"result": _wire(await self._controls.call_tool(name, arguments))}
            return (await self._call(name, arguments, params)).message
        except ToolError as error:
            return _tool_error(str(error.__cause__ if isinstance(error.__cause__, ToolError) else error))
        except Question as question:
            return question.response.message
        except Refused as refusal:
            return _noted(refusal.response, f"{name} failed, with no effect.", isError=True)
        except OutcomeUnknown as unknown:
            cause = unknown.__cause__
            if isinstance(cause, ServerError) and cause.error.get("code") in _FOR_THE_CLIENT:
                return {"error": cause.error | {"message": str(unknown)}}
            return _tool_error(str(unknown))
        except AmbiguousCall as repeat:
            return (
                _tool_error(str(repeat)) if repeat.result is None else _noted(Response.of(repeat.result), str(repeat))
            )
        except Exception as error:
            return _tool_error(explain(name, error, self._ledger))

    async def _call(self, name: str, arguments: Json, params: Json) -> Response:
        async with self._arrivals:
            await self._check_config(name)
        # A default target is read from the first arguments, so they go in the schema's order and not the model's.
        declared = _table(self._schemas.get(name, {}).get("properties"))
        arguments = {each: arguments[each] for each in (*declared, *arguments) if each in arguments}
        opened = await self._session.acquire(f"{self._server}.{name}", {"arguments": arguments})
        try:
            client_params.set(params)
            with client_call_id(params.get("_meta")):
                outcome = await opened.scope.bind(self._tools[name])(arguments)
        finally:
            self._session.release(opened)
        return outcome if isinstance(outcome, Response) else Response.of(outcome)

    async def _check_config(self, name: str) -> None:
        """Checks the tool's rule against the server's schemas, so that an undo that cannot work is found in time."""
        problem = partial(incompatibility, name, self._rules[name])
        if problem(self._schemas):
            self._schemas = await self._upstream.schemas()
            if found := problem(self._schemas):
                print(f"amends: {printable(found)}", file=sys.stderr, flush=True)
                raise DefinitionError(f"{name} was not called: the proxy's config is wrong. Tell the user. {found}")


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _id(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else None


def _has_envelope(params: Json) -> bool:
    return types.PROTOCOL_VERSION_META_KEY in _table(params.get("_meta"))


def _wire(model: Any) -> Json:
    return _table(model.model_dump(mode="json", by_alias=True, exclude_none=True))


def _protocol_error(code: int, message: str) -> Json:
    return {"error": {"code": code, "message": message}}


def _tool_error(text: str) -> Json:
    return {"result": {"content": [text_block(text)], "isError": True}}


def _noted(response: Response, note: str, **more: Any) -> Json:
    if not response.result:
        return response.message
    return {
        "result": response.result | {"content": [*(response.result.get("content") or ()), text_block(note)], **more}
    }
