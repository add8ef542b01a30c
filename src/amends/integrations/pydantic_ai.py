"""Pydantic AI: `Agent(model, tools=tools, capabilities=[AmendsCapability()])`."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from amends import AmbiguousCall, ApprovalRequired, DefinitionError, Report, Scope
from amends.adapters import needs_extra, private_names, signature
from amends.adapters.agents import (
    Answer,
    Approvals,
    CallId,
    Decorate,
    ModelCall,
    OptionsByName,
    active_scope,
    advice,
    digest,
    protect_each,
    record_answers,
    suspend,
)

with needs_extra("pydantic-ai"):
    import pydantic_ai
    from pydantic_ai import (
        AgentRunResult,
        CallToolsNode,
        DeferredToolRequests,
        ModelRequest,
        ModelRequestNode,
        ModelResponse,
        RunContext,
        Tool,
        ToolCallPart,
        ToolDefinition,
        ToolDenied,
        ToolFailed,
        ToolReturn,
        ToolReturnPart,
        UserPromptPart,
    )
    from pydantic_ai.capabilities import AbstractCapability, AgentNode, NodeResult
    from pydantic_ai.exceptions import ToolRetryError

with private_names("pydantic-ai"):
    _ = RunContext._answered_by  # nothing public says, before a call is made, who approved it in a handler

__all__ = ["AmendsCapability", "protect", "report_message"]

# The framework's timeout leaves a thread running. A model that then asks again means that call, not a second one.
_abandoned: WeakKeyDictionary[Scope, dict[str, CallId]] = WeakKeyDictionary()


@dataclass
class AmendsCapability(AbstractCapability[Any]):
    """Passes call ids to the scope, turns approvals into deferred tools, and tells the model what happened."""

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        if (scope := active_scope()) is None:
            return await handler(args)
        abandoned = _abandoned.get(scope)
        id = (abandoned and abandoned.pop(_without_id(call), None)) or _identify(ctx, call)
        if ctx.tool_call_approved:
            await _record(scope, _grant(ctx, call))
        try:
            with ModelCall(scope, id) as made:
                result = await handler(args)
                part = made.partial_result
                is_partial = part and result is part.recorded and not isinstance(result, ToolReturn)
                return part.words(ToolReturn) if part and is_partial else result
        except ToolRetryError as retry:
            expired = isinstance(getattr(retry.__cause__, "__context__", None), TimeoutError)
            if not (expired and made.acted and made.error is None):
                raise
            _abandoned.setdefault(scope, {})[_without_id(call)] = id
            raise ToolFailed(advice.unknown(call.tool_name, "it timed out")) from retry
        error = made.error
        if isinstance(error, ApprovalRequired):
            approval = error.approval
            if (await asyncio.to_thread(Approvals, scope)).first(id) == approval.id:
                raise pydantic_ai.ApprovalRequired({"approval": approval.id, "description": str(approval)})
        if isinstance(error, AmbiguousCall):
            return made.words
        raise ToolFailed(made.words) from error

    async def before_node_run(self, ctx: RunContext[Any], *, node: AgentNode[Any]) -> AgentNode[Any]:
        """Records a resumed run's refusals before the calls beside them are made."""
        if isinstance(node, CallToolsNode) and node.tool_call_results and (scope := active_scope()):
            refusals = {}
            for call in node.model_response.tool_calls:
                scope.resume(_digest(call))
                result = node.tool_call_results.get(call.tool_call_id)
                by = (node.tool_call_answered_by or {}).get(call.tool_call_id)
                if isinstance(result, ToolDenied):
                    refusals[_identify(ctx, call)] = Answer(False, by, result.message)
            await _record(scope, refusals)
        return node

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], result: NodeResult[Any]
    ) -> NodeResult[Any]:
        """Records what a handler refused within the run, which shows only in the reply to the model."""
        if isinstance(node, CallToolsNode) and isinstance(result, ModelRequestNode) and (scope := active_scope()):
            calls = {call.tool_call_id: call for call in node.model_response.tool_calls}
            refusals = {
                _identify(ctx, calls[part.tool_call_id]): Answer(False, part.answered_by, str(part.content))
                for part in result.request.parts
                if isinstance(part, ToolReturnPart) and part.outcome == "denied" and part.tool_call_id in calls
            }
            await _record(scope, refusals)
        return result

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        """Leaves the scope waiting if the agent has paused."""
        if isinstance(requests := result.output, DeferredToolRequests):
            for call in (*requests.approvals, *requests.calls):
                suspend(active_scope(), _digest(call))
        return result


def protect(
    tools: Iterable[Tool[Any] | Callable[..., Any]], options_by_name: OptionsByName | None = None
) -> list[Tool[Any]]:
    """Returns copies of tools, as if decorated with the options listed. An unlisted tool is refused."""
    if isinstance(tools, pydantic_ai.AbstractToolset):
        raise DefinitionError("protect takes a list of tools; for a FunctionToolset, pass toolset.tools.values()")
    objects = (each if isinstance(each, Tool) else Tool(each) for each in tools)
    return protect_each(((each.name, each) for each in objects), options_by_name, _decorated)


def report_message(report: Report) -> ModelRequest:
    """Add this to the history after a run has turned back, or the model believes that its bookings stand."""
    return ModelRequest([UserPromptPart(advice.report_for_conversation(report))])


def _decorated(tool: Tool[Any], decorate: Decorate) -> Tool[Any]:
    copied = copy.copy(tool)
    first = list(signature(tool.function).parameters)[:1]
    copied.function = decorate(tool.function, first if tool.takes_ctx else ())
    copied.function_schema = replace(tool.function_schema, function=copied.function)
    return copied


def _digest(call: ToolCallPart) -> str:
    return digest(call.tool_call_id, call.tool_name, call.args_as_dict())


def _without_id(call: ToolCallPart) -> str:
    return digest("", call.tool_name, call.args_as_dict())


def _responses(ctx: RunContext[Any]) -> list[ModelResponse]:
    return [message for message in ctx.messages if isinstance(message, ModelResponse)]


def _identify(ctx: RunContext[Any], call: ToolCallPart) -> CallId:
    """Names a call's turn by the run and the time of the model's response, which a saved history keeps."""
    responses = _responses(ctx)
    reply = f"{responses[-1].run_id} {responses[-1].timestamp.timestamp()}" if responses else str(ctx.run_id)
    return ModelCall.identify(_digest(call), len(responses), reply)


def _grant(ctx: RunContext[Any], call: ToolCallPart) -> dict[CallId, Answer]:
    """A grant with edited arguments rejects the call that the model made, and the edited one has to ask anew."""
    calls = (each for response in _responses(ctx)[-1:] for each in response.tool_calls)
    original = next((each for each in calls if each.tool_call_id == call.tool_call_id), call)
    edited = _digest(original) != _digest(call)
    note = "its arguments were edited" if edited else None
    return {_identify(ctx, original): Answer(not edited, ctx._answered_by, note)}


async def _record(scope: Scope, answers: Mapping[CallId, Answer]) -> None:
    if answers:
        await asyncio.to_thread(record_answers, scope, answers)
