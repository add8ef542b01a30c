"""Works out what one step needs next, from the state of its run."""

from typing import Literal

from msgspec import Struct

from amends.core import events as ev
from amends.core.call import CallState
from amends.core.spec import Kind
from amends.core.state import RunState
from amends.core.step import Step

Problem = Literal["unknown", "failed", "compensation", "blocked", "surplus", "running", "pivot"]

# After these refusals no alternative is tried: a person or a policy said no, or the caller left, and an alternative
# must not get round that.
_ENDS_THE_STEP = ("denied", "rejected", "expired", "cancelled", "unsettled", "key_reused")


class NextAction(Struct, frozen=True):
    """The next thing to do for one call of a step, no sooner than `at`."""

    what: Literal[
        "done",  # Nothing is left to do in the direction that the step is going.
        "not_its_turn",  # The step waits for another step, or for a change in the run.
        "attempt",
        "running",  # Wait for the attempt that is running.
        "await_overdue",  # Wait out `settle` for an overdue attempt.
        "lookup",
        "approval",  # Wait for a person, until `at`.
        "paused",
        "alternative",
        "choose",  # Ask the `on_failure` hook.
        "stop",  # Turn the run back.
        "stuck",  # A person must answer `problem`.
    ]
    kind: Kind = "action"
    at: float = 0.0
    problem: Problem | None = None
    in_flight_until: float = 0.0  # Until then the wait is for a request to land, which does not park the run.


DONE, NOT_ITS_TURN, STOP, _ATTEMPT = (
    NextAction("done"),
    NextAction("not_its_turn"),
    NextAction("stop"),
    NextAction("attempt"),
)


def next_action(state: RunState, step: Step, free: bool = True) -> NextAction:
    """Returns what the step needs next. `free` says that it does not have to wait for another step."""
    action = step.action
    if state.abandoned:
        return DONE
    if step.had_late_news and (call := step.possible_duplicate()):
        if call.running is None or call.running is call.effect:
            return NextAction("stuck", call.kind, problem="surplus")
        if call.effect is not None:
            return _await_running(call)
    if action.left:
        return DONE
    if action.verdict == "succeeded":
        if action.running is not None and action.running is not action.effect:
            return _await_running(action)  # The running attempt may yet prove to be a duplicate.
        return _undo(step, free) if step.rules.compensation and state.goes_back(step) else DONE
    if action.verdict is not None:
        return _after_failure(state, step) if action.verdict == "failed" else DONE
    goes_on = state.stopped is None and not step.turned_back
    if action.history and action.in_doubt:
        return _settle(action, goes_on and _may_act(state, step)) or _stays_unknown(state, step, free)
    if goes_on:
        return _attempt(action, free and _may_act(state, step))
    return DONE if state.pivot is None or step.turned_back else NOT_ITS_TURN


def _may_act(state: RunState, step: Step) -> bool:
    if state.phase == "committed":
        return True
    if not step.on_demand:
        return False
    if state.phase == "waiting":
        return not state.start.atomic and (step.action.approver is not None or step.action.attempts > 0)
    return True


def _attempt(call: CallState, allowed: bool) -> NextAction:
    if call.paused:
        return NextAction("paused")
    if call.approval is not None and call.approver is None:
        return NextAction("approval", call.kind, call.approval.expires_at)
    if not allowed:
        return NOT_ITS_TURN
    return (
        NextAction("attempt", call.kind, call.retry_at or 0.0) if call.retry_at or call.kind != "action" else _ATTEMPT
    )


def _await_running(call: CallState) -> NextAction:
    assert call.running is not None
    if call.running.state == "running":
        return NextAction("running", call.kind)
    return NextAction("stuck", call.kind, problem="running") if call.waited else NextAction("await_overdue", call.kind)


