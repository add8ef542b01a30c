"""What users read: reports, approvals, proposals and the entries of a run's history."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any

from msgspec import convert, to_builtins
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from amends.core.events import AnyEvent, Change, Event
from amends.core.spec import Compensability, Kind
from amends.core.status import Status
from amends.core.step_status import CompensationStatus, StepStatus
from amends.report.lazy import LazyModel
from amends.report.text import abridged, printable, shown, when

_HEADLINES = {
    "running": "is running",
    "waiting": "is waiting",
    "compensating": "is compensating: it is turning back",
    "needs_attention": "needs attention",
    "completed": "completed",
    "compensated": "was compensated: it turned back, and nothing is outstanding",
    "closed": "is closed: a person chose to leave something as it is",
}
_OWED = {
    None: "still stands",
    "pending": "still stands, and waits its turn to be undone",
    "waiting": "still stands; undoing it waits for an approval or a later try",
    "running": "is being undone",
    "succeeded": "was undone, but may have taken effect twice",
    "failed": "still stands",
    "unknown": "may or may not have been undone",
    "conflict": "still stands",
    "left": "may or may not have been undone, and was left so",
}
_MOST_LINES = 50


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Approval(Frozen):
    """A call that waits for a person. It covers these arguments, once, until it expires."""

    id: str
    run_id: str
    step: str
    tool: str
    kind: Kind
    arguments: dict[str, Any]
    context: Any
    cost: Decimal | None
    irreversible: bool
    expires_at: datetime

    def __str__(self) -> str:
        what = self.step if self.kind == "action" else f"undoing {self.step}"
        warning = "This cannot be undone. " if self.irreversible else ""
        arguments = f" with {printable(abridged(self.arguments))}" if self.arguments else ""
        fee = f", at an estimated cost of {self.cost}" if self.cost else ""
        return f"{warning}Approve or reject {printable(what)}{arguments}{fee}, by {when(self.expires_at)}."


class Todo(Frozen, LazyModel):
    """One thing that a person must do. `commands` has a shell command for each decision that fits."""

    step: str | None = None
    reason: str
    text: str
    commands: dict[str, str] = Field(default_factory=dict)
    approval: Approval | None = None

    def __str__(self) -> str:
        return "\n".join([printable(self.text), *(f"  {command}" for command in self.commands.values())])


class StepReport(Frozen, LazyModel):
    """One step of a report. Values are plain JSON data. `tool` is the one in use, which may be an alternative."""

    name: str
    tool: str
    compensability: Compensability
    status: StepStatus
    arguments: dict[str, Any] | None = None
    result: Any = None
    unstored: str | None = None  # This says why the result is missing.
    error: str | None = None  # This is the action's error, or else the compensation's, with its traceback.
    message: str | None = None  # This is the same error without its traceback.
    key: str | None = None
    external_id: str | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    attempts: int = 0
    approver: str | None = None
    compensation: CompensationStatus | None = None
    compensation_key: str | None = None
    compensation_error: str | None = None
    compensation_attempts: int = 0
    compensation_started_at: datetime | None = None
    compensated_at: datetime | None = None
    cost: Decimal | None = None
    diff: list[Change] | None = None
    made_good_by: str | None = None  # This later step made the failure good.
    correctable: bool = False  # A person may replace the result now.


class Report(Frozen, LazyModel):
    """What stands, what was undone, what is unresolved, and what to do. `saga` is None for a scope."""

    run_id: str
    saga: str | None
    version: int | None = None
    status: Status
    reason: str | None = None  # This says why the run turned back or stopped.
    started_at: datetime
    updated_at: datetime
    due_at: datetime | None = None  # A worker can next advance the run at this time.
    undoable: bool = False  # `undo` would be accepted now.
    revision: int
    context: Any = None
    steps: dict[str, StepReport] = Field(default_factory=dict)
    succeeded: list[str] = Field(default_factory=list)
    compensated: list[str] = Field(default_factory=list)
    corrected: list[str] = Field(default_factory=list)
    failed: list[str] = Field(default_factory=list)
    unresolved: list[str] = Field(default_factory=list)
    incidents: list[str] = Field(default_factory=list)  # These effects could not be undone, only corrected.
    todo: list[Todo] = Field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Run {printable(self.run_id)} {_HEADLINES[self.status]}."]
        if self.reason:
            lines.append(f"Why: {printable(self.reason).rstrip('.')}.")
        listed = {*self.succeeded, *self.compensated, *self.corrected, *self.failed, *self.unresolved}
        steps = self.steps
        sections = {
            "Stands": [name for name in self.succeeded if steps[name].compensability != "read_only"],
            "Read, with no effect": [name for name in self.succeeded if steps[name].compensability == "read_only"],
            "Undone": self.compensated,
            "Incidents (could not be undone, so corrected)": self.corrected,
            "Failed, with no effect": self.failed,
            "Unresolved": self.unresolved,
            "Not done": [name for name in steps if name not in listed],
        }
        for heading, names in sections.items():
            if names:
                lines.append(f"{heading}:")
                for name in names[:_MOST_LINES]:
                    lines += _step_lines(steps[name], unresolved=heading == "Unresolved")
                if len(names) > _MOST_LINES:
                    lines.append(f"  and {len(names) - _MOST_LINES:,} more")
        if self.todo:
            lines.append("To do:")
            lines += ("  - " + str(todo).replace("\n", "\n    ") for todo in self.todo[:_MOST_LINES])
            if len(self.todo) > _MOST_LINES:
                lines.append(f"  and {len(self.todo) - _MOST_LINES:,} more")
        return "\n".join(lines)


def without_commands(report: Report) -> str:
    """Returns the report's text without its commands, which a model that has a shell could run."""
    todo = [each.model_copy(update={"commands": {}}) for each in report.todo]
    return str(report.model_copy(update={"todo": todo}))


