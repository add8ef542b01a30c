"""Decides whether a tool call in a scope is a new step, or one that the run already has."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amends.core.next_action import next_action
from amends.core.scope import split_call_id
from amends.core.spec import StepSpec
from amends.core.state import RunState
from amends.core.step import Step
from amends.errors import KeyReused


class ToolCall(NamedTuple):
    rules: StepSpec
    arguments: dict[str, Any]
    fingerprint: str  # Calls of the same tool with equal arguments have the same fingerprint.
    call_id: str | None = None
    deferred: bool = False
    proposal: bool = False  # A proposal goes only as far as finding out whether the call needs approval.
    code: str | None = None  # This field and those below are as in `StepAdded`.
    captured: str | None = None
    subject: str | None = None


class Match(NamedTuple):
    step: Step
    ambiguous: bool = False


@dataclass
class ScopeEntry:
    """What is known only to one entry of a scope, that is, to one `with` block. None of it is stored."""

    number: int
    replay: bool | None = None
    over: bool = False
    suspended: bool = False
    calls: int = 0  # This many calls are in flight.
    counted: Counter[str] = field(default_factory=Counter)  # This counts the calls so far by fingerprint, for a replay.
    # The callers of these steps left without an outcome.
    owed: dict[str, dict[str, None]] = field(default_factory=dict)
    last_with_id: dict[str, int] = field(default_factory=dict)  # Each call id last meant the step at this index.
    told: set[str] = field(default_factory=set)  # A caller has had the outcome of each of these steps.
    postponed: set[str] = field(default_factory=set)  # A caller has been told to try each of these steps again later.

    def take_up(self, fingerprint: str, name: str) -> bool:
        """Removes a step from `owed`, and returns whether it was there, so that only one caller gets it."""
        return self.owed.get(fingerprint, {}).pop(name, True) is None


def match(state: RunState, entry: ScopeEntry, call: ToolCall, key: str | None, busy: dict[str, Any]) -> Match | None:
    equals = state.scope.by_fingerprint.get(call.fingerprint)
    if key is not None and (step := _by_key(state, call, key)):
        return Match(step)
    if not equals:
        return None
    if call.call_id is not None:
        step = _by_call_id(state, entry, call.call_id, call.fingerprint)
        if step is not None and not _worth_another_try(step, entry):
            return Match(step)
    if entry.replay:
        nth = entry.counted[call.fingerprint]
        if nth < len(equals) and equals[nth].added_in < entry.number:
            return Match(equals[nth])
    for name in (*entry.owed.get(call.fingerprint, ()), *state.scope.unfinished.get(call.fingerprint, ())):
        step = state.steps[name]
        if name not in busy and not _is_sibling(step, call, entry):
            return Match(step)
    for name, step in state.scope.replaceable.get(call.fingerprint, {}).items():
        if name not in busy and next_action(state, step).what == "alternative":
            return Match(step)
    return _from_earlier_entry(equals, entry, call)


def _by_key(state: RunState, call: ToolCall, key: str) -> Step | None:
    step = state.by_key.get((call.rules.tool, key))
    if step is None or step.action.verdict in ("failed", "skipped"):
        return None
    if step.fingerprint != call.fingerprint:
        raise KeyReused(f"{call.rules.tool} was not called: {step.name} has the key {key!r}, with other arguments")
    return step


def _by_call_id(state: RunState, entry: ScopeEntry, id: str, fingerprint: str) -> Step | None:
    """Returns the equal call that had this id. An id that names no turn may be used again, so it counts in order."""
    turn, bare = split_call_id(id)
    steps = state.scope.by_call_id.get(id, [])
    if turn is None and id in entry.last_with_id:
        steps = [step for step in steps if step.index >= entry.last_with_id[id]]
    elif turn is not None:  # An earlier entry may have given the id without its turn.
        earlier = state.scope.by_call_id.get(bare, ())
        steps = steps + [step for step in earlier if step.added_in < entry.number and len(step.call_ids) == 1]
    equals = [step for step in steps if step.fingerprint == fingerprint]
    unfinished = (step for step in equals if step.action.verdict is None and not (entry.replay or step.deferred))
    return next(unfinished, equals[0]) if equals else None


def _worth_another_try(step: Step, entry: ScopeEntry) -> bool:
    """Whether a repeated call id is a framework's real retry, because the call that it just saw had no effect."""
    return step.name in entry.told and (step.action.verdict == "failed" or step.rules.read_only)


def _is_sibling(step: Step, call: ToolCall, entry: ScopeEntry) -> bool:
    """Whether the step is an equal call, made beside this one under another call id, and not yet tried."""
    if step.serial or step.name in entry.postponed:
        return False
    other_id = call.call_id is not None and bool(step.call_ids) and call.call_id not in step.call_ids
    return other_id and step.added_in == entry.number and step.action.verdict is None


def _from_earlier_entry(equals: list[Step], entry: ScopeEntry, call: ToolCall) -> Match | None:
    made: Step | None = None
    for step in equals:
        if step.added_in >= entry.number:
            break
        action = step.action
        refused_meanwhile = action.refusal in ("rejected", "expired") and step.touched_in >= entry.number - 1
        if refused_meanwhile and step.name not in entry.told:
            return Match(step)
        made_just_now = step.touched_in >= entry.number and step.name in entry.told
        if not made_just_now and (action.verdict == "succeeded" or (step.deferred and action.verdict is None)):
            made = step
    if made is None or entry.replay is not None:
        return None
    # Two approved reads would otherwise ask for approval in turn for ever.
    if call.rules.read_only and made.action.approver is None:
        return None
    return Match(made, ambiguous=True)