def _settle(call: CallState, may_repeat: bool) -> NextAction | None:
    """Returns a lookup for an unknown call, or a repeat if that is harmless, or None if the call stays unknown."""
    if call.running is not None and call.running.state == "running":
        return _await_running(call)
    may_repeat = may_repeat and call.rules.idempotent and call.may_retry and call.running is None
    if "lookup" in call.rules.hooks:
        not_seen_yet = bool(call.lookups) and call.lookups[-1].answer == "early"
        if may_repeat and not_seen_yet and not key_may_be_forgotten(call, max(call.lookup_at, call.retry_at or 0.0)):
            return _attempt(call, True)
        if not call.unanswered:
            return NextAction("lookup", call.kind, call.lookup_at, in_flight_until=call.in_flight_until)
    elif may_repeat:
        return _attempt(call, True)
    return _await_running(call) if call.running is not None and not call.waited else None


def key_may_be_forgotten(call: CallState, now: float) -> bool:
    """Whether a repeat of a call in doubt would come after the time for which the service keeps its key."""
    lifetime = call.rules.key_lifetime
    if lifetime is None or not call.doubts:
        return False
    return now >= min(attempt.began for attempt in call.history if attempt.key == call.key) + lifetime


def _stays_unknown(state: RunState, step: Step, free: bool) -> NextAction:
    at_most_once = step.action.rules.idempotent or len(step.action.doubts) < 2  # A compensation undoes one effect.
    in_case = step.rules.on_unknown == "compensate" and at_most_once
    if in_case and step.action.running is None and state.goes_back(step):
        return _undo(step, free)
    can_turn_back = state.stopped is None and state.pivot is None and not step.rules.pivot and state.start.atomic
    if can_turn_back and (not step.on_demand or (in_case and state.phase in ("ended", "committed"))):
        return STOP
    return NextAction("stuck", problem="running" if step.action.running else "unknown")


def _after_failure(state: RunState, step: Step) -> NextAction:
    if step.failure_accepted or step.turned_back or (state.stopped is not None and state.pivot is None):
        return DONE
    if step.has_alternative and step.action.refusal not in _ENDS_THE_STEP:
        return NextAction("alternative")
    if step.on_failure == "hook":
        return NextAction("choose")
    if step.on_failure == "ask":
        return NextAction("stuck", problem="failed")
    if step.on_failure == "skip" or not state.start.atomic or (state.is_scope and step.rules.read_only):
        return DONE
    if state.pivot is not None:
        return NextAction("stuck", problem="failed") if state.phase != "open" else DONE
    return STOP if state.phase == "committed" else DONE  # Until a scope commits, its exit decides.


def _undo(step: Step, free: bool) -> NextAction:
    call, action = step.call("compensation"), step.action
    if call.left:
        return DONE
    if call.verdict == "succeeded":
        return _await_running(call) if call.running is not None and call.running is not call.effect else DONE
    if call.in_doubt:
        return _settle(call, True) or NextAction(
            "stuck", call.kind, problem="running" if call.running else "compensation"
        )
    if call.verdict == "failed":
        forcible = call.refusal in ("conflict", "window", "check")
        return NextAction("stuck", call.kind, problem="blocked" if forcible else "compensation")
    if not free:
        return NOT_ITS_TURN
    if action.running is not None:
        return _await_running(action)
    planned = _attempt(call, True)
    if planned.what == "attempt" and action.doubts:  # The compensation must come after any attempt that can still land.
        return NextAction(
            "attempt", call.kind, max(planned.at, action.lands_by), in_flight_until=action.in_flight_until
        )
    return planned


def event_without_call(step: Step, planned: NextAction, now: float) -> ev.Event | None:
    """Returns the event that carries out the next action, if that needs no user code."""
    if planned.what == "alternative":
        return ev.Chose(at=now, step=step.name, choice="alternative")
    if planned.what == "stop":
        return stop_for(step, now)
    if planned.what == "approval" and now >= planned.at and (request := step.call(planned.kind).approval):
        return ev.ApprovalDecided(at=now, step=step.name, kind=planned.kind, id=request.id, verdict="expired")
    return None


def stop_for(step: Step, now: float) -> ev.TurnedBack:
    reason = f"{step.name} failed" if step.action.verdict == "failed" else f"the outcome of {step.name} was unknown"
    return ev.TurnedBack(at=now, reason=reason, cause=step.name)
