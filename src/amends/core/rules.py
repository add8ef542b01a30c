"""A step's rules as plain data. They are stored with the run, so that reading and deciding need no definitions.

The ledger leaves out what equals a default here, so the defaults are part of its format.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

MAX_STEPS = 10_000
MAX_VALUE_BYTES = 1 << 20
PATIENCE = 10.0  # seconds; a longer wait parks the run
REASK_AFTER = 300.0  # seconds before a worker puts an unanswered lookup again
_GATES = ("approval", "check", "cost", "reread")

Kind = Literal["action", "compensation"]
Choice = Literal["compensate", "skip", "ask"]


class Compensability(StrEnum):
    """How far a step's effect can be taken back."""

    AUTOMATIC = "automatic"
    CONDITIONAL = "conditional"
    MITIGABLE = "mitigable"
    IRREVERSIBLE = "irreversible"
    READ_ONLY = "read_only"


@dataclass(frozen=True, slots=True, kw_only=True)
class CallRules:
    """How an action or a compensation is called."""

    timeout: float | None = 30.0
    settle: float = 5.0
    idempotent: bool = False
    key_lifetime: float | None = None
    approval: bool = False
    hooks: tuple[str, ...] = ()
    window: float | None = None
    cost: str | None = None
    needs_result: bool = False
    restores_snapshot: bool = False
    guarded_by_snapshot: bool = False

    def with_gates_of(self, today: "CallRules") -> "CallRules":
        added = tuple(hook for hook in today.hooks if hook in _GATES and hook not in self.hooks)
        return replace(
            self,
            approval=self.approval or today.approval,
            hooks=self.hooks + added,
            window=today.window or self.window,
            cost=today.cost or self.cost,
            needs_result=self.needs_result or today.needs_result,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """One tool, as a step or as a step's alternative."""

    tool: str
    compensability: Compensability = Compensability.AUTOMATIC
    pivot: bool = False
    priority: int = 0
    depends_on: tuple[str, ...] = ()
    on_failure: Choice | Literal["hook"] = "compensate"
    on_unknown: Literal["ask", "compensate"] = "ask"
    corrects: bool = False
    returns_nothing: bool = False
    action: CallRules
    compensation: CallRules | None = None
    alternatives: tuple["Rules", ...] | None = None
    uses: tuple[str, ...] | None = None  # earlier saga steps whose results fill its arguments

    @property
    def read_only(self) -> bool:
        return self.compensability is Compensability.READ_ONLY

    @property
    def options(self) -> tuple["Rules", ...]:
        """The step's own tool, then its alternatives."""
        return self, *(self.alternatives or ())

    @property
    def runs_alone(self) -> bool:
        """In a parallel saga, what cannot be fully undone waits for all earlier steps, and later ones for it."""
        return self.pivot or self.corrects or any(other.runs_alone for other in self.alternatives or ())

    def with_gates_of(self, today: "Rules") -> "Rules":
        """A run keeps the rules that it began with, but a gate that was added since guards it too."""
        undoing, others = self.compensation, zip(self.alternatives or (), today.alternatives or (), strict=False)
        return replace(
            self,
            action=self.action.with_gates_of(today.action),
            compensation=undoing and today.compensation and undoing.with_gates_of(today.compensation),
            alternatives=tuple(then.with_gates_of(now) for then, now in others) or None,
        )
