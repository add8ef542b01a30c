"""Keeping a call from repeating its twin: a call that it equals but for unrecorded values, or a model's set fields.

A refreshed token makes a twin, and so does a second secret payee. Nothing tells the two apart, so a twin is made like
any other call, except where an equal call would have been taken for a repeat.
"""

from collections.abc import Iterable
from typing import NamedTuple

from amends.core.matching import ScopeEntry, ToolCall, match
from amends.core.scope import split_call_id
from amends.core.state import RunState
from amends.core.step import Step
from amends.core.values import plain
from amends.define.arguments import Arguments, kind_of
from amends.define.tool import Tool
from amends.engine.scope import closed_because
from amends.errors import AmbiguousCall, OutcomeUnknown
from amends.report import advice
from amends.runtime.answers import stored_result
from amends.runtime.live import LiveRun


class _Candidate(NamedTuple):
    step: Step
    same_id: bool
    unreplayed: bool


def replay_or_refuse(
    run: LiveRun, entry: ScopeEntry, tool: Tool, arguments: Arguments, call: ToolCall, earlier: Iterable[str]
) -> ToolCall | None:
    """Returns the call, with its twin's fingerprint if it surely replays that. Raises if it may repeat its twin.

    `earlier` holds the fingerprints of likely twins from earlier entries. A proposal gets None in place of the error.
    """
    with run.lock:
        state = run.state
        if entry.over or closed_because(run) or match(state, entry, call, None, {}):
            return call
        candidates = _candidates(run, entry, call, earlier)
    for step, same_id, unreplayed in candidates:
        stored = step.arguments or {}
        if not (names := arguments.twin_differences(stored, call.arguments, state.start.format)):
            continue
        secrets = [name for name in names if "secret" in map(kind_of, (stored.get(name), call.arguments.get(name)))]
        if secrets:  # Only a turn makes an id sure: some providers use the same ids in every reply.
            is_sure = unreplayed and call.call_id in step.call_ids and all(split_call_id(call.call_id or ""))
        else:
            is_sure = same_id or (unreplayed and bool(entry.replay))
        twin = call._replace(fingerprint=step.fingerprint)
        with run.lock:
            happened = step.action.verdict == "succeeded"
            if happened and is_sure and (found := match(state, entry, twin, None, {})) and not found.ambiguous:
                return twin
        if call.proposal:
            return None
        difference = advice.difference(secrets, [name for name in names if name not in secrets])
        if not happened:
            raise OutcomeUnknown(advice.twin_unsettled(step.name, difference))
        result = None if step.action.unstored else stored_result(run, tool, step)
        raise AmbiguousCall(advice.twin_happened(step.name, difference, plain(step.action.result)), result)
    return call


def _candidates(run: LiveRun, entry: ScopeEntry, call: ToolCall, earlier: Iterable[str]) -> list[_Candidate]:
    """Returns the other steps that have or may yet have an effect, and that the call would repeat if it were equal."""
    state = run.state
    with_id = _with_call_id(state, entry, call.call_id) if call.call_id is not None else {}
    from_before = (step for each in earlier for step in state.scope.by_fingerprint.get(each, ()))
    in_doubt = {name: step for name, step in state.in_doubt.items() if name not in run.busy}
    found = []
    for name, step in (with_id | in_doubt | {step.name: step for step in from_before}).items():
        action = step.action
        is_due = action.verdict is None and (step.deferred or (action.attempts and not action.paused))
        if step.group != call.rules.tool or step.fingerprint == call.fingerprint:
            continue
        replayed = name in entry.told or (step.deferred and step.nth < entry.counted[step.fingerprint])
        unreplayed = step.added_in < entry.number and not replayed
        is_repeated = name in with_id or name in in_doubt or (unreplayed and entry.replay is not False)
        if is_repeated and (action.may_have_effect or is_due):
            found.append(_Candidate(step, name in with_id, unreplayed))
    return found


def _with_call_id(state: RunState, entry: ScopeEntry, id: str) -> dict[str, Step]:
    """Returns the steps with that call id. A turn's calls may share an empty id, so within an entry it is ignored."""
    bare, by_id = split_call_id(id)[1], state.scope.by_call_id
    steps = [step for step in by_id.get(id, ()) if bare or step.added_in < entry.number]
    steps += (step for step in by_id.get(bare, ()) if step.added_in < entry.number)
    return {step.name: step for step in steps}
