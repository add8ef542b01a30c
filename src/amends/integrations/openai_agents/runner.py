"""The SDK's `Runner`, which alone sees a run's interruptions and the answers to them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, Unpack

import agents
from agents import Agent, RunResult, RunResultStreaming, RunState, ToolApprovalItem, TResponseInputItem
from agents.run_config import RunOptions

from amends.integrations.bridge.answers import Answer, record_by_call
from amends.integrations.bridge.calls import active_scope, suspend
from amends.integrations.openai_agents.tools import JoinedTool, identity_of, watched
from amends.runtime.scope import Scope

Input: TypeAlias = str | list[TResponseInputItem] | RunState[Any]


class Runner:
    """Use it in place of `agents.Runner`. `answered_by` names who approved or rejected what is in a resumed state."""

    @staticmethod
    async def run(
        starting_agent: Agent[Any], input: Input, *, answered_by: str | None = None, **options: Unpack[RunOptions[Any]]
    ) -> RunResult:
        if isinstance(input, RunState):
            await asyncio.to_thread(_exchange_answers, input, answered_by)
        with _watching():
            result = await agents.Runner.run(starting_agent, input, **options)
        _note_pauses(active_scope(), result)
        return result

    @staticmethod
    def run_sync(
        starting_agent: Agent[Any], input: Input, *, answered_by: str | None = None, **options: Unpack[RunOptions[Any]]
    ) -> RunResult:
        _exchange_answers(input, answered_by)
        with _watching():
            result = agents.Runner.run_sync(starting_agent, input, **options)
        _note_pauses(active_scope(), result)
        return result

    @staticmethod
    def run_streamed(
        starting_agent: Agent[Any], input: Input, *, answered_by: str | None = None, **options: Unpack[RunOptions[Any]]
    ) -> RunResultStreaming:
        """Read the stream to its end inside the scope."""
        _exchange_answers(input, answered_by)
        with _watching():
            result = agents.Runner.run_streamed(starting_agent, input, **options)
        scope = active_scope()
        assert result.run_loop_task is not None
        result.run_loop_task.add_done_callback(lambda _: _note_pauses(scope, result))
        return result


@contextmanager
def _watching() -> Iterator[None]:
    token = watched.set(True)
    try:
        yield
    finally:
        watched.reset(token)


def _note_pauses(scope: Scope | None, result: RunResult | RunResultStreaming) -> None:
    for item in result.interruptions:
        suspend(scope, _identity(item))


def _exchange_answers(state: Input, by: str | None) -> None:
    """Records the state's answers in the ledger, and lets the calls that were decided there go on."""
    if not isinstance(state, RunState) or (scope := active_scope()) is None:
        return
    items = {_identity(item): item for item in state.get_interruptions()}
    answers = {identity: answer for identity, item in items.items() if (answer := _answer(state, item, by))}
    asked = record_by_call(scope, answers)
    pending = asked.pending()
    for identity, item in items.items():
        scope.resume(identity)
        decided = identity in asked.first and asked.first[identity] not in pending
        if decided and identity not in answers and _only_we_ask(item):
            state.approve(item)  # if it was rejected, the call says so and has no effect


def _answer(state: RunState[Any], item: ToolApprovalItem, by: str | None) -> Answer | None:
    # A state takes answers, but has no public way to read them back.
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
    tools = (tool for tool in item.agent.tools if isinstance(tool, JoinedTool))
    return any(tool.qualified_name == item.qualified_name and tool.own_needs_approval is False for tool in tools)


def _identity(item: ToolApprovalItem) -> str:
    return identity_of(item.call_id or "", item.name or "", item.arguments)
