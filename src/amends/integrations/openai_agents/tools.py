"""Function tools that pass on their call ids, pause for approvals, and tell the model what happened."""

import asyncio
import copy
import inspect
import json
import keyword
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import agents
from agents import FunctionTool, RunContextWrapper, default_tool_error_function, function_tool
from agents.tool import set_function_tool_failure_error_function
from agents.tool_context import ToolContext
from agents.tool_guardrails import ToolGuardrailFunctionOutput, ToolInputGuardrail, ToolInputGuardrailData
from agents.util._approvals import evaluate_function_tool_approval

from amends.definition.context import place, tool_call
from amends.definition.tool import Tool, tool_of
from amends.errors import ApprovalRequired, DefinitionError, NoActiveRun
from amends.integrations.bridge.answers import withdraw
from amends.integrations.bridge.calls import ModelCall, active_scope, identify, timed_out
from amends.integrations.bridge.protecting import Decorate, OptionsByName, protect_each
from amends.runtime.scope import Scope

T = TypeVar("T", bound=agents.Tool)
watched: ContextVar[bool] = ContextVar("amends.openai_agents.watched", default=False)


def protect(tools: Iterable[T], options_by_name: OptionsByName | None = None) -> list[T]:
    """Copies of an agent's tools, joined to the scope.

    One that is not decorated must be listed, and then acts as if it were decorated with those options.
    """
    listed = list(tools)
    for each in listed:
        if not isinstance(each, FunctionTool) and not hasattr(each, "name"):
            raise DefinitionError(f"protect: {each!r} is not one of the SDK's tools; wrap it in function_tool")
    named = ((getattr(each, "qualified_name", each.name), each) for each in listed)
    return [
        cast(T, JoinedTool.around(each)) if isinstance(each, FunctionTool) else each
        for each in protect_each(named, options_by_name, _decorated)
    ]


def identity_of(call_id: str, tool: str, arguments: str | None) -> str:
    try:
        return identify(call_id, tool, json.loads(arguments or "{}"))
    except ValueError:
        return identify(call_id, tool, arguments)


class JoinedTool(FunctionTool):
    original: FunctionTool
    _step: Tool | None = None  # if its function is decorated

    @classmethod
    def around(cls, original: FunctionTool) -> "JoinedTool":
        if isinstance(original, cls):
            return original
        joined = cls(**{each.name: getattr(original, each.name) for each in fields(FunctionTool)})
        joined.original, joined._step = original, tool_of(getattr(original, "__wrapped__", None))
        joined.on_invoke_tool = joined._invoke
        if joined._step and not joined._step.read_only:
            joined.timeout_error_function = lambda *_: timed_out(original.name)
        if joined._step and original.tool_input_guardrails:
            joined.tool_input_guardrails = [*map(_binding, original.tool_input_guardrails)]
        return joined

    @property
    def __wrapped__(self) -> Any:  # type: ignore[override]
        return self.original.__wrapped__

    @property
    def needs_approval(self) -> Any:
        """A function only where we might ask, since the SDK then pauses on any arguments that it cannot parse."""
        scope = active_scope()
        if scope is None or self._step is None or self._step.defer:  # a queued call asks at the commit
            return self.own_needs_approval
        gated = self._step.action.always_asks or "approval" in self._step.action.hooks
        return self._needs_approval if gated or scope.orchestrator.has_policy else self.own_needs_approval

    @needs_approval.setter
    def needs_approval(self, value: Any) -> None:
        self.own_needs_approval = value

    async def _needs_approval(self, run: RunContextWrapper[Any], parameters: dict[str, Any], call_id: str) -> bool:
        """The SDK can pause only before it invokes a tool, so the call is first proposed."""
        arguments = json.dumps(parameters)
        context = ToolContext(run.context, tool_name=self.name, tool_call_id=call_id, tool_arguments=arguments)
        if scope := self._watched_scope():
            proposal = _Proposal(scope, identity_of(call_id, self.name, arguments))
            with suppress(_Judged, Exception), proposal:  # whatever went wrong will do so again in the call itself
                await self.original.on_invoke_tool(context, arguments)
            if proposal.needs_approval:
                return True
        if self.own_needs_approval is False:
            return False
        own = replace(self.original, needs_approval=self.own_needs_approval)
        return (await evaluate_function_tool_approval(own, run, arguments, call_id)).outcome != "invoke"

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        if (scope := self._watched_scope()) is None:
            return await self.original.on_invoke_tool(context, arguments)
        with ModelCall(scope, identity_of(context.tool_call_id, self.name, arguments)) as call:
            reply = await self.original.on_invoke_tool(context, arguments)
            if call.error is None:
                return reply
            vague = isinstance(reply, str) and reply == default_tool_error_function(context, call.error)
            if not (vague or (self._step and call.must_be_told)):
                return reply
        return call.words

    def _watched_scope(self) -> Scope | None:
        """Its errors are raised here, where the SDK does not swallow them."""
        if self._step and place.get() is None:
            raise NoActiveRun(f"{self.name} was not called: run the agent inside `with orchestrator.scope():`")
        if (scope := active_scope()) and not watched.get():
            raise DefinitionError(
                f"{self.name} was not called: if this agent paused, run {scope.run_id!r} would count as completed."
                " Import Runner from amends.integrations.openai_agents."
            )
        return scope


