"""What a run asks of a person, in the console's words. The report says which decisions are allowed."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from amends import Compensability, Orchestrator, Report, StepReport, Todo


class Choice(NamedTuple):
    decision: str
    label: str
    meaning: str


_CHOICES = {
    "approve": ("Approve", "The call is made once, exactly as shown."),
    "reject": ("Reject", "The call is not made."),
    "happened": ("It happened", "It took effect, or you did it by hand."),
    "did_not_happen": ("It did not happen", "You checked, and it had no effect."),
    "retry": ("Try again", "The call is made again."),
    "force": ("Go ahead anyway", "It is undone, whatever that overwrites."),
    "compensated": ("Settled by hand", "You have put it right yourself. No call is made."),
    "leave": ("Leave it", "It stays as it is, and the run goes on without it."),
}
_PIVOT_CHOICES = {
    "retry": ("Carry on", "The run goes forward from where it stopped."),
    "leave": ("Close the run", "What was done stands, and nothing more is."),
}
_TITLES = {
    "unknown": "Did {step} happen?",
    "failed": "{step} failed",
    "pivot": "The run stopped after {step}",
    "compensation": "{Undoing} {step} did not go through",
    "blocked": "{Undoing} {step} is blocked",
    "surplus": "{step} may have taken effect twice",
    "running": "{step} is overdue",
    "definition": "This run lacks its definition",
    "corrupt": "This run fails its hash chain",
}


def undoing(step: StepReport) -> str:
    undoable = step.compensability in (Compensability.AUTOMATIC, Compensability.CONDITIONAL)
    return "Undo" if undoable else "Correct"


@dataclass(frozen=True)
class Question:
    report: Report
    todo: Todo

    @property
    def step(self) -> StepReport | None:
        return self.report.steps.get(self.todo.step or "")

    @cached_property
    def id(self) -> str:
        """An id that changes with the question, so that an open page never swaps one question for another in place."""
        shown = [self.report.run_id, self.todo.model_dump_json(), self.step and self.step.model_dump_json()]
        return f"q{hashlib.sha256(repr(shown).encode()).hexdigest()[:16]}"

    @property
    def is_conflict(self) -> bool:
        return self.todo.reason == "blocked" and self.step is not None and self.step.compensation == "conflict"

    @property
    def title(self) -> str:
        name, verb = self.todo.step, undoing(self.step) if self.step else "Undo"
        if approval := self.todo.approval:
            return f"{'Go ahead with' if approval.kind == 'action' else verb} {name}?"
        if self.is_conflict:
            return f"Someone else has changed {name}"
        return _TITLES.get(self.todo.reason, "This run cannot go on").format(step=name, Undoing=f"{verb}ing")

    @property
    def choices(self) -> list[Choice]:
        words = _CHOICES | (_PIVOT_CHOICES if self.todo.reason == "pivot" else {})
        return [Choice(decision, *words[decision]) for decision in self.todo.commands]

    @property
    def takes_result(self) -> bool:
        """Whether to ask for a result: for "happened", or for a compensation that may be stuck for want of one."""
        lacks_result = self.todo.reason == "compensation" and self.step is not None and self.step.result is None
        return "happened" in self.todo.commands or lacks_result

    @property
    def doubtful_results(self) -> list[str]:
        """The steps whose results came from a person or are missing, if that may be why this one is stuck."""
        if self.todo.reason not in ("failed", "compensation"):
            return []
        return [name for name, step in self.report.steps.items() if step.correctable]


def is_question(todo: Todo) -> bool:
    return todo.reason not in ("caller", "worker")


def questions(report: Report) -> list[Question]:
    return [Question(report, todo) for todo in report.todo if is_question(todo)]


class Tray(NamedTuple):
    """A part of the inbox. Each is read by itself, so that a flood of one kind does not bury another."""

    heading: str
    noun: str
    statuses: tuple[str, ...] | None
    approvals: bool = False


# The ledger has an index for each of the first two. The third is a search, for questions that are rare.
TRAYS = {
    "approvals": Tray("Waiting for approval", "runs that asked for approval", None, approvals=True),
    "stuck": Tray("Needs attention", "runs that need attention", ("needs_attention",)),
    "other": Tray("Other questions", "runs under way", ("running", "waiting", "compensating")),
}
_RUNS_SHOWN = 10
_RUNS_READ = 50


def read_tray(orchestrator: Orchestrator, tray: Tray, before: str | None) -> tuple[list[list[Question]], str | None]:
    """Returns the questions of a few runs, newest first, and the run to go on from if some were not read."""
    asking: list[list[Question]] = []
    for _ in range(_RUNS_READ // _RUNS_SHOWN):
        reports = orchestrator.runs(status=tray.statuses, asking=tray.approvals, limit=_RUNS_SHOWN + 1, before=before)
        for report in reports[:_RUNS_SHOWN]:
            if asked := [each for each in questions(report) if bool(each.todo.approval) == tray.approvals]:
                asking.append(asked)
        if len(reports) <= _RUNS_SHOWN:
            return asking, None
        before = reports[_RUNS_SHOWN - 1].run_id
        if len(asking) >= _RUNS_SHOWN:
            break
    return asking, before
