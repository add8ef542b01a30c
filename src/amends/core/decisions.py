"""Checks people's decisions against the state of a run, and returns the events that record them."""

from typing import Any

from amends.core import events as ev
from amends.core.next_action import NextAction, Problem, stop_for
from amends.core.scheduler import Scheduler
from amends.core.state import RunState
from amends.core.status import problems
from amends.core.step import Step
from amends.errors import DecisionError

DECISIONS: dict[Problem, tuple[ev.Decision, ...]] = {
    "unknown": ("happened", "did_not_happen", "leave"),
    "failed": ("retry", "happened", "leave"),
    "pivot": ("retry", "leave"),
    "compensation": ("retry", "compensated", "leave"),
    "blocked": ("force", "compensated", "leave"),
    "surplus": ("compensated", "leave"),
    "running": (),
}


def fitting(state: RunState, planned: NextAction) -> tuple[ev.Decision, ...]:
    """Returns the decisions that can answer a step's problem."""
    assert planned.problem is not None
    if planned.problem == "pivot" and state.compensation_began:
        return ("leave",)  # The pivot landed late, and the steps before it are already undone.
    return DECISIONS[planned.problem]


def approval_id(state: RunState) -> str:
    """Returns the id of the next approval. It contains the run's id, so that finding an approval needs no index."""
    return f"{state.id}:{state.seq + 1}"


def run_of_approval(approval: str) -> str:
    return approval.rpartition(":")[0]


def answer_approval(scheduler: Scheduler, now: float, id: str, approved: bool, by: str, note: str) -> list[ev.Event]:
    request = scheduler.current().approvals.get(id)
    if request is None:
        raise DecisionError(f"approval {id!r} is not pending: it was decided, has lapsed, or never existed")
    if now >= request.expires_at:
        raise DecisionError(f"approval {id!r} has expired")
    return [
        ev.ApprovalDecided(
            at=now,
            step=request.step,
            kind=request.kind,
            id=id,
            verdict="approved" if approved else "rejected",
            by=by,
            note=note,
        )
    ]


def has_correctable_result(step: Step) -> bool:
    """Whether a person may replace the step's result, whenever its run waits for a decision."""
    return step.result_is_correctable and not step.rules.returns_nothing


def resolve(
    scheduler: Scheduler, now: float, name: str, decision: str, by: str, note: str, result: Any
) -> list[ev.Event]:
    state = scheduler.state
    stuck = problems(scheduler)
    where = f"step {name!r} of run {state.id!r}"
    corrects = stuck and name in state.steps and has_correctable_result(state.steps[name])
    if corrects and decision == "happened" and result is not None:
        return [ev.ResultCorrected(at=now, step=name, by=by, note=note, result=result)]
    if name not in stuck or stuck[name].problem == "running":
        if (name, "action") in state.in_flight or (name, "compensation") in state.in_flight:
            raise DecisionError(f"{where} has a call still running; wait for it, or stop its process and recover")
        cause = "is not waiting for a decision" if name in state.steps else "does not exist"
        raise DecisionError(f"{where} {cause}; steps that are waiting for one: {', '.join(stuck) or 'none'}")
    step, planned = state.steps[name], stuck[name]
    choices = fitting(state, planned)
    chosen = next((choice for choice in choices if choice == decision), None)
    if chosen is None:
        raise DecisionError(f"{decision!r} does not fit {where}; choose from: {', '.join(choices)}")
    mends_result = chosen == "retry" and planned.kind == "compensation" and step.result_is_correctable
    if result is not None and chosen != "happened" and not mends_result:
        raise DecisionError(f"{chosen!r} takes no result for {where}")
    if chosen == "happened" and result is None and (reader := _needs_result(state, step)):
        raise DecisionError(f"say what {where} returned, as JSON: {reader} needs its result")
    assert planned.problem is not None
    events: list[ev.Event] = [
        ev.Resolved(
            at=now,
            step=name,
            kind=planned.kind,
            problem=planned.problem,
            decision=chosen,
            by=by,
            note=note,
            result=result,
        )
    ]
    if planned.problem == "unknown" and chosen == "leave" and not (step.fingerprint or state.pivot or state.stopped):
        events.append(stop_for(step, now))  # An unknown pivot was all that kept the saga from turning back.
    return events


def _needs_result(state: RunState, step: Step) -> str | None:
    """Returns the name of a step that is still to run, and would fail without this step's result."""
    if state.stopped is not None or step.rules.returns_nothing or "null" in step.rules.result_types:
        return None
    return next((other.name for other in state.steps.values() if step.name in (other.declared.uses or ())), None)


def why_no_undo(state: RunState) -> str | None:
    if state.pivot is not None:
        return f"is past its pivot {state.pivot.name!r}, and can only go forward"
    if state.pivots_in_doubt:
        return f"may be past its pivot {min(state.pivots_in_doubt)!r}; settle that first"
    return None if state.stopped is None else "has already turned back"


def undo(scheduler: Scheduler, now: float, by: str, note: str) -> list[ev.Event]:
    if reason := why_no_undo(scheduler.state):
        raise DecisionError(f"run {scheduler.state.id!r} {reason}")
    return [ev.TurnedBack(at=now, reason=f"{by} undid it: {note}" if note else f"{by} undid it", by=by)]
