"""The middleware that joins a graph's tool calls to the scope."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias, TypeVar

from langchain.agents.middleware import AgentMiddleware, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ValidationError

from amends import AmbiguousCall, ApprovalRequired, Deferred, DefinitionError, Scope
from amends.adapters import Tool, function_of, tool_of
from amends.adapters.agents import Answer, Approvals, ModelCall, active_scope
from amends.integrations.langchain.graph_state import SavedReply, identify, resume_values
from amends.integrations.langchain.watcher import Watcher

Graph = TypeVar("Graph", bound="Pregel[Any, Any, Any, Any]")
Reply: TypeAlias = ToolMessage | Command[Any]

_running_calls: dict[Hashable, set[asyncio.Future[None]]] = {}  # the async calls of each running node


class ApprovalAnswer(BaseModel):
    """What resumes an approval's interrupt. LangGraph hands old answers out again, so each names its approval."""

    approval: str
    type: Literal["approve", "reject"]
    by: str | None = None
    message: str | None = None


class AmendsMiddleware(AgentMiddleware[Any, Any]):
    """Passes call ids to the scope, turns approvals into interrupts, and tells the model what happened."""

    _messages_key = "messages"

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Reply]) -> Reply:
        if (scope := active_scope()) is None:
            return handler(request)
        call, reply = _Call(scope, request, self._messages_key), None
        if call.answers:
            call.record_answers()
        with call:
            reply = handler(request)
        saved = call.saved_reply(reply)
        if saved and call.is_repeat and (earlier := saved.get()):
            return earlier  # type: ignore[no-any-return]
        reply = call.finish(reply)
        if saved and call.error is None:
            saved.put(reply)
        return reply

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Reply]]
    ) -> Reply:
        if (scope := active_scope()) is None:
            return await handler(request)
        loop = asyncio.get_running_loop()
        node, ended = (loop, request.runtime.config["configurable"]["checkpoint_ns"]), loop.create_future()
        (running := _running_calls.setdefault(node, set())).add(ended)
        try:
            try:
                return await self._acall(scope, request, handler)
            finally:
                ended.set_result(None)
                running.remove(ended)
                if not running:
                    del _running_calls[node]
        except GraphInterrupt:
            if running:  # an async `ToolNode` would abandon them, and their replies would not be saved
                await asyncio.wait(running)
            raise

    async def _acall(
        self, scope: Scope, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Reply]]
    ) -> Reply:
        call, reply = _Call(scope, request, self._messages_key), None
        if call.answers:
            await asyncio.to_thread(call.record_answers)
        with call:
            reply = await handler(request)
        saved = call.saved_reply(reply)
        if saved and call.is_repeat and (earlier := await saved.aget()):
            return earlier  # type: ignore[no-any-return]
        reply = call.finish(reply)
        if saved and call.error is None:
            await saved.aput(reply)
        return reply


