"""What users read: reports, approvals, proposals and the entries of a run's history."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any

from msgspec import convert, to_builtins
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from amends.core.events import AnyEvent, Change, Event
from amends.core.rules import Compensability, Kind
from amends.core.standing import CompensationStatus, StepStatus
from amends.core.verdicts import Status
from amends.report.lazy import LazyModel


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
        from amends.report.text import approval_text

        return approval_text(self)


class Todo(Frozen, LazyModel):
    """One thing that a person must do. `commands` has a shell command for each decision that fits."""

    step: str | None = None
    reason: str
    text: str
    commands: dict[str, str] = Field(default_factory=dict)
    approval: Approval | None = None

    def __str__(self) -> str:
        from amends.report.text import todo_text

        return todo_text(self)


class StepReport(Frozen, LazyModel):
    """Values are in their stored form, JSON data. `tool` is the one in use, which may be an alternative."""

    name: str
    tool: str
    compensability: Compensability
    status: StepStatus
    arguments: dict[str, Any] | None = None
    result: Any = None
    unstored: str | None = None  # why the result is missing
    error: str | None = None  # of the action, else of the compensation, with its traceback
    message: str | None = None  # the same, without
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
    made_good_by: str | None = None  # This later call closed its failure.
    correctable: bool = False  # A person may replace its result now.


class Report(Frozen, LazyModel):
    """What stands, what was undone, what is unresolved, and what to do. `saga` is None for a scope."""

    run_id: str
    saga: str | None
    version: int | None = None
    status: Status
    reason: str | None = None  # why it turned back or stopped
    started_at: datetime
    updated_at: datetime
    due_at: datetime | None = None  # when a worker can next move it
    undoable: bool = False  # whether `undo` would be accepted now
    revision: int
    context: Any = None
    steps: dict[str, StepReport] = Field(default_factory=dict)
    succeeded: list[str] = Field(default_factory=list)
    compensated: list[str] = Field(default_factory=list)
    corrected: list[str] = Field(default_factory=list)
    failed: list[str] = Field(default_factory=list)
    unresolved: list[str] = Field(default_factory=list)
    incidents: list[str] = Field(default_factory=list)  # effects that could not be undone, only corrected
    todo: list[Todo] = Field(default_factory=list)

    def __str__(self) -> str:
        from amends.report.text import report_text

        return report_text(self)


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
