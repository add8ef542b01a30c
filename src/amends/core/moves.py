"""What one step needs next."""

from typing import Literal, NamedTuple

from amends.core import events as ev
from amends.core.call import CallState
from amends.core.rules import Kind
from amends.core.state import RunState
from amends.core.step import Step

Problem = Literal["unknown", "failed", "compensation", "blocked", "surplus", "running", "pivot"]

# A person or a policy said no, or the caller left: another tool must not get round that.
_ENDS_THE_STEP = ("denied", "rejected", "expired", "cancelled", "unsettled", "key_reused")


class Move(NamedTuple):
    what: Literal[
        "done",  # nothing, in the direction that the run is going
        "held",  # nothing until another step or the run moves
        "attempt",
        "running",
        "linger",  # wait out `settle` for an overdue attempt
        "lookup",
        "approval",  # wait for a person, until `at`
        "paused",
        "alternative",
        "choose",  # ask the `on_failure` hook
        "stop",  # turn the run back
        "stuck",  # a person must answer `problem`
    ]
    kind: Kind = "action"
    at: float = 0.0
    problem: Problem | None = None


DONE, HELD, STOP, _ATTEMPT = Move("done"), Move("held"), Move("stop"), Move("attempt")


def next_move(state: RunState, step: Step, free: bool = True) -> Move:
    """`free` says that no other step holds this one up."""
    action, undoing = step.action, step.compensation
    if state.abandoned:
        return DONE
    for call in (action, undoing):
        if call is not None and call.surplus:
            if call.running is None:
                return Move("stuck", call.kind, problem="surplus")
            if call.verdict == "succeeded":
                return _await_running(call) or Move("stuck", call.kind, problem="running")
    if action.left:
        return DONE
    if action.verdict == "succeeded":
        if action.running is not None and action.running.attempt not in action.credited:
            return _await_running(action) or Move("stuck", problem="running")  # it may yet prove a duplicate
        return _undo(step, free) if state.going_back and step.rules.compensation else DONE
    if action.verdict is not None:
        return _after_failure(state, step) if action.verdict == "failed" else DONE
    may_act = free and _may_act(state, step)
    if action.running is not None or action.doubts:
        return _settle(action, state.stopped is None and _may_act(state, step)) or _stays_unknown(state, step, free)
    if state.stopped is not None and state.pivot is None:
        return DONE
    return _attempt(action, may_act) if state.stopped is None else HELD


def _may_act(state: RunState, step: Step) -> bool:
    if state.phase == "committed":
        return True
    if step.deferred:
        return False
    if state.phase == "waiting":
        return not state.start.atomic and (step.action.approver is not None or step.action.attempts > 0)
    return True


def _attempt(call: CallState, allowed: bool, not_before: float = 0.0) -> Move:
    if call.paused:
        return Move("paused")
    if call.approval is not None and call.approver is None:
        return Move("approval", call.kind, call.approval.expires_at)
    if not allowed:
        return HELD
    at = max(call.retry_at or 0.0, not_before)
    return Move("attempt", call.kind, at) if at or call.kind != "action" else _ATTEMPT


def _await_running(call: CallState) -> Move | None:
    if not call.overdue:
        return Move("running", call.kind)
    return None if call.waited else Move("linger", call.kind)


def _settle(call: CallState, may_repeat: bool) -> Move | None:
    """Look an unknown call up, else repeat it if that is harmless. None: it stays unknown."""
    if call.running is not None and not call.overdue:
        return Move("running", call.kind)
    has_lookup = "lookup" in call.rules.hooks
    if has_lookup and not call.unanswered:
        return Move("lookup", call.kind, call.lookup_at)
    if call.running is not None:
        return _await_running(call)
    if may_repeat and not has_lookup and call.rules.idempotent and call.retry_at is not None:
        return _attempt(call, True)
    return None


def _stays_unknown(state: RunState, step: Step, free: bool) -> Move:
    in_case = step.rules.on_unknown == "compensate"
    if state.going_back and in_case and step.action.running is None:
        return _undo(step, free)
    if state.stopped is None and state.pivot is None and not step.rules.pivot and state.start.atomic:
        declared = step.deferred or not state.is_scope
        if declared or (in_case and state.phase in ("ended", "committed")):
            return STOP
    return Move("stuck", problem="running" if step.action.running else "unknown")


def _after_failure(state: RunState, step: Step) -> Move:
    if step.forgiven or (state.stopped is not None and state.pivot is None):
        return DONE
    if step.has_alternative and step.action.refusal not in _ENDS_THE_STEP:
        return Move("alternative")
    if step.on_failure == "hook":
        return Move("choose")
    if step.on_failure == "ask":
        return Move("stuck", problem="failed")
    if step.on_failure == "skip" or not state.start.atomic or (state.is_scope and step.rules.read_only):
        return DONE
    if state.pivot is not None:
        return Move("stuck", problem="failed") if state.phase != "open" else DONE
    return STOP if state.phase == "committed" else DONE  # until a scope commits, its exit decides


def _undo(step: Step, free: bool) -> Move:
    call = step.call("compensation")
    if call.left:
        return DONE
    if call.verdict == "succeeded":
        if call.running is not None and call.running.attempt not in call.credited:
            return _await_running(call) or Move("stuck", call.kind, problem="running")
        return DONE
    if call.in_doubt:
        return _settle(call, True) or Move("stuck", call.kind, problem="running" if call.running else "compensation")
    if call.verdict == "failed":
        forcible = call.refusal in ("conflict", "window", "check")
        return Move("stuck", call.kind, problem="blocked" if forcible else "compensation")
    if not free:
        return HELD
    if step.action.running is not None:
        return _await_running(step.action) or Move("stuck", problem="running")
    return _attempt(call, True, not_before=step.action.settles_at)


def event_without_call(step: Step, move: Move, now: float) -> ev.Event | None:
    """The event that makes a move, if it needs no user code."""
    call = step.call(move.kind)
    if move.what == "alternative":
        return ev.Chose(at=now, step=step.name, choice="alternative")
    if move.what == "stop":
        return stop_for(step, now)
    if move.what == "approval" and call.approval is not None and now >= move.at:
        return ev.ApprovalDecided(at=now, step=step.name, kind=move.kind, id=call.approval.id, verdict="expired")
    return None


def stop_for(step: Step, now: float) -> ev.TurnedBack:
    reason = f"{step.name} failed" if step.action.verdict == "failed" else f"the outcome of {step.name} was unknown"
    return ev.TurnedBack(at=now, reason=reason, cause=step.name)
