"""What the steps add up to: the run's status, what follows without a call, and when it next needs a worker."""

from operator import attrgetter
from typing import Literal

from amends.core import events as ev
from amends.core.agenda import Agenda
from amends.core.moves import Move, event_without_call, stop_for
from amends.core.state import RunState
from amends.core.step import Step

Status = Literal["running", "waiting", "compensating", "needs_attention", "completed", "compensated", "closed"]
FINAL: tuple[Status, ...] = ("completed", "compensated", "closed")
UNFINISHED: tuple[Status, ...] = ("running", "waiting", "compensating", "needs_attention")


def status(agenda: Agenda) -> Status:
    state = agenda.state
    if state.blocked is not None:
        return "needs_attention"
    if state.phase == "open" or agenda.current().moving:
        return status_while_calling(state)
    if state.phase == "waiting":
        return "waiting"
    if agenda.stuck or stopped_past_pivot(agenda):
        return "needs_attention"
    if agenda.remaining or (state.phase == "ended" and state.stopped is None):
        return "waiting"
    if state.anything_left:
        return "closed"
    return "compensated" if state.going_back else "completed"


def status_while_calling(state: RunState) -> Status:
    return "compensating" if state.going_back else "running"


def stopped_past_pivot(agenda: Agenda) -> bool:
    state = agenda.state
    if state.stopped is None or state.pivot is None or state.abandoned:
        return False
    return state.phase != "committed" or state.compensation_began or bool(agenda.current().remaining)


def problems(agenda: Agenda) -> dict[str, Move]:
    """What people are asked to resolve, by step."""
    state = agenda.current().state
    if state.pivot and state.phase != "open" and stopped_past_pivot(agenda) and not (agenda.stuck or agenda.moving):
        return {state.pivot.name: Move("stuck", problem="pivot")}
    return agenda.stuck


def pending_approvals(agenda: Agenda) -> list[ev.ApprovalRequested]:
    return sorted(agenda.current().approvals.values(), key=attrgetter("at"))


def has_pending_approval(agenda: Agenda) -> bool:
    return agenda.state.ever_asked and bool(agenda.current().approvals)


def unnoticed(agenda: Agenda) -> list[str]:
    """Needs for a person of which `on_attention` has not been told."""
    state = agenda.state
    if not (agenda.current().remaining or state.stopped or state.blocked):
        return []
    needs = list(agenda.approvals)
    needs += [f"blocked:{state.blocked.at}"] if state.blocked else []
    for name, move in problems(agenda).items():  # The same problem after another attempt or decision is a new need.
        needs.append(f"{name}:{move.problem}:{state.steps[name].decisions}:{state.steps[name].serial}")
    return [need for need in needs if need not in state.noticed]


def unanswered_lookups(agenda: Agenda) -> list[tuple[Step, Move]]:
    calls = ((agenda.state.steps[name], move.kind) for name, move in agenda.current().stuck.items())
    return [
        (step, Move("lookup", kind, call.lookup_at))
        for step, kind in calls
        if (call := step.call(kind)).unanswered and call.in_doubt and call.running is None
    ]


def due(agenda: Agenda) -> float | None:
    """When a worker can next move the run; None if only a person or its caller can."""
    state = agenda.state
    if state.finished and not (state.in_flight or state.blocked or agenda.current().remaining):
        return None
    if state.phase == "open" or state.in_flight or follow_up(agenda, state.at):
        return 0.0
    time = next_timer(agenda)
    return 0.0 if time is None and state.blocked else time


def next_timer(agenda: Agenda) -> float | None:
    """The earliest time that a step or a deadline waits for."""
    times: list[float] = list(map(attrgetter("at"), agenda.current().moving.values()))
    times += (move.at for _, move in unanswered_lookups(agenda))
    times += (time for time in (agenda.earliest_timed(), deadline_in_force(agenda)) if time is not None)
    return min(times, default=None)


def deadline_in_force(agenda: Agenda) -> float | None:
    state = agenda.state
    if state.phase == "waiting":
        return state.scope.waits_until
    if state.deadline is None or state.stopped is not None or not state.start.atomic:
        return None
    return state.deadline if state.phase == "open" or agenda.current().remaining else None


def past_deadline(agenda: Agenda, now: float) -> ev.Event | None:
    """Returns the event that ends a run whose deadline has passed, if it has."""
    deadline = deadline_in_force(agenda)
    if deadline is None or now < deadline:
        return None
    return ev.TurnedBack(at=now, reason="its deadline passed") if agenda.state.start.atomic else ev.Exited(at=now)


def follow_up(agenda: Agenda, now: float) -> ev.Event | None:
    """The next event that needs no call. An open scope has none: its caller is in charge."""
    state = agenda.state
    if state.phase == "open":
        return None
    if ending := past_deadline(agenda, now):
        return ending
    if step := agenda.current().first(now):
        move = agenda.moving[step.name]
        return None if move.what == "attempt" else event_without_call(step, move, now)
    if agenda.moving:
        return None
    if state.phase == "waiting":
        nothing_awaited = not (state.start.atomic or state.scope.suspended or agenda.timed or agenda.paused)
        return ev.Exited(at=now) if nothing_awaited else None
    if state.phase == "ended" and state.stopped is None:
        return _scope_verdict(agenda, now)
    reached = status(agenda)
    return ev.Finished(at=now, status=reached) if reached in FINAL and state.finished != reached else None


def _scope_verdict(agenda: Agenda, now: float) -> ev.Event | None:
    state = agenda.state
    if state.in_doubt:
        return None
    if state.start.atomic and state.pivot is None:
        for step in state.scope.open_failures():
            if step.on_failure != "ask":
                return stop_for(step, now)
    return None if agenda.stuck or agenda.timed else ev.Committed(at=now)


def exit_events(state: RunState, now: float, ttl: float, *, suspended: bool, error: str | None) -> list[ev.Event]:
    """Leaving a scope: it waits if a call awaits a person or a framework, else an error turns it back."""
    unmade = (step.action for step in state.scope.unfinished_calls())
    if suspended or any(
        call.paused or (call.approval and not call.attempts) or call.awaits_approval for call in unmade
    ):
        return [ev.Exited(at=now, until=state.deadline or now + ttl, suspended=suspended)]
    return [*([ev.TurnedBack(at=now, reason=error)] if error and state.start.atomic else []), ev.Exited(at=now)]


def events_when_cut_off(state: RunState, now: float, ttl: float, reason: str) -> list[ev.Event]:
    """A cancelled or dead caller overrides the ways out: an atomic run turns back, whatever it was waiting for."""
    if not state.start.atomic:
        return exit_events(state, now, ttl, suspended=False, error=None) if state.phase == "open" else []
    back: list[ev.Event] = [] if state.stopped or state.finished else [ev.TurnedBack(at=now, reason=reason)]
    return [*back, ev.Exited(at=now)] if state.phase == "open" else back
