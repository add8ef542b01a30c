"""Every error that amends raises, and those that a step raises to say what happened."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from datetime import timedelta

    from amends.report.model import Approval, Report


class AmendsError(Exception):
    """The base of every error here."""

    states_outcome = False  # If true, the message already tells a tool's caller that the call was not made.

    def stating_outcome(self) -> Self:
        self.states_outcome = True
        return self


class Failed(AmendsError):
    """Raised by a call to say that it failed and had no effect."""


class Transient(AmendsError):
    """Raised by a call to say that it had no effect and is worth trying again."""

    retry_after: float | None = None

    def __init__(self, message: str = "", retry_after: float | timedelta | str | None = None) -> None:
        super().__init__(message)
        if retry_after is not None and hasattr(retry_after, "total_seconds"):
            self.retry_after = retry_after.total_seconds()
        elif retry_after is not None:
            with suppress(TypeError, ValueError):  # Raising here would turn a clean refusal into an unknown outcome.
                self.retry_after = float(retry_after)


class Conflict(AmendsError):
    """Raised by a compensation to say that someone else changed its target, so it did nothing."""


class Paused(AmendsError):
    """Raised by a call, before any effect, to park the run without using up an attempt."""


class DefinitionError(AmendsError):
    """A saga, tool or orchestrator is declared in a way that cannot work."""


class InvalidInput(DefinitionError, ValueError):
    """An input, argument, context or id was refused before any effect."""


class SagaFailed(AmendsError):
    """A run did not complete. `report` says what stands and what to do."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class RunNotFound(AmendsError):
    """The ledger has no run with that id."""


class RunMismatch(AmendsError):
    """The id belongs to a run of another saga, input or context."""


class RunBusy(AmendsError):
    """Another live caller owns the run."""


class RunClosed(AmendsError):
    """The run takes no more calls."""


class NoActiveRun(AmendsError):
    """A decorated tool, or `current()`, was called outside a run."""


class NestedCall(AmendsError):
    """A tool with an effect was called inside another step, or a run was begun inside a step or an open scope."""


class OutcomeUnknown(AmendsError):
    """A call may or may not have taken effect."""


class ApprovalRequired(AmendsError):
    """A call was not made, because a person has yet to approve it."""

    def __init__(self, message: str, approval: Approval) -> None:
        super().__init__(message, approval)
        self.approval = approval

    def __str__(self) -> str:
        return str(self.args[0])


class AmbiguousCall(AmendsError):
    """A call equals one that an earlier entry of the scope made. `result` is that call's result."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class KeyReused(AmendsError):
    """An idempotency key already belongs to another call."""


class DecisionError(AmendsError):
    """A decision does not fit the state of the run. Nothing was changed."""


class LedgerError(AmendsError):
    """The ledger could not be opened, read or written."""


class LedgerCorrupt(LedgerError):
    """A run's events fail their hash chain."""
