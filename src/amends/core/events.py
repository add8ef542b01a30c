"""The events of a run: the ledger's format. Times are seconds since the epoch; values are JSON data.

Pydantic checks them as they are written and read. They are plain dataclasses because the engine makes many.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from amends.core.rules import Choice, Kind, Rules

FORMAT_VERSION = 1

Decision = Literal["happened", "did_not_happen", "retry", "compensated", "force", "leave"]
Ending = Literal["succeeded", "failed", "transient", "unknown", "overdue", "conflict", "paused", "withdrawn"]
MAY_HAVE_LANDED: tuple[Ending, ...] = ("succeeded", "unknown", "overdue")
Refusal = Literal[
    "hook", "check", "denied", "rejected", "expired", "window", "conflict", "key_reused", "key_forgotten",
    "result_lost", "unsettled", "cancelled", "paused", "overdue",
]  # fmt: skip


@dataclass(slots=True, kw_only=True)
class Fault:
    """An error as text, so that reading it never needs the exception's class."""

    message: str
    traceback: str | None = None


@dataclass(slots=True, kw_only=True)
class Change:
    """One field of a target that is not as the step left it."""

    field: str
    expected: Any = None
    found: Any = None


@dataclass(slots=True, kw_only=True)
class Event:
    at: float


@dataclass(slots=True, kw_only=True)
class Started(Event):
    """A declared saga with its steps, or a scope (`saga` is None)."""

    type: Literal["started"]
    format: int
    nonce: str
    saga: str | None = None
    version: int | None = None
    steps: dict[str, Rules] | None = None
    parallel: bool = False
    atomic: bool = True
    input: dict[str, Any] | None = None
    context: Any = None
    deadline: float | None = None
    trace: str | None = None
    code: str | None = None  # identifies the code that may serve the run; None if any listed namesake may


@dataclass(slots=True, kw_only=True)
class Entered(Event):
    """A caller came back to a scope, or to a saga that was paused."""

    type: Literal["entered"] = "entered"
    deadline: float | None = None


@dataclass(slots=True, kw_only=True)
class Exited(Event):
    """A scope's caller left. With `until` it waits to be entered again; without, it has ended."""

    type: Literal["exited"] = "exited"
    until: float | None = None
    suspended: bool = False


@dataclass(slots=True, kw_only=True)
class FailuresAccepted(Event):
    type: Literal["failures_accepted"] = "failures_accepted"


@dataclass(slots=True, kw_only=True)
class Committed(Event):
    type: Literal["committed"] = "committed"


@dataclass(slots=True, kw_only=True)
class TurnedBack(Event):
    type: Literal["turned_back"] = "turned_back"
    reason: str
    cause: str | None = None  # the step that failed or stayed unknown
    by: str | None = None


@dataclass(slots=True, kw_only=True)
class Blocked(Event):
    """A worker found no definition that can move the run."""

    type: Literal["blocked"] = "blocked"
    reason: str


@dataclass(slots=True, kw_only=True)
class Unblocked(Event):
    type: Literal["unblocked"] = "unblocked"


@dataclass(slots=True, kw_only=True)
class Noticed(Event):
    """`on_attention` was told of these needs."""

    type: Literal["noticed"] = "noticed"
    needs: tuple[str, ...]


@dataclass(slots=True, kw_only=True)
class Finished(Event):
    type: Literal["finished"] = "finished"
    status: str


@dataclass(slots=True, kw_only=True)
class StepAdded(Event):
    """A tool was called in a scope. `rules` come with the tool's first call only."""

    type: Literal["step_added"]
    step: str
    tool: str
    rules: Rules | None = None
    arguments: dict[str, Any]
    fingerprint: str
    call_id: str | None = None
    key: str | None = None
    deferred: bool = False
    code: str | None = None  # identifies the code that may serve the step; None if any listed namesake may


@dataclass(slots=True, kw_only=True)
class StepEvent(Event):
    step: str
    kind: Kind = "action"


@dataclass(slots=True, kw_only=True)
class Rejoined(StepEvent):
    """A later call in a scope took up a step that was not finished."""

    type: Literal["rejoined"] = "rejoined"
    call_id: str | None = None


@dataclass(slots=True, kw_only=True)
class GatesAdded(StepEvent):
    """The step's definition gained a gate after the run began. These are its rules from here on."""

    type: Literal["gates_added"]
    rules: Rules


@dataclass(slots=True, kw_only=True)
class Intent(StepEvent):
    """An attempt is about to be made. Arguments and snapshot are stored with the first only."""

    type: Literal["intent"] = "intent"
    attempt: int
    key: str
    worker: str
    deadline: float | None = None
    arguments: dict[str, Any] | None = None
    snapshot: Any = None
    cost: str | None = None


@dataclass(slots=True, kw_only=True)
class Outcome(StepEvent):
    """How an attempt ended; `overdue` says that it has not. No `retry_at` means no further attempt."""

    type: Literal["outcome"] = "outcome"
    attempt: int
    outcome: Ending
    result: Any = None
    unstored: str | None = None  # why the result is not here
    external_id: str | None = None
    error: Fault | None = None
    retry_at: float | None = None
    settles_at: float | None = None


@dataclass(slots=True, kw_only=True)
class LookedUp(StepEvent):
    """A lookup's answer. `early` is a "no trace" that does not count yet; no `again_at` means it gave up."""

    type: Literal["looked_up"] = "looked_up"
    answer: Literal["found", "absent", "early", "none"]
    result: Any = None
    unstored: str | None = None
    external_id: str | None = None
    error: Fault | None = None
    again_at: float | None = None


@dataclass(slots=True, kw_only=True)
class Refused(StepEvent):
    """A gate stopped an attempt before it was made."""

    type: Literal["refused"] = "refused"
    reason: Refusal
    error: Fault
    retry_at: float | None = None
    arguments: dict[str, Any] | None = None
    seen: list[Any] | None = None  # the target as a reread found it, boxed because it may be None
    diff: tuple[Change, ...] | None = None


@dataclass(slots=True, kw_only=True)
class ApprovalRequested(StepEvent):
    type: Literal["approval_requested"] = "approval_requested"
    id: str
    key: str
    arguments: dict[str, Any]
    cost: str | None = None
    expires_at: float


@dataclass(slots=True, kw_only=True)
class ApprovalDecided(StepEvent):
    type: Literal["approval_decided"] = "approval_decided"
    id: str
    verdict: Literal["approved", "rejected", "expired"]
    by: str | None = None
    note: str = ""


@dataclass(slots=True, kw_only=True)
class Chose(StepEvent):
    """What follows a failure: the next alternative, or what `on_failure` chose."""

    type: Literal["chose"] = "chose"
    choice: Choice | Literal["alternative"]


@dataclass(slots=True, kw_only=True)
class Resolved(StepEvent):
    """A person's answer to `problem`."""

    type: Literal["resolved"] = "resolved"
    problem: str
    decision: Decision
    by: str
    note: str = ""
    result: Any = None


AnyEvent = Annotated[
    Started | Entered | Exited | FailuresAccepted | Committed | TurnedBack | Noticed | Finished | StepAdded
    | Rejoined | GatesAdded | Intent | Outcome | LookedUp | Refused | ApprovalRequested | ApprovalDecided | Chose
    | Resolved | Blocked | Unblocked,
    Field(discriminator="type"),
]  # fmt: skip