def tool_node(tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
    """Returns a `ToolNode` with the middleware in it, for a graph that is built by hand."""
    middleware = AmendsMiddleware()
    middleware._messages_key = options.get("messages_key", "messages")
    return ToolNode(
        tools, wrap_tool_call=middleware.wrap_tool_call, awrap_tool_call=middleware.awrap_tool_call, **options
    )


def watch(graph: Graph) -> Graph:
    """Returns a copy of an agent or compiled graph whose interrupts, from any source, leave the scope waiting."""
    _skip_tracing_span(graph)
    return graph.with_config(callbacks=[Watcher()])


def _skip_tracing_span(graph: "Pregel[Any, Any, Any, Any]") -> None:
    """Takes off the LangSmith span that `create_agent` puts around our middleware, where it is the only wrapper.

    Even with tracing off, that span costs an async call two thread switches, which is more than the middleware does.
    The tool keeps its own span. If LangGraph renames these attributes, nothing is lost but that time.
    """
    node = getattr(getattr(graph, "nodes", {}).get("tools"), "bound", None)
    for name in ("_wrap_tool_call", "_awrap_tool_call"):
        method = getattr(getattr(node, name, None), "__wrapped__", None)
        if type(getattr(method, "__self__", None)) is AmendsMiddleware:
            setattr(node, name, method)


class _Call(ModelCall):
    _interrupt_lock = threading.Lock()  # the parallel calls of one `ToolNode` share their list of answers

    def __init__(self, scope: Scope, request: ToolCallRequest, messages_key: str) -> None:
        config = request.runtime.config
        if Watcher not in map(type, getattr(config.get("callbacks"), "handlers", ())):
            raise DefinitionError(
                f"{request.tool_call['name']} was not called: if this graph paused, run {scope.run_id!r} would count"
                " as completed. Wrap the agent or compiled graph in amends.integrations.langchain.watch()."
            )
        super().__init__(scope, identify(request, messages_key))
        self._request = request
        self.answers: list[ApprovalAnswer] = []
        for value in resume_values(config):
            with suppress(ValidationError):
                self.answers.append(ApprovalAnswer.model_validate(value))

    def record_answers(self) -> None:
        approvals = Approvals(self.scope)
        for answer in self.answers:
            approvals.record(answer.approval, Answer(answer.type == "approve", answer.by, answer.message))

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._use_up_answers()
        return self._with_artifact(tool, super().call(tool, args, kwargs))

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._use_up_answers()
        return self._with_artifact(tool, await super().acall(tool, args, kwargs))

    def _use_up_answers(self) -> None:
        """LangGraph hands answers out by position, so an `interrupt` of the tool's own would be given one of ours."""
        while self.answers:
            self.answers.pop()
            with self._interrupt_lock, suppress(GraphInterrupt):
                interrupt(None)

    def _is_called_by_the_model(self, tool: Tool) -> bool:
        return tool.name == getattr(tool_of(function_of(self._request.tool)), "name", None)

    def _with_artifact(self, tool: Tool, result: Any) -> Any:
        """A tool with an artifact must return a tuple, which a stored result or a receipt may not be."""
        has_artifact = getattr(self._request.tool, "response_format", None) == "content_and_artifact"
        if not (has_artifact and self._is_called_by_the_model(tool)):
            return result
        if isinstance(result, Deferred) or self.partial_result:
            return result, None
        return tuple(result) if isinstance(result, list) else result

    @property
    def is_repeat(self) -> bool:
        return self.replayed or isinstance(self.error, AmbiguousCall)

    def saved_reply(self, reply: Reply | None) -> SavedReply | None:
        """Returns where the reply is kept, if it may be one that the ledger cannot give back whole."""
        is_plain = reply is None or (isinstance(reply, ToolMessage) and reply.artifact is None)
        needed = self.is_repeat or self.records or (self.acted and not is_plain)
        return SavedReply.of(self._request, self.id) if needed else None

    def finish(self, reply: Reply | None) -> Reply:
        """Interrupts the graph if the call needs approval, and otherwise returns what the graph is to be given."""
        if isinstance(self.error, ApprovalRequired):
            approval = self.error.approval
            question = {
                "type": "tool_approval",
                "approval": approval.id,
                "tool_call_id": self._request.tool_call["id"],
                "name": approval.tool,
                "args": approval.arguments,
                "description": str(approval),
            }
            with self._interrupt_lock:
                while True:  # an answer that it returns is to an earlier question
                    interrupt(question, response_schema=ApprovalAnswer)
        if (part := self.partial_result) and isinstance(reply, ToolMessage) and self._is_called_by_the_model(part.tool):
            return self._message(part.words(Command), "success")
        if isinstance(reply, ToolMessage) and reply.status == "error" and self.error:  # a handler has worded it
            if not self.must_be_told:
                return reply.model_copy(update={"content": self.scope.redact(reply.text)})
        elif reply is not None:
            return reply
        return self._message(self.words, "success" if isinstance(self.error, AmbiguousCall) else "error")

    def _message(self, text: str, status: Literal["success", "error"]) -> ToolMessage:
        call = self._request.tool_call
        return ToolMessage(text, name=call["name"], tool_call_id=call["id"] or "", status=status)
