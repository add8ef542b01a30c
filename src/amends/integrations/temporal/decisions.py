"""A person's decision, as the argument of the `decide` update."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from pydantic import ConfigDict

from amends.core import decisions
from amends.core import events as ev
from amends.core.agenda import Agenda
from amends.engine.drive import decide
from amends.engine.run import Run, Settings
from amends.integrations.temporal.journal import Journal
from amends.integrations.temporal.wire import Message
from amends.runtime.desk import signed

NO_SETTINGS = Settings(approval_ttl=0, auto_approve_cost=Decimal(0), lease=0)  # only calls need any


class Decision(Message):
    model_config = ConfigDict(extra="forbid")

    decision: str  # "approve" or "reject" with `id`, "undo", or one of `resolve`'s with `step`
    id: str = ""
    step: str = ""
    result: Any = None
    by: Any = None
    note: str = ""
    revision: int | None = None

    @property
    def is_undo(self) -> bool:
        return self.decision.strip().lower() == "undo" and not self.step

    def events(self, journal: Journal, now: float) -> list[ev.Event]:
        """Those that would record it, and what follows without a call. Raises `DecisionError` if it does not fit."""
        choose = signed(self._choose, self.by, self.note, self.revision)
        return staged(journal, now, lambda run: list(decide(run, choose)))

    def _choose(self, agenda: Agenda, now: float, by: str, note: str) -> list[ev.Event]:
        choice = self.decision.strip().lower()
        if self.id and choice in ("approve", "reject"):
            return decisions.answer_approval(agenda, now, self.id, choice == "approve", by, note)
        if self.is_undo:
            return decisions.undo(agenda, now, by, note)
        return decisions.resolve(agenda, now, self.step, choice, by, note, self.result)


def staged(journal: Journal, now: float, change: Callable[[Run], object]) -> list[ev.Event]:
    """What `change` emits on a copy of the run, as it would in a process that does not own the run."""
    run = Run(journal.state(), NO_SETTINGS, now)
    change(run)
    return run.pending
