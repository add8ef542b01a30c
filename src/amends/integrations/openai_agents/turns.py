"""The turns of one run's tool calls.

The SDK makes a call again only when a paused state is resumed. So each call gets a turn of its own, and those of
paused calls are saved in the state.
"""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from agents import RunContextWrapper, ToolApprovalItem

from amends.adapters.agents import CallId, ModelCall, digest

_SAVED = "amends_turns"
current_turns: ContextVar["Turns | None"] = ContextVar("amends.openai_agents.turns", default=None)


class Turns:
    """Holds the ids of the calls that are proposed or paused, until each is made. Sub-agents share their parent's."""

    def __init__(self) -> None:
        self._waiting: dict[str, CallId] = {}  # by digest

    def __enter__(self) -> Self:
        self._token = current_turns.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        current_turns.reset(self._token)

    def propose(self, context: RunContextWrapper[Any], call_id: str, tool: str, arguments: str | None) -> CallId:
        """Returns a call's id, and keeps it for `take`."""
        call = self.take(context, call_id, tool, arguments)
        return self._waiting.setdefault(call.digest, call)

    def take(self, context: RunContextWrapper[Any], call_id: str, tool: str, arguments: str | None) -> CallId:
        """Returns the id of a call that is being made. An equal call after it gets another."""
        call = _digest(call_id, tool, arguments)
        position = len(context.turn_input) + context.usage.requests
        return self._waiting.pop(call, None) or ModelCall.identify(call, position, os.urandom(8).hex(), resumable=True)

    def forget(self, call: CallId) -> None:
        self._waiting.pop(call.digest, None)

    def save(self, context: RunContextWrapper[Any], paused: Iterable[ToolApprovalItem]) -> list[CallId]:
        """Puts the paused calls' turns in `tool_input`, which a state saves and only a sub-agent's context uses."""
        calls = [self.propose(context, item.call_id or "", item.name or "", item.arguments) for item in paused]
        if context.tool_input is None or _saved(context):
            context.tool_input = {_SAVED: dict(calls)}
        return calls

    def restore(
        self, context: RunContextWrapper[Any] | None, paused: Iterable[ToolApprovalItem]
    ) -> dict[CallId, ToolApprovalItem]:
        """Takes back what `save` put in a state, and returns the paused calls by id."""
        items = {_digest(item.call_id or "", item.name or "", item.arguments): item for item in paused}
        self._waiting = {call: CallId(call, _saved(context).get(call)) for call in items}
        return {self._waiting[call]: item for call, item in items.items()}


def _saved(context: RunContextWrapper[Any] | None) -> dict[str, str]:
    saved = context and context.tool_input
    return saved.get(_SAVED, {}) if isinstance(saved, dict) else {}


def _digest(call_id: str, tool: str, arguments: str | None) -> str:
    with suppress(ValueError):
        return digest(call_id, tool, json.loads(arguments or "{}"))
    return digest(call_id, tool, arguments)
