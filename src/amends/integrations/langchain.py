"""LangChain and LangGraph: `watch(create_agent(model, tools, middleware=[AmendsMiddleware()]))`."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias, TypeVar
from uuid import UUID

from pydantic import BaseModel, ValidationError

from amends.definition.frameworks import function_of
from amends.definition.tool import Tool, tool_of
from amends.errors import AmbiguousCall, ApprovalRequired, DefinitionError
from amends.extras import needs_extra
from amends.integrations.bridge.answers import Answer, Asked
from amends.integrations.bridge.calls import ModelCall, active_scope, identify, notice, suspend
from amends.integrations.bridge.protecting import Decorate, OptionsByName, protect_each
from amends.report.model import Deferred, Report
from amends.runtime.scope import Scope

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.tools import Tool as SimpleTool
    from langchain_core.tools import tool as as_tool
    from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD
    from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
    from langgraph.errors import GraphInterrupt
    from langgraph.prebuilt import ToolNode
    from langgraph.pregel import Pregel
    from langgraph.types import Command, interrupt

__all__ = ["AmendsMiddleware", "ApprovalAnswer", "protect", "report_message", "tool_node", "watch"]

Graph = TypeVar("Graph", bound="Pregel[Any, Any, Any, Any]")
Reply: TypeAlias = ToolMessage | Command[Any]


class ApprovalAnswer(BaseModel):
    """What resumes an approval's interrupt. LangGraph hands old answers out again, so each names its approval."""

    approval: str
    type: Literal["approve", "reject"]
    by: str | None = None
    message: str | None = None


class AmendsMiddleware(AgentMiddleware[Any, Any]):
    """Passes call ids to the scope, turns approvals into interrupts, and tells the model what happened."""

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Reply]) -> Reply:
        if (scope := active_scope()) is None:
            return handler(request)
        call, reply = _Call(scope, request), None
        call.record_answers()
        with call:
            reply = handler(request)
        return call.finish(reply)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Reply]]
    ) -> Reply:
        if (scope := active_scope()) is None:
            return await handler(request)
        call, reply = _Call(scope, request), None
        if call.answers:
            await asyncio.to_thread(call.record_answers)
        with call:
            reply = await handler(request)
        return call.finish(reply)


