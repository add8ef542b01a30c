"""Decorated tools in an `MCPServer`."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel
from mcp import MCPError
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.extension import Extension, ToolBinding
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.resolve import returns_input_required
from mcp.types import CallToolRequestParams

from amends import Deferred, DefinitionError, Orchestrator, Scope
from amends.definition.context import place
from amends.definition.options import Duration, seconds
from amends.definition.tool import Tool
from amends.integrations.mcp.controls import control_tools, explain
from amends.integrations.mcp.held import HeldScope
from amends.integrations.mcp.session import IDLE, Session, identified, unfinished_runs
from amends.integrations.mcp.unheard import Made, take_up
from amends.runtime.threads import running_loop

Request: TypeAlias = ServerRequestContext[Any, Any]


class Amends(Extension):
    """Makes each call of a decorated tool a step: `MCPServer("trips", extensions=[Amends(orchestrator)])`.

    `client` names the conversation that a request belongs to. Over HTTP, where many share a server, it is required.
    A run ends after `idle` seconds without a call.
    """

    identifier = "amends.sagas/runs"

    def __init__(
        self, orchestrator: Orchestrator, *, client: Callable[[Request], str] | None = None, idle: Duration = IDLE
    ) -> None:
        self._orchestrator, self._client, self._idle = orchestrator, client, seconds("Amends", "idle", idle)

    def tools(self) -> Sequence[ToolBinding]:
        def session() -> Session:
            here = place.get()
            if not isinstance(here, _Request):
                raise ToolError("this tool works only in a client's request")
            return here.session()

        return control_tools(session)

    @asynccontextmanager
    async def extension_lifespan(self) -> AsyncIterator[Callable[[str], Session]]:
        orchestrator, stop = self._orchestrator, asyncio.Event()
        unfinished, sessions = await unfinished_runs(orchestrator), []

        @cache
        def session_of(client: str) -> Session:
            sessions.append(Session(orchestrator, {"mcp": client}, self._idle, unfinished))
            return sessions[-1]

        worker = asyncio.create_task(orchestrator.awork(stop))
        try:
            yield session_of
        finally:
            with anyio.CancelScope(shield=True):
                stop.set()
                await asyncio.gather(worker, *(session.close() for session in sessions))

    async def intercept_tool_call(
        self, params: CallToolRequestParams, ctx: Request, call_next: CallNext
    ) -> HandlerResult:
        ledger = self._orchestrator.ledger.location
        request = _Request(lambda: ctx.extension_state(self)(self._name(ctx)), ctx.meta, ledger)
        token = place.set(request)
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(request.watch)
                try:
                    outcome: HandlerResult | Exception = await call_next(ctx)
                except Exception as error:  # the group would wrap it
                    outcome = error
                request.over.set()
            await anyio.lowlevel.checkpoint_if_cancelled()  # an abandoned request must not be answered after all
        finally:
            place.reset(token)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _name(self, ctx: Request) -> str:
        if self._client is None and ctx.request is None:
            return "stdio"
        name = self._client and self._client(ctx)
        if not (name and isinstance(name, str)):
            raise DefinitionError(
                "This call was not made: the server cannot tell whose it is, and one client could undo another's work."
                " Amends(client=...) must give a name for each request."
            )
        return name


class _Request:
    """Where a tool finds itself during a request. Only a decorated one comes here, so no other begins a run."""

    def __init__(self, session: Callable[[], Session], meta: Mapping[str, Any] | None, ledger: str | None) -> None:
        self.session, self._ledger, self._loop = session, ledger, asyncio.get_running_loop()
        self._meta, self._calls = meta, itertools.count(1)
        self.over, self._abandoned = asyncio.Event(), asyncio.Event()
        self._made: list[tuple[HeldScope, Made]] = []

    async def watch(self) -> None:
        """Hears of a cancellation at once, which a handler that is waiting for a thread does not."""
        try:
            await self.over.wait()
        except asyncio.CancelledError:
            self._abandoned.set()
            raise
        for held, made in self._made:
            held.unheard.remove(made)

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._explained(tool), identified(self._meta, next(self._calls)):
            if running_loop() is self._loop:
                raise DefinitionError(f"{tool.name} was not called: it is sync; use asyncio.to_thread to call it")
            made, scope, part = asyncio.run_coroutine_threadsafe(self._join(tool, args, kwargs), self._loop).result()
            try:
                if not made.succeeded:
                    made.result, made.succeeded = scope.call(tool, args, kwargs), True
                return _unless_queued(made.result)
            finally:
                self._loop.call_soon_threadsafe(part)

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._explained(tool), identified(self._meta, next(self._calls)):
            made, scope, part = await self._join(tool, args, kwargs)
            try:
                if not made.succeeded:
                    made.result, made.succeeded = await scope.acall(tool, args, kwargs), True
                return _unless_queued(made.result)
            finally:
                part()

    async def _join(
        self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Made, Scope, Callable[[], None]]:
        """The call, the scope to make it in unless it has succeeded already, and what to do afterwards."""
        if returns_input_required(tool.action.function.fn):
            raise DefinitionError(
                f"{tool.name} was not called: a question that it returned would pass for its result."
                " Ask through a Resolve(...) parameter."
            )
        session = self.session()
        made = Made((tool.name, tool.store_arguments(tool.by_name(args, kwargs))[0]), self._abandoned)
        held = await session.join(*made.call)

        def part() -> None:
            made.ended.set()
            session.part(held)

        if not tool.read_only:
            try:
                await take_up(held.unheard, made)
            except BaseException:
                part()
                raise
            held.unheard.append(made)
            self._made.append((held, made))
        return made, held.scope, part

    @contextmanager
    def _explained(self, tool: Tool) -> Iterator[None]:
        """The SDK hides the text of any exception but its own."""
        try:
            yield
        except (ToolError, MCPError):
            raise
        except Exception as error:
            raise ToolError(explain(tool.name, error, self._ledger)) from error


def _unless_queued(result: Any) -> Any:
    if isinstance(result, Deferred):
        raise ToolError(result)  # only an error may stray from the tool's output schema
    return result