def _binding(guardrail: ToolInputGuardrail[Any]) -> ToolInputGuardrail[Any]:
    """The SDK runs it after the approval. What it stops must not stay approved, for recovery to make."""

    async def guard(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        allowed = False
        try:
            output = await guardrail.run(data)
            allowed = output.behavior["type"] == "allow"
            return output
        finally:
            if not allowed and (scope := active_scope()):
                call = data.context
                identity = identity_of(call.tool_call_id, call.tool_name, call.tool_arguments)
                await asyncio.to_thread(withdraw, scope, identity, f"the guardrail {guardrail.get_name()}")

    return ToolInputGuardrail(guard, guardrail.get_name())


class _Judged(BaseException):
    """Ends a proposal, past the SDK's handler, which would log an `Exception` as the tool's failure."""


class _Proposal(ModelCall):
    needs_approval = False

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with tool_call(self.identity, proposal=True):
                self.scope.call(tool, args, kwargs)
        except Exception as error:
            self.needs_approval = isinstance(error, ApprovalRequired)
        raise _Judged

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with tool_call(self.identity, proposal=True):
                await self.scope.acall(tool, args, kwargs)
        except Exception as error:
            self.needs_approval = isinstance(error, ApprovalRequired)
        raise _Judged


def _decorated(tool: T, decorate: Decorate) -> T:
    if not isinstance(tool, FunctionTool):
        raise DefinitionError(
            f"protect: {tool.name} is no function tool, so its calls cannot be recorded; list it with None"
        )
    original = tool.original if isinstance(tool, JoinedTool) else tool
    function = getattr(original, "__wrapped__", None)
    if not inspect.isroutine(function):
        return cast(T, _by_schema(original, decorate))
    rebuilt = function_tool(decorate(function), name_override=tool.name, strict_mode=tool.strict_json_schema)
    return cast(T, replace(original, on_invoke_tool=rebuilt.on_invoke_tool))


def _by_schema(tool: FunctionTool, decorate: Decorate) -> FunctionTool:
    """For a tool with no Python function of its own: the step's arguments are the JSON that the model sent."""
    unhandled = set_function_tool_failure_error_function(copy.copy(tool), None)  # or a failure would be a result

    async def call(tool_context: ToolContext[Any], **arguments: Any) -> Any:
        return await unhandled.on_invoke_tool(tool_context, json.dumps(arguments))

    context, rest = inspect.signature(call).parameters.values()
    named = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in tool.params_json_schema.get("required", ())
        if name.isidentifier() and not keyword.iskeyword(name)
    ]
    all_named = len(named) == len(tool.params_json_schema.get("properties", ())) and tool.strict_json_schema
    signature = inspect.Signature([context, *named, *([] if all_named else [rest.replace(name="_rest")])])
    vars(call)["__signature__"] = signature
    step = decorate(call)

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        parsed = None
        with suppress(ValueError):
            parsed = json.loads(arguments or "{}")
        if not isinstance(parsed, dict):
            return f"{tool.name} was not called: its arguments must be a JSON object."
        return await step(context, **parsed)

    rebuilt = _SchemaTool(**{each.name: getattr(tool, each.name) for each in fields(FunctionTool)})
    rebuilt.on_invoke_tool, rebuilt.__wrapped__ = invoke, step
    return rebuilt


class _SchemaTool(FunctionTool):
    __wrapped__: Any = None
