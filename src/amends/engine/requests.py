"""What a procedure can ask of its driver. `amends.engine.run` says how a driver serves each request."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from amends.core.events import Ending, ErrorInfo
from amends.core.spec import Kind

Hook = Literal[
    "attempt", "backoff", "arguments", "idempotency_key", "cost", "approval", "snapshot", "reread", "check", "lookup",
    "target", "guard", "on_failure", "policy", "approver", "on_attention", "on_event",
]  # fmt: skip


class Commit(NamedTuple):
    """Make `run.pending` durable. If someone else wrote first, call `run.rebase` and store what is left.

    With `verify`, write even if nothing is pending, to learn of others' events and prove the lease.
    With `release`, give the lease up too and set `run.released`, unless someone else wrote first.
    """

    verify: bool = False
    release: bool = False
    # If `run.changes` differs from this by then, there may be more to do, so the lease is kept.
    seen: int | None = None


class Wait(NamedTuple):
    """Resume at `until`, or as soon as `run.changes` differs from `seen`."""

    until: float | None
    seen: int


class Spawn(NamedTuple):
    """Drive another procedure of the same run, beside this one."""

    procedure: "Procedure[None]"


@dataclass(slots=True)
class Reply:
    """How user code ended. `live` and `exception` are for the caller in this process; the other fields are data."""

    ending: Ending | Literal["absent"]  # "absent" means that a lookup found no trace.
    value: Any = None
    unstored: str | None = None
    external_id: str | None = None
    after: dict[str, Any] | None = None  # The snapshot hook read this once the call had succeeded.
    error: ErrorInfo | None = None
    delay: float | None = None  # The next try comes after this many seconds. With None, there is no next try.
    time_left: float | None = None  # This much of the timeout was unused. Only a driver that queues calls gives it.
    live: Any = None
    exception: BaseException | None = None


@dataclass(slots=True)
class Invoke:
    """Run user code, given only stored values. The answer is a `Reply`."""

    hook: Hook
    step: str = ""
    tool: str = ""  # This is the step's own tool, even when `option` picks an alternative.
    option: int = 0
    kind: Kind = "action"
    key: str = ""
    attempt: int = 0
    tries: int = 0
    started_at: float | None = None
    arguments: dict[str, Any] | None = None
    result: Any = None
    snapshot: Any = None
    error: ErrorInfo | None = None
    forced: bool = False
    subject: Any = None  # This is any further input that the hook needs.
    late: Callable[[Reply], None] | None = None  # `Run.deliver` gives an attempt's late reply to this function.
    deadline: float | None = None  # The ledger holds this deadline for an attempt.


Request = Commit | Wait | Spawn | Invoke
T = TypeVar("T")
Procedure = Generator[Request, Any, T]
