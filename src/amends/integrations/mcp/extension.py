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
from amends.adapters import Duration, Tool, call_handler, running_loop, seconds
from amends.integrations.mcp.abandoned import AbandonedCall
from amends.integrations.mcp.controls import control_tools, explain
from amends.integrations.mcp.open_scope import OpenScope
from amends.integrations.mcp.session import IDLE, Session, client_call_id, unfinished_runs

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
            here = call_handler.get()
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
        token = call_handler.set(request)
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
            call_handler.reset(token)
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
    """Takes the calls of decorated tools during one request. Other tools never reach it, so they begin no run."""

    def __init__(self, session: Callable[[], Session], meta: Mapping[str, Any] | None, ledger: str | None) -> None:
        self.session, self._ledger, self._loop = session, ledger, asyncio.get_running_loop()
        self._meta, self._calls = meta, itertools.count(1)
        self.over, self._abandoned = asyncio.Event(), asyncio.Event()
        self._scope: Scope | None = None  # of the latest call
        self._made: list[tuple[OpenScope, AbandonedCall]] = []

    async def watch(self) -> None:
        """Hears of a cancellation at once, which a handler that is waiting for a thread does not."""
        try:
            await self.over.wait()
        except asyncio.CancelledError:
            self._abandoned.set()
            raise
        for opened, made in self._made:
            opened.abandoned.remove(made)

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._explained(tool), client_call_id(self._meta, next(self._calls)):
            if running_loop() is self._loop:
                raise DefinitionError(f"{tool.name} was not called: it is sync; use asyncio.to_thread to call it")
            made, scope, release = asyncio.run_coroutine_threadsafe(
                self._acquire(tool, args, kwargs), self._loop
            ).result()
            try:
                if not made.succeeded:
                    made.result, made.succeeded = scope.call(tool, args, kwargs), True
                return _unless_queued(made.result)
            finally:
                self._loop.call_soon_threadsafe(release)

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._explained(tool), client_call_id(self._meta, next(self._calls)):
            made, scope, release = await self._acquire(tool, args, kwargs)
            try:
                if not made.succeeded:
                    made.result, made.succeeded = await scope.acall(tool, args, kwargs), True
                return _unless_queued(made.result)
            finally:
                release()

    async def _acquire(
        self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[AbandonedCall, Scope, Callable[[], None]]:
        """Returns the call, the scope to make it in unless it has succeeded already, and what releases that scope."""
        if returns_input_required(tool.action.function.fn):
            raise DefinitionError(
                f"{tool.name} was not called: a question that it returned would pass for its result."
                " Ask through a Resolve(...) parameter."
            )
        session = self.session()
        made = AbandonedCall((tool.name, tool.store_arguments(tool.by_name(args, kwargs))[0]), self._abandoned)
        opened = await session.acquire(*made.tool_and_arguments)
        self._scope = opened.scope

        def release() -> None:
            made.ended.set()
            session.release(opened)

        if not tool.read_only:
            try:
                await made.adopt_result(opened.abandoned)
            except BaseException:
                release()
                raise
            opened.abandoned.append(made)
            self._made.append((opened, made))
        return made, opened.scope, release

    @contextmanager
    def _explained(self, tool: Tool) -> Iterator[None]:
        """Turns an error into a `ToolError`, because the SDK hides the text of any other."""
        try:
            yield
        except MCPError:
            raise
        except ToolError as error:
            raise ToolError(self._scope.redact(str(error)) if self._scope else str(error)) from error
        except Exception as error:
            raise ToolError(explain(tool.name, error, self._ledger, self._scope)) from error


def _unless_queued(result: Any) -> Any:
    if isinstance(result, Deferred):
        raise ToolError(result)  # only an error may stray from the tool's output schema
    return result
