"""Works out a run's status, the events that follow without a call, and when the run next needs a worker."""

from operator import attrgetter
from typing import Literal

from amends.core import events as ev
from amends.core.next_action import NextAction, event_without_call, stop_for
from amends.core.scheduler import Scheduler
from amends.core.state import RunState
from amends.core.step import Step

Status = Literal["running", "waiting", "compensating", "needs_attention", "completed", "compensated", "closed"]
FINAL: tuple[Status, ...] = ("completed", "compensated", "closed")
UNFINISHED: tuple[Status, ...] = ("running", "waiting", "compensating", "needs_attention")


def status(scheduler: Scheduler) -> Status:
    state = scheduler.state
    if state.blocked is not None:
        return "needs_attention"
    if state.phase == "open" or scheduler.current().ready:
        return status_while_calling(state)
    if state.phase == "waiting":
        return "waiting"
    if scheduler.stuck or stopped_past_pivot(scheduler):
        return "needs_attention"
    if scheduler.remaining or (state.phase == "ended" and state.stopped is None):
        return "waiting"
    if state.anything_left:
        return "closed"
    return "compensated" if state.going_back else "completed"


def status_while_calling(state: RunState) -> Status:
    return "compensating" if state.going_back else "running"


def stopped_past_pivot(scheduler: Scheduler) -> bool:
    state = scheduler.state
    if state.stopped is None or state.pivot is None or state.abandoned:
        return False
    return state.phase != "committed" or state.compensation_began or bool(scheduler.current().remaining)


def problems(scheduler: Scheduler) -> dict[str, NextAction]:
    """Returns the problems that people are asked to resolve, by step."""
    state = scheduler.current().state
    if (
        state.pivot
        and state.phase != "open"
        and stopped_past_pivot(scheduler)
        and not (scheduler.stuck or scheduler.ready)
    ):
        return {state.pivot.name: NextAction("stuck", problem="pivot")}
    return scheduler.stuck


def pending_approvals(scheduler: Scheduler) -> list[ev.ApprovalRequested]:
    return sorted(scheduler.current().approvals.values(), key=attrgetter("at"))


def has_pending_approval(scheduler: Scheduler) -> bool:
    return scheduler.state.ever_asked and bool(scheduler.current().approvals)


def unnoticed(scheduler: Scheduler) -> list[str]:
    """Returns the approvals, problems and blocks of which `on_attention` has not been told."""
    state = scheduler.state
    if not (scheduler.current().remaining or state.stopped or state.blocked):
        return []
    needs = list(scheduler.approvals)
    needs += [f"blocked:{state.blocked.at}"] if state.blocked else []
    # The same problem after another attempt or decision is a new need.
    for name, planned in problems(scheduler).items():
        needs.append(f"{name}:{planned.problem}:{state.steps[name].decisions}:{state.steps[name].serial}")
    return [need for need in needs if need not in state.noticed]


def unanswered_lookups(scheduler: Scheduler) -> list[tuple[Step, NextAction]]:
    calls = ((scheduler.state.steps[name], planned.kind) for name, planned in scheduler.current().stuck.items())
    return [
        (step, NextAction("lookup", kind, call.lookup_at))
        for step, kind in calls
        if (call := step.call(kind)).unanswered and call.in_doubt and call.running is None
    ]


def due(scheduler: Scheduler) -> float | None:
    """Returns when a worker can next advance the run, or None if only a person or its caller can."""
    state = scheduler.state
    if state.finished and not (state.in_flight or state.blocked or scheduler.current().remaining):
        return None
    if state.phase == "open" or state.in_flight or follow_up(scheduler, state.at):
        return 0.0
    time = next_timer(scheduler)
    return 0.0 if time is None and state.blocked else time


def next_timer(scheduler: Scheduler) -> float | None:
    """Returns the earliest time that a step or a deadline waits for."""
    times: list[float] = list(map(attrgetter("at"), scheduler.current().ready.values()))
    times += (planned.at for _, planned in unanswered_lookups(scheduler))
    times += (time for time in (scheduler.earliest_parked(), deadline_in_force(scheduler)) if time is not None)
    return min(times, default=None)


def deadline_in_force(scheduler: Scheduler) -> float | None:
    state = scheduler.state
    if state.phase == "waiting":
        return state.scope.waits_until
    if state.deadline is None or state.stopped is not None or not state.start.atomic:
        return None
    return state.deadline if state.phase == "open" or scheduler.current().remaining else None


def past_deadline(scheduler: Scheduler, now: float) -> ev.Event | None:
    """Returns the event that ends a run whose deadline has passed, if it has."""
    deadline = deadline_in_force(scheduler)
    if deadline is None or now < deadline:
        return None
    return ev.TurnedBack(at=now, reason="its deadline passed") if scheduler.state.start.atomic else ev.Exited(at=now)


def follow_up(scheduler: Scheduler, now: float) -> ev.Event | None:
    """Returns the next event that needs no call. An open scope has none, because its caller is in charge."""
    state = scheduler.state
    if state.phase == "open":
        return None
    if ending := past_deadline(scheduler, now):
        return ending
    if step := scheduler.current().first():
        planned = scheduler.ready[step.name]
        return None if planned.what == "attempt" else event_without_call(step, planned, now)
    if scheduler.ready:
        return None
    if state.phase == "waiting":
        nothing_awaited = not (state.start.atomic or state.scope.suspended or scheduler.parked or scheduler.paused)
        return ev.Exited(at=now) if nothing_awaited else None
    if state.phase == "ended" and state.stopped is None:
        return _scope_verdict(scheduler, now)
    reached = status(scheduler)
    return ev.Finished(at=now, status=reached) if reached in FINAL and state.finished != reached else None


def _scope_verdict(scheduler: Scheduler, now: float) -> ev.Event | None:
    state = scheduler.state
    if state.in_doubt:
        return None
    if state.start.atomic and state.pivot is None:
        for step in state.scope.open_failures():
            if step.on_failure != "ask":
                return stop_for(step, now)
    return None if scheduler.stuck or scheduler.parked else ev.Committed(at=now)


def exit_events(state: RunState, now: float, ttl: float, *, suspended: bool, error: str | None) -> list[ev.Event]:
    """Returns the events for leaving a scope.

    The scope waits if a call awaits a person or a framework. Otherwise it ends, and an error turns an atomic one back.
    """
    unmade = (step.action for step in state.scope.unfinished_calls() if not step.action.left)
    if suspended or any(
        call.paused or (call.approval and not call.attempts) or call.awaits_approval for call in unmade
    ):
        return [ev.Exited(at=now, until=state.deadline or now + ttl, suspended=suspended)]
    return [*([ev.TurnedBack(at=now, reason=error)] if error and state.start.atomic else []), ev.Exited(at=now)]


def events_when_cut_off(state: RunState, now: float, ttl: float, reason: str) -> list[ev.Event]:
    """Returns the events for a cancelled or dead caller. An atomic run turns back, whatever it was waiting for."""
    if not state.start.atomic:
        return exit_events(state, now, ttl, suspended=False, error=None) if state.phase == "open" else []
    back: list[ev.Event] = [] if state.stopped or state.finished else [ev.TurnedBack(at=now, reason=reason)]
    return [*back, ev.Exited(at=now)] if state.phase == "open" else back