def tool_node(tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
    """A `ToolNode` with the middleware in it, for a graph built by hand."""
    middleware = AmendsMiddleware()
    return ToolNode(
        tools, wrap_tool_call=middleware.wrap_tool_call, awrap_tool_call=middleware.awrap_tool_call, **options
    )


def watch(graph: Graph) -> Graph:
    """A copy of an agent or compiled graph whose interrupts, wherever they come from, leave the scope waiting."""
    return graph.with_config(callbacks=[_Watcher()])


def protect(
    tools: Iterable[BaseTool | Callable[..., Any]], options_by_name: OptionsByName | None = None
) -> list[BaseTool]:
    """Copies of tools that you cannot edit, as if decorated with the options listed. An unlisted tool is refused."""
    objects = (each if isinstance(each, BaseTool) else as_tool(each) for each in tools)
    return protect_each(((each.name, each) for each in objects), options_by_name, _decorated)


def report_message(report: Report) -> HumanMessage:
    """Add it to the conversation after a run has turned back, or the model believes its bookings stand."""
    return HumanMessage(notice(report))


def _decorated(tool: BaseTool, decorate: Decorate) -> BaseTool:
    hidden = getattr(tool.args_schema, "model_fields", {}).keys() - tool.args.keys()
    copied = tool.model_copy()
    for method, field in (("_run", "func"), ("_arun", "coroutine")):
        own = getattr(type(tool), method) not in (
            getattr(kind, method) for kind in (BaseTool, StructuredTool, SimpleTool)
        )
        name = method if own else field  # an inherited method only passes the call on
        if function := getattr(tool, name, None):
            vars(copied)[name] = decorate(function, {"callbacks", "run_manager", *hidden} - tool.args.keys())
    return copied


class _Call(ModelCall):
    _taking_turns = threading.Lock()  # the parallel calls of one `ToolNode` share their list of answers

    def __init__(self, scope: Scope, request: ToolCallRequest) -> None:
        call, config = request.tool_call, request.runtime.config
        super().__init__(scope, identify(call["id"], call["name"], call["args"]) if call["id"] else None)
        self._call = call
        self._has_artifact = getattr(request.tool, "response_format", None) == "content_and_artifact"
        self._step_name = getattr(tool_of(function_of(request.tool)), "name", None)
        if not any(isinstance(each, _Watcher) for each in getattr(config.get("callbacks"), "handlers", ())):
            raise DefinitionError(
                f"{call['name']} was not called: if this graph paused, run {scope.run_id!r} would count as completed."
                " Wrap the agent or compiled graph in amends.integrations.langchain.watch()."
            )
        # `interrupt` hands answers out by position, and cannot say whether it has one without pausing.
        scratchpad = config["configurable"][CONFIG_KEY_SCRATCHPAD]
        self.answers: list[ApprovalAnswer] = []
        for value in (*scratchpad.resume, scratchpad.get_null_resume(False)):
            if value is not None:
                with suppress(ValidationError):
                    self.answers.append(ApprovalAnswer.model_validate(value))

    def record_answers(self) -> None:
        if self.answers:
            asked = Asked(self.scope)
            for answer in self.answers:
                asked.record(answer.approval, Answer(answer.type == "approve", answer.by, answer.message))

    def _begin(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Uses our answers up, or an `interrupt` of the tool's own would be given one of them."""
        with self._taking_turns, suppress(GraphInterrupt):
            while self.answers:
                self.answers.pop()
                interrupt(None)
        return super()._begin(tool, args, kwargs)

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._shaped(tool, super().call(tool, args, kwargs))

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._shaped(tool, await super().acall(tool, args, kwargs))

    def _shaped(self, tool: Tool, result: Any) -> Any:
        """A tool with an artifact must return a tuple, which a recorded pair and a receipt are not."""
        if not (self._has_artifact and tool.name == self._step_name):
            return result
        return (result, None) if isinstance(result, Deferred) else tuple(result) if isinstance(result, list) else result

    def finish(self, reply: Reply | None) -> Reply:
        if isinstance(self.error, ApprovalRequired):
            approval = self.error.approval
            question = {
                "type": "tool_approval",
                "approval": approval.id,
                "tool_call_id": self._call["id"],
                "name": approval.tool,
                "args": approval.arguments,
                "description": str(approval),
            }
            with self._taking_turns:
                while True:  # an answer that it returns is to an earlier question
                    interrupt(question, response_schema=ApprovalAnswer)
        swallowed = isinstance(reply, ToolMessage) and reply.status == "error"
        if reply is not None and not (swallowed and self.must_be_told):
            return reply
        status = "success" if isinstance(self.error, AmbiguousCall) else "error"
        return ToolMessage(self.words, name=self._call["name"], tool_call_id=self._call["id"] or "", status=status)


class _Watcher(GraphCallbackHandler):
    """A thread that was interrupted holds its scope until it is run again."""

    run_inline = raise_error = True

    def __init__(self) -> None:
        self._threads: dict[UUID | None, Hashable] = {}  # of each chain that is running

    def on_chain_start(self, *_: Any, run_id: UUID, metadata: dict[str, Any] | None = None, **__: Any) -> None:
        metadata = metadata or {}
        self._threads[run_id] = thread = ("langgraph", str(metadata.get("thread_id", run_id)))
        if "langgraph_node" not in metadata and (scope := active_scope()):
            scope.resume(thread)

    def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._threads.pop(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        """Comes sooner than `on_interrupt`, which a subgraph or a stream that is dropped never gets to."""
        thread = self._threads.pop(run_id, run_id)
        if isinstance(error, GraphInterrupt):
            suspend(active_scope(), thread)

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        suspend(active_scope(), self._threads.get(event.run_id, event.checkpoint_id))
