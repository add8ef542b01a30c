"""The events of a run, which are the ledger's format. Times are seconds since the epoch, and values are JSON data.

The fields that an event lists in `VALUES` can hold the user's data. The ledger keeps them apart from the chained
event, so each has a default. A reader refuses an event or a field that it does not know.
"""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from msgspec import Struct

from amends.core.spec import Kind, StepSpec

FORMAT_VERSION = 2

Decision = Literal["happened", "did_not_happen", "retry", "compensated", "force", "leave"]
Ending = Literal["succeeded", "failed", "transient", "unknown", "overdue", "conflict", "paused", "withdrawn"]
Precondition = Literal[
    "hook", "check", "denied", "rejected", "expired", "window", "key_reused", "key_forgotten", "result_lost",
    "unsettled",
]  # fmt: skip
# What a snapshot hook read: {"value": stored}, {"digest": ...} of a value that may hold a secret, {"gone": True} if
# there is no such target, or {"error": why} if it cannot be told what is there.
Reading = dict[str, Any]


class ErrorInfo(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An error as text, so that reading it never needs the exception's class."""

    message: str
    traceback: str | None = None


@dataclass(slots=True, kw_only=True)
class Change:
    """One field of a target that is not as the step left it."""

    field: str
    expected: Any = None
    found: Any = None


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()


class Event(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, tag=_snake_case):
    VALUES: ClassVar[tuple[str, ...]] = ()

    at: float

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class Started(Event, kw_only=True):
    """A run began: a saga with its declared steps, or a scope, whose `saga` is None."""

    VALUES = ("input", "context", "code")

    format: int = 2  # The run began in this format, which decides how its values are stored.
    nonce: str  # Default idempotency keys derive from the nonce.
    saga: str | None = None
    version: int | None = None
    steps: dict[str, StepSpec] | None = None
    has_policy: bool = False  # An orchestrator without a policy may not go on with it.
    parallel: bool = False
    atomic: bool = True
    input: dict[str, Any] | None = None
    context: Any = None
    deadline: float | None = None
    trace: str | None = None
    # This identifies the code that may serve the run. With None, any listed definition of that name may.
    code: str | None = None


class Entered(Event, kw_only=True):
    """A caller came back to a scope, or to a saga that was paused."""

    deadline: float | None = None


class Exited(Event, kw_only=True):
    """A scope's caller left. With `until`, the scope waits to be entered again; without it, the scope has ended."""

    until: float | None = None
    suspended: bool = False


class FailuresAccepted(Event, kw_only=True):
    """The application accepted the failures of its scope so far."""


class Committed(Event, kw_only=True):
    """A scope ended well, so its deferred calls can be made."""


class TurnedBack(Event, kw_only=True):
    """The run stopped going forward. `cause` is the step that failed or stayed unknown."""

    VALUES = ("reason",)

    reason: str = ""
    cause: str | None = None
    by: str | None = None


class Blocked(Event, kw_only=True):
    """A worker found no definition that can continue the run."""

    reason: str


class Unblocked(Event, kw_only=True):
    """A worker that has the run's definition took it."""


class Noticed(Event, kw_only=True):
    """`on_attention` was told of these approvals, problems or blocks, so it is not told of them again."""

    needs: tuple[str, ...]


class Finished(Event, kw_only=True):
    """The run reached a final status."""

    status: str


class StepAdded(Event, kw_only=True):
    """The run gained a step. `rules` come with a tool's first step, and whenever they have changed.

    The scheduler runs a `deferred` step in its turn, like a declared one. Any other is run by the caller that added it.
    """

    VALUES = ("arguments", "fingerprint", "key", "target", "subject", "code", "captured")

    step: str
    tool: str
    rules: StepSpec | None = None
    arguments: dict[str, Any] | None = None
    fingerprint: str = ""
    call_id: str | None = None
    key: str | None = None
    target: str | None = None
    subject: str | None = None  # If a target is too wide, this digest narrows which failures the call makes good.
    replaces: str | None = None  # This equal call had failed with no reply, so a former owner may yet report it.
    deferred: bool = False
    code: str | None = None  # See `Started.code`.
    captured: str | None = None  # A tool's first step has digests of the text and ids that it and its `self` hold.


class StepEvent(Event, kw_only=True):
    """An event of one step's action or compensation."""

    step: str
    kind: Kind = "action"


class StepTurnedBack(StepEvent, kw_only=True):
    """This step alone is to be compensated. The rest of its run keeps its direction."""

    VALUES = ("note",)

    by: str
    note: str = ""


class Rejoined(StepEvent, kw_only=True):
    """A later tool call in a scope joined a step that the run already had."""

    call_id: str | None = None


class CallerLeft(StepEvent, kw_only=True):
    """The tool's caller was cancelled, so no further attempt is made for it."""


class SpecTightened(StepEvent, kw_only=True):
    """The step's definition became stricter after the run began. These are its rules from here on."""

    rules: StepSpec


class Intent(StepEvent, kw_only=True):
    """An attempt is about to be made. `attempt` counts over all the calls of the step."""

    VALUES = ("key", "arguments", "snapshot", "target")

    attempt: int
    key: str = ""
    worker: str
    deadline: float | None = None
    arguments: dict[str, Any] | None = None  # The arguments are left out if an earlier event has them.
    snapshot: Reading | None = None
    target: str | None = None
    cost: str | None = None


class Delayed(StepEvent, kw_only=True):
    """An attempt begins well after its intent, so it has a later deadline."""

    attempt: int
    deadline: float | None = None


class Outcome(StepEvent, kw_only=True):
    """The worker that made an attempt says how it ended, or that it is overdue. No `retry_at` means no retry."""

    VALUES = ("result", "unstored", "external_id", "error", "after")

    attempt: int
    outcome: Ending
    result: Any = None
    unstored: str | None = None  # This says why the result could not be stored.
    external_id: str | None = None
    after: Reading | None = None
    error: ErrorInfo | None = None
    retry_at: float | None = None
    deadline: float | None = None  # This replaces the intent's deadline, which allowed for time in a queue.


class OwnerLost(StepEvent, kw_only=True):
    """The worker that made an attempt lost the run before it recorded an outcome."""

    attempt: int
    may_be_alive: bool = False
    retry_at: float | None = None


class StoppedWaiting(StepEvent, kw_only=True):
    """The run waited out `settle` for an overdue attempt, and goes on without it."""


class LookedUp(StepEvent, kw_only=True):
    """A lookup was asked. `early` is a "no trace" that does not count yet. Without `again_at`, its retries are over."""

    VALUES = Outcome.VALUES

    answer: Literal["found", "absent", "early", "none"]
    result: Any = None
    unstored: str | None = None
    external_id: str | None = None
    after: Reading | None = None
    error: ErrorInfo | None = None
    again_at: float | None = None


class NotAttempted(StepEvent, kw_only=True):
    """A precondition kept an attempt from being made."""

    VALUES: ClassVar[tuple[str, ...]] = ("error", "arguments")

    error: ErrorInfo | None = None
    arguments: dict[str, Any] | None = None


class Refused(NotAttempted, kw_only=True):
    """A precondition failed for good."""

    reason: Precondition


class Postponed(NotAttempted, kw_only=True):
    """A precondition cannot be met yet, and is judged again at `retry_at`."""

    retry_at: float


class HookPaused(NotAttempted, kw_only=True):
    """A hook paused the call until its caller comes back."""


class ConflictFound(NotAttempted, kw_only=True):
    """The target of a compensation is not as its step left it."""

    VALUES = (*NotAttempted.VALUES, "seen", "diff")

    seen: list[Any] | None = None  # The target as found is wrapped in a list, because it may be None.
    diff: tuple[Change, ...] | None = None


class ApprovalRequested(StepEvent, kw_only=True):
    """The call waits for a person."""

    VALUES = ("key", "arguments")

    id: str
    key: str = ""
    arguments: dict[str, Any] = {}
    cost: str | None = None
    expires_at: float


class ApprovalDecided(StepEvent, kw_only=True):
    """A request for approval was answered, or expired."""

    VALUES = ("note",)

    id: str
    verdict: Literal["approved", "rejected", "expired"]
    by: str | None = None
    note: str = ""


class Chose(StepEvent, kw_only=True):
    """What follows a failure was chosen: the next alternative, or what `on_failure` said."""

    choice: Literal["compensate", "skip", "ask", "alternative"]


class Resolved(StepEvent, kw_only=True):
    """A person made a decision about a step's `problem`."""

    VALUES = ("note", "result")

    problem: str
    decision: Decision
    by: str
    note: str = ""
    result: Any = None


class ResultCorrected(StepEvent, kw_only=True):
    """A person replaced a result that was missing, or that a person had given."""

    VALUES = ("note", "result")

    by: str
    note: str = ""
    result: Any = None


AnyEvent = (
    Started | Entered | Exited | FailuresAccepted | Committed | TurnedBack | Blocked | Unblocked | Noticed | Finished
    | StepAdded | StepTurnedBack | Rejoined | CallerLeft | SpecTightened | Intent | Delayed | Outcome | OwnerLost
    | StoppedWaiting | LookedUp | Refused | Postponed | HookPaused | ConflictFound | ApprovalRequested
    | ApprovalDecided | Chose | Resolved | ResultCorrected
)  # fmt: skip
