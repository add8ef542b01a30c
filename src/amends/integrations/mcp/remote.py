"""A server's tools as decorated tools, made from the rules of a config."""

import hashlib
import inspect
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from amends import AmendsError, Compensation, Failed, Paused, compensable, current
from amends.integrations.mcp.config import Call, Config, Helper, Lookup, Rule, Undo

Json: TypeAlias = dict[str, Any]
CallTool: TypeAlias = Callable[[Json], Awaitable[Json]]  # from the params of `tools/call` to the whole response
Tools: TypeAlias = dict[str, Callable[[Json], Awaitable[Any]]]
KEY = "amends/key"  # in a request's `_meta`

# The client's own params, while it waits for the call. A worker makes a call without them.
client_params: ContextVar[Json | None] = ContextVar("amends.mcp.client_params", default=None)


@dataclass(frozen=True)
class Response:
    """A JSON-RPC response to `tools/call`."""

    message: Json

    @classmethod
    def of(cls, value: Any) -> "Response":
        """Builds a response whose `value` is this."""
        result: Json = {"content": [text_block(value if isinstance(value, str) else json.dumps(value))]}
        return cls({"result": result | ({"structuredContent": value} if isinstance(value, dict) else {})})

    @property
    def result(self) -> Json:
        return self.message.get("result") or {}

    @property
    def text(self) -> str:
        return "\n".join(block["text"] for block in self.result.get("content") or () if block.get("type") == "text")

    @property
    def error(self) -> str:
        """The error's text, or nothing if the response is no error."""
        if error := self.message.get("error"):
            return f"MCP error {error.get('code')}: {error.get('message')}"
        return (self.text or "an error with no text") if self.result.get("isError") else ""

    @property
    def value(self) -> Any:
        """What expressions and the ledger see: the structured content, else the text, read as JSON if it is that."""
        if (structured := self.result.get("structuredContent")) is not None:
            return structured
        with suppress(ValueError):
            if isinstance(parsed := json.loads(self.text), dict | list):
                return parsed
        return self.text


class ServerError(AmendsError):
    """An answer that does not say whether the call had an effect.

    No error code says so by itself: even "method not found" can come from a request that the tool made after acting.
    """

    def __init__(self, response: Response) -> None:
        super().__init__(response.error or "the server's answer is not a finished result")
        self.error: Json = response.message.get("error") or {}


class Refused(Failed):
    """An answer that the config's `failed_if` takes as proof of no effect."""

    def __init__(self, response: Response) -> None:
        super().__init__(response.error or response.text)
        self.response = response


class Question(Paused):
    """The server wants input from the client before it acts."""

    def __init__(self, response: Response) -> None:
        super().__init__("the server has a question for its client")
        self.response = response


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def server_name(config: Config, path: Path, command: Sequence[str]) -> str:
    """Returns the prefix of each tool's name in the ledger, so that no run is continued against another server."""
    digest = hashlib.sha256(json.dumps(list(command)).encode()).hexdigest()[:6]
    return config.name or f"{path.stem.replace('#', '')[:100]}-{digest}"


def remote_tools(server: str, config: Config, call_tool: CallTool) -> Tools:
    """Returns tools that take a call's arguments, and give a `Response`, or the `value` of an earlier one."""
    effects = {name: rule for name, rule in config.tools.items() if rule.kind != "read_only"}
    return {name: _Remote(name, rule, call_tool).decorated(server) for name, rule in effects.items()}


class _Remote:
    def __init__(self, name: str, rule: Rule, call_tool: CallTool) -> None:
        self._name, self._rule, self._call_tool = name, rule, call_tool

    def decorated(self, server: str) -> Callable[[Json], Awaitable[Any]]:
        rule = self._rule

        async def act(arguments: Json) -> Response:
            return await self._attempt(
                rule, {**(client_params.get() or {}), "name": self._name, "arguments": arguments}
            )

        async def record(result: Response) -> Any:
            return result.value

        options = _call_options(rule)
        if rule.undo:
            options["correct" if rule.kind == "mitigable" else "compensate"] = self._compensation(rule.undo)
        if rule.snapshot:
            options["snapshot"] = self._snapshot(rule.snapshot)
            options["target"] = _target(server, rule.snapshot)
        if rule.lookup:
            options["lookup"] = self._lookup(rule.lookup)
        return compensable(
            name=f"{server}.{self._name}",
            compensability=rule.kind,
            record=record,
            settle=rule.settle,
            priority=rule.priority,
            depends_on=[f"{server}.{other}" for other in rule.depends_on],
            **options,
        )(act)

    async def _attempt(self, call: Call, params: Json) -> Response:
        meta = {**(params.get("_meta") or {}), KEY: current().key}
        response = Response(await self._call_tool({**params, "_meta": meta}))
        kind = response.result.get("resultType", "complete")
        if kind == "input_required":
            raise Question(response) if call is self._rule else Refused(Response.of("the server asked for input"))
        seen = {"arguments": params["arguments"], "result": response.value, "error": response.error}
        if call.failed_if and call.failed_if.holds(seen):
            raise Refused(response)
        if response.error or kind != "complete" or not response.result:
            raise ServerError(response)
        return response

    async def _read(self, helper: Helper, data: Json) -> Response:
        response = Response(await self._call_tool({"name": helper.tool, "arguments": helper.filled(data)}))
        if response.result.get("resultType", "complete") != "complete":
            raise Failed(f"{helper.tool} did not give a finished result")
        return response

    def _compensation(self, undo: Undo) -> Compensation:
        async def compensate(arguments: Json, result: Any = None, snapshot: Any = None) -> None:
            filled = undo.filled({"arguments": arguments, "result": result, "snapshot": snapshot})
            await self._attempt(undo, {"name": undo.tool, "arguments": filled})

        # It names only what it reads: naming `result` makes it need one, and naming `snapshot` makes that its guard.
        names = ["arguments", *filter(undo.reads, ("result", "snapshot"))]
        vars(compensate)["__signature__"] = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return Compensation(
            compensate, window=undo.window, reread=None if undo.reread else False, **_call_options(undo)
        )

    def _snapshot(self, helper: Helper) -> Callable[..., Awaitable[Any]]:
        async def snapshot(arguments: Json) -> Any:
            response = await self._read(helper, {"arguments": arguments})
            if response.error:
                raise Failed(response.error)
            return response.value

        return snapshot

    def _lookup(self, lookup: Lookup) -> Callable[..., Awaitable[Any]]:
        async def look_up(arguments: Json, snapshot: Any = None) -> Response | bool | None:
            data = {"arguments": arguments, "snapshot": snapshot}
            response = await self._read(lookup, data)
            data |= {"found": response.value, "error": response.error}
            if lookup.absent_if.holds(data):
                return None
            if response.error:
                raise ServerError(response)
            return lookup.result.holds(data) and Response.of(lookup.result.value(data))

        return look_up


def _target(server: str, snapshot: Helper) -> Callable[[Json], str]:
    """A call's target is what its snapshot reads, so tools that change one document are undone newest first."""

    def target(arguments: Json) -> str:
        text = json.dumps(snapshot.filled({"arguments": arguments}), sort_keys=True)
        return f"{server}.{snapshot.tool} {hashlib.sha256(text.encode()).hexdigest()[:16]}"

    return target


def _call_options(call: Call) -> Json:
    approval = {} if call.approval is None else {"approval": call.approval}
    return {"timeout": call.timeout, "idempotent": call.idempotent, **approval}
