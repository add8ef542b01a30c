"""The SDK's `Runner`, which alone sees a run's interruptions and the answers to them."""

import asyncio
from operator import attrgetter
from typing import Any, TypeAlias, Unpack

import agents
from agents import Agent, RunResult, RunResultStreaming, RunState, ToolApprovalItem, TResponseInputItem
from agents.run_config import RunOptions

from amends import Scope
from amends.adapters import private_names
from amends.adapters.agents import Answer, active_scope, record_answers, suspend
from amends.integrations.openai_agents.tools import ProtectedTool
from amends.integrations.openai_agents.turns import Turns

with private_names("openai-agents"):  # a state takes answers, but has no public way to read them back
    attrgetter("_context", "_find_nested_approval_state")(RunState)

Input: TypeAlias = str | list[TResponseInputItem] | RunState[Any]


class Runner:
    """Use it in place of `agents.Runner`. `answered_by` names who approved or rejected what is in a resumed state."""

    @staticmethod
    async def run(
        starting_agent: Agent[Any], input: Input, *, answered_by: str | None = None, **options: Unpack[RunOptions[Any]]
    ) -> RunResult:
        turns = await asyncio.to_thread(_resume, input, answered_by) if isinstance(input, RunState) else Turns()
        with turns:
            result = await agents.Runner.run(starting_agent, input, **options)
        _note_pauses(active_scope(), turns, result)
        return result

    @staticmethod
    def run_sync(
        starting_agent: Agent[Any], input: Input, *, answered_by: str | None = None, **options: Unpack[RunOptions[Any]]
    ) -> RunResult:
        with _resume(input, answered_by) if isinstance(input, RunState) else Turns() as turns:
            result = agents.Runner.run_sync(starting_agent, input, **options)
        _note_pauses(active_scope(), turns, result)
        return result

    @staticmethod
    def run_streamed(
        starting_agent: Agent[Any], input: Input, *, answered_by: str | None = None, **options: Unpack[RunOptions[Any]]
    ) -> RunResultStreaming:
        """Read the stream to its end inside the scope."""
        with _resume(input, answered_by) if isinstance(input, RunState) else Turns() as turns:
            result = agents.Runner.run_streamed(starting_agent, input, **options)
        scope = active_scope()
        assert result.run_loop_task is not None
        result.run_loop_task.add_done_callback(lambda _: _note_pauses(scope, turns, result))
        return result


def _note_pauses(scope: Scope | None, turns: Turns, result: RunResult | RunResultStreaming) -> None:
    if scope is not None and result.interruptions:
        for call in turns.save(result.context_wrapper, result.interruptions):
            suspend(scope, call)


def _resume(state: RunState[Any], by: str | None) -> Turns:
    """Records the state's answers in the ledger, and lets the calls that were decided in the ledger go on."""
    turns = Turns()
    if (scope := active_scope()) is None:
        return turns
    items = turns.restore(state._context, state.get_interruptions())
    answers = {call: answer for call, item in items.items() if (answer := _answer(state, item, by))}
    approvals = record_answers(scope, answers)
    pending = approvals.pending()
    for call, item in items.items():
        scope.resume(call)
        if call in answers:
            if not answers[call].approved:
                turns.forget(call)
        elif approvals.first(call) not in (None, *pending) and _only_we_ask(item):
            state.approve(item)  # if it was rejected, the call says so and has no effect
    return turns


def _answer(state: RunState[Any], item: ToolApprovalItem, by: str | None) -> Answer | None:
    while nested := state._find_nested_approval_state(item):
        state, item = nested
    if (context := state._context) is None or not (item.name and item.call_id):
        return None
    where: dict[str, Any] = {"tool_namespace": item.tool_namespace, "existing_pending": item}
    approved = context.get_approval_status(item.name, item.call_id, **where)
    if approved is None:
        return None
    return Answer(approved, by, None if approved else context.get_rejection_message(item.name, item.call_id, **where))


def _only_we_ask(item: ToolApprovalItem) -> bool:
    tools = (tool for tool in item.agent.tools if isinstance(tool, ProtectedTool))
    return any(tool.qualified_name == item.qualified_name and tool.own_needs_approval is False for tool in tools)
