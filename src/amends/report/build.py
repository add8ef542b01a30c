"""Builds a run's report from its state.

A report is a snapshot that shares nothing mutable with the run or with another report. Making one looks only at the
steps that have changed since the last, and a step's report is built when it is read.
"""

from bisect import insort
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, Self

from amends.core.decisions import has_correctable_result, why_no_undo
from amends.core.next_action import NextAction
from amends.core.scheduler import Scheduler
from amends.core.spec import StepSpec
from amends.core.state import RunState
from amends.core.status import FINAL, due, problems, status
from amends.core.step import Step
from amends.core.step_status import Standing, action_status, compensation_in_play, compensation_status, standing
from amends.core.values import plain
from amends.report.model import Report, StepReport, Todo
from amends.report.todo import todos


class _Described(NamedTuple):
    """One step at one moment. Its arguments, result and diff are still the run's own values, which no event alters."""

    labels: dict[str, Any]  # These fields need no conversion.
    details: dict[str, Any]
    rules: StepSpec
    standing: Standing | None


class _Steps:
    """Each step's description, which is kept until the scheduler sorts that step again."""

    def __init__(self) -> None:
        self.described: dict[str, _Described] = {}
        self.lists: dict[str, list[str]] = {}

    def update(self, scheduler: Scheduler, names: Iterable[str]) -> Self:
        state, described = scheduler.state, self.described
        for step in sorted((state.steps[name] for name in names), key=attrgetter("index")):
            name = step.name
            was = described[name].standing if name in described else None
            now = described[name] = _describe(state, step, scheduler.next_actions[name], waits=name in scheduler.parked)
            if was and was != now.standing:
                self.lists[was].remove(name)
            if now.standing and was != now.standing:
                insort(self.lists.setdefault(now.standing, []), name, key=lambda name: state.steps[name].index)
        return self


def final_report(scheduler: Scheduler, now: float, ledger: str | None) -> Report:
    """Returns the report of a state that will take no more events, so that it need not be built until it is read."""

    def build() -> Report:  # This changes nothing that is shared, since any thread may be the first to read.
        return _snapshot(scheduler, _Steps().update(scheduler, scheduler.state.steps), now, ledger, None)()

    return Report._lazily(build, {"run_id": scheduler.state.id, "status": status(scheduler)})


def build_report(
    scheduler: Scheduler, now: float, ledger: str | None = None, incompatibility: str | None = None
) -> Report:
    """Returns the run's report. `ledger` goes into its commands; `incompatibility` is why this process is blocked."""
    return snapshot(scheduler, now, ledger, incompatibility)()


def snapshot(
    scheduler: Scheduler, now: float, ledger: str | None, incompatibility: str | None = None
) -> Callable[[], Report]:
    """Returns a function that makes reports of the run as it is now."""
    scheduler.reported = (scheduler.reported or _Steps()).update(scheduler, scheduler.current().unreported)
    scheduler.unreported.clear()
    return _snapshot(scheduler, scheduler.reported, now, ledger, incompatibility)


def _snapshot(
    scheduler: Scheduler, kept: _Steps, now: float, ledger: str | None, incompatibility: str | None
) -> Callable[[], Report]:
    state, reached = scheduler.state, status(scheduler)
    described, may_correct, unfinished = kept.described.copy(), bool(problems(scheduler)), reached not in FINAL
    todo = todos(scheduler, now, ledger, lambda name: described[name].rules) if unfinished else list
    incompatibility = incompatibility or (state.blocked.reason if state.blocked else None)
    due_at = due(scheduler) if unfinished else None
    fields: dict[str, Any] = {
        "run_id": state.id,
        "saga": state.start.saga,
        "version": state.start.version,
        "status": reached,
        "reason": state.stopped and state.stopped.reason,
        "started_at": state.start.at,
        "updated_at": state.at,
        "due_at": None if due_at is None else max(due_at, state.at),
        "undoable": why_no_undo(state) is None,
        "revision": state.seq,
    }
    lists = {heading: names.copy() for heading, names in kept.lists.items() if names}
    if "corrected" in lists:
        lists["incidents"] = [f"{name} could not be undone, and was corrected" for name in lists["corrected"]]
    context = state.start.context

    def complete(outline: Report) -> Report:
        steps = {
            name: StepReport._lazily(partial(_step_report, each, may_correct), each.labels.copy())
            for name, each in described.items()
        }
        first = [Todo(reason="definition", text=incompatibility)] if incompatibility else []
        return outline.model_copy(update={"steps": steps, "todo": [*first, *todo()]})

    def report() -> Report:
        outline = Report.model_validate({**fields, "context": plain(context)})
        outline = outline.model_copy(update={heading: names.copy() for heading, names in lists.items()})
        known = vars(outline).copy()
        del known["steps"], known["todo"]
        return Report._lazily(partial(complete, outline), known)

    return report


def _describe(state: RunState, step: Step, planned: NextAction, waits: bool) -> _Described:
    action, undoing = step.action, compensation_in_play(state, step)
    labels: dict[str, Any] = {
        "name": step.name,
        "tool": step.rules.tool,
        "compensability": step.rules.compensability,
        "status": action_status(step, planned, waits),
    }
    details: dict[str, Any] = {
        "arguments": step.arguments,
        "result": action.result,
        "unstored": action.unstored,
        "key": action.key,
        "external_id": step.external_id,
        "started_at": action.started_at,
        "finished_at": action.finished_at,
        "attempts": action.attempts,
        "approver": action.approver,
        "made_good_by": step.made_good_by,
        "correctable": has_correctable_result(step),
    }
    error = action.error
    if undoing is not None:
        error = error or undoing.error
        details |= {
            "compensation": compensation_status(undoing, waits),
            "compensation_key": undoing.key,
            "compensation_error": undoing.error and undoing.error.message,
            "compensation_attempts": undoing.attempts,
            "compensation_started_at": undoing.started_at,
            "compensated_at": undoing.finished_at if undoing.verdict == "succeeded" else None,
            "approver": undoing.approver or action.approver,
            "cost": undoing.cost,
            "diff": undoing.conflict.diff if undoing.conflict and undoing.refusal == "conflict" else None,
        }
    if error is not None:
        details["error"] = f"{error.message}\n\n{error.traceback}" if error.traceback else error.message
        details["message"] = error.message
    return _Described(labels, details, step.rules, standing(state, step, labels["status"]))


def _step_report(step: _Described, may_correct: bool) -> StepReport:
    fields = step.labels | step.details
    fields["arguments"], fields["result"] = plain(fields["arguments"]), plain(fields["result"])
    fields["correctable"] &= may_correct
    if fields.get("diff"):
        fields["diff"] = deepcopy(fields["diff"])
    return StepReport.model_validate(fields)
