"""Function tools that pass on their call ids, pause for approvals, and tell the model what happened."""

import asyncio
import copy
import inspect
import json
import keyword
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeVar, cast

import agents
from agents import FunctionTool, RunContextWrapper, default_tool_error_function, function_tool
from agents.tool_context import ToolContext
from agents.tool_guardrails import ToolGuardrailFunctionOutput, ToolInputGuardrail, ToolInputGuardrailData

from amends import ApprovalRequired, DefinitionError, NoActiveRun, Scope
from amends.adapters import Tool, call_handler, private_names, tool_of
from amends.adapters.agents import Decorate, ModelCall, OptionsByName, active_scope, advice, protect_each, withdraw
from amends.integrations.openai_agents.turns import Turns, current_turns

with private_names("openai-agents"):
    from agents.tool import set_function_tool_failure_error_function
    from agents.util._approvals import evaluate_function_tool_approval

T = TypeVar("T", bound=agents.Tool)


def protect(tools: Iterable[T], options_by_name: OptionsByName | None = None) -> list[T]:
    """Returns copies of an agent's tools that report to the scope.

    A tool that is not decorated must be listed, and then acts as if it were decorated with those options.
    """
    listed = list(tools)
    for each in listed:
        if not isinstance(each, FunctionTool) and not hasattr(each, "name"):
            raise DefinitionError(f"protect: {each!r} is not one of the SDK's tools; wrap it in function_tool")
    named = ((getattr(each, "qualified_name", each.name), each) for each in listed)
    return [
        cast(T, ProtectedTool.around(each)) if isinstance(each, FunctionTool) else each
        for each in protect_each(named, options_by_name, _decorated)
    ]


class ProtectedTool(FunctionTool):
    """A function tool whose calls go through the scope."""

    original: FunctionTool
    _step: Tool | None = None  # if its function is decorated

    @classmethod
    def around(cls, original: FunctionTool) -> "ProtectedTool":
        if isinstance(original, cls):
            return original
        protected = cls(**{each.name: getattr(original, each.name) for each in fields(FunctionTool)})
        protected.original, protected._step = original, tool_of(getattr(original, "__wrapped__", None))
        protected.on_invoke_tool = protected._invoke
        if protected._step and not protected._step.read_only:
            protected.timeout_error_function = lambda *_: advice.unknown(original.name, "it timed out")
        if protected._step and original.tool_input_guardrails:
            protected.tool_input_guardrails = [*map(_withdrawing, original.tool_input_guardrails)]
        return protected

    @property
    def __wrapped__(self) -> Any:  # type: ignore[override]
        return self.original.__wrapped__

    @property
    def needs_approval(self) -> Any:
        """Is a function only where we might ask, since the SDK then pauses on any arguments that it cannot parse."""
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
        if found := self._scope_and_turns():
            scope, turns = found
            proposal = _Proposal(scope, turns.propose(run, call_id, self.name, arguments), proposal=True)
            with suppress(_ProposalEnded, Exception), proposal:  # any error will come again in the call itself
                await self.original.on_invoke_tool(context, arguments)
            if isinstance(proposal.error, ApprovalRequired):
                return True
        if self.own_needs_approval is False:
            return False
        own = replace(self.original, needs_approval=self.own_needs_approval)
        return (await evaluate_function_tool_approval(own, run, arguments, call_id)).outcome != "invoke"

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        if (found := self._scope_and_turns()) is None:
            return await self.original.on_invoke_tool(context, arguments)
        scope, turns = found
        with ModelCall(scope, turns.take(context, context.tool_call_id, self.name, arguments)) as call:
            reply = await self.original.on_invoke_tool(context, arguments)
            if (part := call.partial_result) and (self._step or reply is part.recorded):
                return part.words()
            if call.error is None:
                return reply
            vague = isinstance(reply, str) and reply == default_tool_error_function(context, call.error)
            if not (vague or (self._step and call.must_be_told)):
                return scope.redact(reply) if isinstance(reply, str) else reply
        return call.words

    def _scope_and_turns(self) -> tuple[Scope, Turns] | None:
        """Raises for a missing scope or the wrong runner here, where the SDK does not swallow the error."""
        if self._step and call_handler.get() is None:
            raise NoActiveRun(f"{self.name} was not called: run the agent inside `with orchestrator.scope():`")
        if (scope := active_scope()) is None:
            return None
        if (turns := current_turns.get()) is None:
            raise DefinitionError(
                f"{self.name} was not called: if this agent paused, run {scope.run_id!r} would count as completed."
                " Import Runner from amends.integrations.openai_agents."
            )
        return scope, turns


def _withdrawing(guardrail: ToolInputGuardrail[Any]) -> ToolInputGuardrail[Any]:
    """Makes a guardrail fail the call that it stops, or recovery would make that call, which is approved."""

    async def guard(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
        allowed = False
        try:
            output = await guardrail.run(data)
            allowed = output.behavior["type"] == "allow"
            return output
        finally:
            if not allowed and (scope := active_scope()) and (turns := current_turns.get()):
                call = data.context
                id = turns.take(call, call.tool_call_id, call.tool_name, call.tool_arguments)
                await asyncio.to_thread(withdraw, scope, id, f"the guardrail {guardrail.get_name()}")

    return ToolInputGuardrail(guard, guardrail.get_name())


class _ProposalEnded(BaseException):
    """Ends a proposal, past the SDK's handler, which would log an `Exception` as the tool's failure."""


class _Proposal(ModelCall):
    """Finds out whether a call needs approval, and stops the tool there."""

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with suppress(Exception):
            super().call(tool, args, kwargs)
        raise _ProposalEnded

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with suppress(Exception):
            await super().acall(tool, args, kwargs)
        raise _ProposalEnded


def _decorated(tool: T, decorate: Decorate) -> T:
    if not isinstance(tool, FunctionTool):
        raise DefinitionError(
            f"protect: {tool.name} is no function tool, so its calls cannot be recorded; list it with None"
        )
    original = tool.original if isinstance(tool, ProtectedTool) else tool
    function = getattr(original, "__wrapped__", None)
    if not inspect.isroutine(function):
        return cast(T, _by_schema(original, decorate))
    rebuilt = function_tool(decorate(function), name_override=tool.name, strict_mode=tool.strict_json_schema)
    return cast(T, replace(original, on_invoke_tool=rebuilt.on_invoke_tool))


def _by_schema(tool: FunctionTool, decorate: Decorate) -> FunctionTool:
    """Decorates a tool that has no Python function of its own. The step's arguments are the model's JSON."""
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
