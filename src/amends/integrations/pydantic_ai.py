"""Pydantic AI: `Agent(model, tools=tools, capabilities=[AmendsCapability()])`."""

from __future__ import annotations

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from amends.errors import AmbiguousCall, ApprovalRequired, DefinitionError
from amends.extras import needs_extra
from amends.integrations.bridge.answers import Answer, Asked, record_by_call
from amends.integrations.bridge.calls import ModelCall, active_scope, identify, notice, suspend, timed_out
from amends.integrations.bridge.protecting import Decorate, OptionsByName, protect_each
from amends.report.model import Report
from amends.runtime.scope import Scope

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
        ToolReturnPart,
        UserPromptPart,
    )
    from pydantic_ai.capabilities import AbstractCapability, AgentNode, NodeResult
    from pydantic_ai.exceptions import ToolRetryError

__all__ = ["AmendsCapability", "protect", "report_message"]

# The framework's timeout leaves a thread running. A model that then asks again means that call, not a second one.
_abandoned: WeakKeyDictionary[Scope, dict[str, str]] = WeakKeyDictionary()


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
        abandoned, asked_for = _abandoned.setdefault(scope, {}), identify("", call.tool_name, call.args_as_dict())
        identity = abandoned.pop(asked_for, None) or _identity(call)
        if ctx.tool_call_approved:
            await _record(scope, _grant(ctx, call))
        try:
            with ModelCall(scope, identity) as made:
                return await handler(args)
        except ToolRetryError as retry:
            expired = isinstance(getattr(retry.__cause__, "__context__", None), TimeoutError)
            if not (expired and made.acted and made.error is None):
                raise
            abandoned[asked_for] = identity
            raise ToolFailed(timed_out(call.tool_name)) from retry
        error = made.error
        if isinstance(error, ApprovalRequired):
            approval = error.approval
            if (await asyncio.to_thread(Asked, scope)).first.get(identity) == approval.id:
                raise pydantic_ai.ApprovalRequired({"approval": approval.id, "description": str(approval)})
        if isinstance(error, AmbiguousCall):
            return made.words
        raise ToolFailed(made.words) from error

    async def before_node_run(self, ctx: RunContext[Any], *, node: AgentNode[Any]) -> AgentNode[Any]:
        """A resumed run's refusals are recorded before the calls beside them are made."""
        if isinstance(node, CallToolsNode) and node.tool_call_results and (scope := active_scope()):
            refusals = {}
            for call in node.model_response.tool_calls:
                scope.resume(_cause(call))
                result = node.tool_call_results.get(call.tool_call_id)
                by = (node.tool_call_answered_by or {}).get(call.tool_call_id)
                if isinstance(result, ToolDenied):
                    refusals[_identity(call)] = Answer(False, by, result.message)
            await _record(scope, refusals)
        return node

    async def after_node_run(
        self, ctx: RunContext[Any], *, node: AgentNode[Any], result: NodeResult[Any]
    ) -> NodeResult[Any]:
        """What a handler refused within the run shows only in the reply to the model."""
        if isinstance(node, CallToolsNode) and isinstance(result, ModelRequestNode) and (scope := active_scope()):
            calls = {call.tool_call_id: call for call in node.model_response.tool_calls}
            refusals = {
                _identity(calls[part.tool_call_id]): Answer(False, part.answered_by, str(part.content))
                for part in result.request.parts
                if isinstance(part, ToolReturnPart) and part.outcome == "denied" and part.tool_call_id in calls
            }
            await _record(scope, refusals)
        return result

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        if isinstance(requests := result.output, DeferredToolRequests):
            for call in (*requests.approvals, *requests.calls):
                suspend(active_scope(), _cause(call))
        return result


def protect(
    tools: Iterable[Tool[Any] | Callable[..., Any]], options_by_name: OptionsByName | None = None
) -> list[Tool[Any]]:
    """Copies of tools that you cannot edit, as if decorated with the options listed. An unlisted tool is refused."""
    if isinstance(tools, pydantic_ai.AbstractToolset):
        raise DefinitionError("protect takes a list of tools; for a FunctionToolset, pass toolset.tools.values()")
    objects = (each if isinstance(each, Tool) else Tool(each) for each in tools)
    return protect_each(((each.name, each) for each in objects), options_by_name, _decorated)


def report_message(report: Report) -> ModelRequest:
    """Add it to the message history after a run has turned back, or the model believes its bookings stand."""
    return ModelRequest([UserPromptPart(notice(report))])


def _decorated(tool: Tool[Any], decorate: Decorate) -> Tool[Any]:
    copied = copy.copy(tool)
    first = list(inspect.signature(tool.function).parameters)[:1]
    copied.function = decorate(tool.function, first if tool.takes_ctx else ())
    copied.function_schema = replace(tool.function_schema, function=copied.function)
    return copied


def _identity(call: ToolCallPart) -> str:
    return identify(call.tool_call_id, call.tool_name, call.args_as_dict())


def _grant(ctx: RunContext[Any], call: ToolCallPart) -> dict[str, Answer]:
    """A grant with edited arguments rejects the call that the model made, and the edited one has to ask anew."""
    response = next((message for message in reversed(ctx.messages) if isinstance(message, ModelResponse)), None)
    made = (each for each in (response.tool_calls if response else ()) if each.tool_call_id == call.tool_call_id)
    original = _identity(next(made, call))
    edited = original != _identity(call)
    return {original: Answer(not edited, ctx._answered_by, "its arguments were edited" if edited else None)}


def _cause(call: ToolCallPart) -> tuple[str, str]:
    return "pydantic_ai", call.tool_call_id


async def _record(scope: Scope, answers: Mapping[str, Answer]) -> None:
    if answers:
        await asyncio.to_thread(record_by_call, scope, answers)
