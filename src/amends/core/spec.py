"""A step's rules as plain data. They are stored with the run, so that reading and deciding need no definitions.

The ledger leaves out what equals a default here, so the defaults are part of its format.
"""

import hashlib
from enum import StrEnum
from functools import cached_property
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

MAX_STEPS = 10_000
MAX_VALUE_BYTES = 1 << 20
DEFAULT_TIMEOUT = 30.0
DEFAULT_ATTEMPTS = 6
DEFAULT_SETTLE = 5.0
PATIENCE = 10.0  # A wait of more seconds than this parks the run.
REASK_AFTER = 300.0  # A worker asks an unanswered lookup again after this many seconds.
_PRECONDITIONS = ("approval", "check", "cost", "reread", "target")

Kind = Literal["action", "compensation"]
Choice = Literal["compensate", "skip", "ask"]


class Compensability(StrEnum):
    """How far a step's effect can be taken back."""

    AUTOMATIC = "automatic"
    CONDITIONAL = "conditional"
    MITIGABLE = "mitigable"
    IRREVERSIBLE = "irreversible"
    READ_ONLY = "read_only"


class CallSpec(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How an action or a compensation is called."""

    timeout: float | None = DEFAULT_TIMEOUT
    settle: float = DEFAULT_SETTLE  # A request can land for this long after its attempt has ended.
    lands_until_deadline: bool = True  # With no `settle` given, an attempt that ends early can still land.
    idempotent: bool = False
    key_lifetime: float | None = None
    approval: bool = False
    hooks: tuple[str, ...] = ()
    window: float | None = None
    cost: str | None = None
    needs_result: bool = False
    restores_snapshot: bool = False
    guarded_by_snapshot: bool = False

    def tightened_by(self, today: "CallSpec") -> "CallSpec":
        added = tuple(hook for hook in today.hooks if hook in _PRECONDITIONS and hook not in self.hooks)
        return replace(
            self,
            timeout=self.timeout and today.timeout and max(self.timeout, today.timeout),
            settle=max(self.settle, today.settle),
            lands_until_deadline=self.lands_until_deadline or today.lands_until_deadline,
            key_lifetime=today.key_lifetime if self.idempotent else None,
            approval=self.approval or today.approval,
            hooks=self.hooks + added,
            window=today.window or self.window,
            cost=today.cost or self.cost,
            needs_result=self.needs_result or today.needs_result,
            restores_snapshot=self.restores_snapshot or today.restores_snapshot,
            guarded_by_snapshot=today.guarded_by_snapshot,
        )


class StepSpec(
    Struct, frozen=True, cache_hash=True, dict=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """The rules of one tool, as a step or as a step's alternative."""

    tool: str
    compensability: Compensability = Compensability.AUTOMATIC
    pivot: bool = False
    priority: int = 0
    depends_on: tuple[str, ...] = ()
    on_failure: Literal["compensate", "skip", "ask", "hook"] = "compensate"
    on_unknown: Literal["ask", "compensate"] = "ask"
    corrects: bool = False
    returns_nothing: bool = False
    result_types: tuple[str, ...] = ()  # The result has one of these JSON types, or any if none is listed.
    result_fields: tuple[str, ...] = ()  # A result that is an object has these fields.
    action: CallSpec
    compensation: CallSpec | None = None
    alternatives: "tuple[StepSpec, ...] | None" = None
    uses: tuple[str, ...] | None = None  # The results of these earlier steps fill the step's arguments.

    @cached_property
    def read_only(self) -> bool:
        return self.compensability is Compensability.READ_ONLY

    @property
    def options(self) -> tuple["StepSpec", ...]:
        """The step's own tool, then its alternatives."""
        return self, *(self.alternatives or ())

    @property
    def runs_alone(self) -> bool:
        """Whether, in a parallel saga, the step runs with no other beside it, because it cannot be fully undone."""
        return self.pivot or self.corrects or any(other.runs_alone for other in self.alternatives or ())

    @cached_property
    def orders_target(self) -> bool:
        """Whether calls on this tool's target are made one at a time, and undone newest first."""
        undoing = self.compensation
        return "target" in self.action.hooks or (undoing is not None and undoing.restores_snapshot)

    def tightened_by(self, today: "StepSpec") -> "StepSpec":
        """Returns the rules that the run began with, plus any precondition or longer wait that `today` adds.

        A fee, a window, a key's lifetime and `reread=False` describe the service as it is now, so today's apply.
        """
        undoing, others = self.compensation, zip(self.alternatives or (), today.alternatives or (), strict=False)
        return replace(
            self,
            action=self.action.tightened_by(today.action),
            compensation=undoing and today.compensation and undoing.tightened_by(today.compensation),
            alternatives=tuple(then.tightened_by(now) for then, now in others) or None,
        )


def backoff(key: str, tries: int, most: int = DEFAULT_ATTEMPTS) -> float | None:
    """Returns the wait after that many tries, or None once there have been `most`.

    The wait doubles from 0.25 s up to a minute. The jitter comes from the key, so that a schedule can be replayed.
    """
    if tries >= most:
        return None
    jitter = hashlib.sha256(f"{key}:{tries}".encode()).digest()[0] / 1024
    return min(60.0, 0.25 * 2.0 ** min(tries - 1, 8)) * (1 + jitter)