def _step_lines(step: StepReport, unresolved: bool) -> Iterator[str]:
    notes = []
    if step.status in ("unknown", "running") and step.compensation != "succeeded":
        notes.append("may or may not have happened" if step.status == "unknown" else "is running")
    elif unresolved:
        notes.append(_OWED[step.compensation])
    elif step.compensation == "left":
        notes.append("left by choice")
    elif step.status in ("pending", "waiting"):
        notes.append(step.status)
    elif step.status == "succeeded" and step.compensation is None and step.result is not None and not step.external_id:
        notes.append(shown(step.result))
    if step.message:
        notes.append(" ".join(step.message[:300].split()))
    if step.made_good_by:
        notes.append(f"made good by {step.made_good_by}")
    if step.unstored:
        notes.append(f"its result is not stored ({step.unstored})")
    if step.cost:
        notes.append(f"estimated cost {step.cost}")
    if step.approver:
        notes.append("approved inline" if step.approver == "approver" else f"approved by {step.approver}")
    name = f"{step.name} ({step.external_id})" if step.external_id else step.name
    yield printable(f"  - {name}: {'; '.join(notes)}" if notes else f"  - {name}")
    for change in step.diff or () if unresolved else ():
        yield f"      {printable(change.field)}: was {shown(change.expected)}, is now {shown(change.found)}"


def _as_event(given: Any) -> Event:
    return given if isinstance(given, Event) else convert(given, AnyEvent)


class Entry(Frozen):
    """One event of a run. `compensates` is the `seq` of the success that a compensation takes back."""

    run_id: str
    seq: int
    at: datetime
    type: str
    step: str | None = None
    kind: Kind | None = None
    key: str | None = None
    by: str | None = None
    external_id: str | None = None
    compensates: int | None = None
    text: str
    hash: str
    event: Annotated[Event, PlainValidator(_as_event), PlainSerializer(lambda event: to_builtins(event))]


@dataclass(frozen=True)
class Proposal:
    """A call that is about to be made, as a policy sees it."""

    run_id: str
    step: str
    tool: str
    kind: Kind
    arguments: dict[str, Any]
    compensability: Compensability
    cost: Decimal | None
    context: Any
    _report: Callable[[], Report] = field(repr=False, compare=False)

    @cached_property
    def report(self) -> Report:
        """The run so far, built only if it is asked for."""
        return self._report()


class Deferred(str):
    """The receipt for a call that waits for its scope to commit. It is text, so that a model can read it."""

    step: str

    def __new__(cls, step: str) -> "Deferred":
        receipt = super().__new__(
            cls, f"{step} is queued, and has not happened yet. It will once the whole task succeeds. Do not repeat it."
        )
        receipt.step = step
        return receipt

    def __getnewargs__(self) -> tuple[str]:
        return (self.step,)
