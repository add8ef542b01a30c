"""A run's events and people's decisions, for a driver that keeps them elsewhere than in a ledger."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import accumulate
from typing import Any

import msgspec

from amends.core import decisions
from amends.core import events as ev
from amends.core.scheduler import Scheduler
from amends.core.state import RunState, fold
from amends.core.status import Status, status
from amends.engine.drive import decide
from amends.engine.run import Run, Settings
from amends.ledger.chain import Chain
from amends.report.history import history
from amends.report.model import Entry
from amends.runtime.decisions import signed

NO_SETTINGS = Settings(approval_ttl=0, auto_approve_cost=Decimal(0), lease=0)  # Only calls need settings.
_decode = msgspec.json.Decoder(list[ev.AnyEvent]).decode


class Journal:
    """A run's events. `text` has them as JSON with commas between, and no salt, so equal events give equal bytes."""

    def __init__(self, run_id: str, text: bytes = b"") -> None:
        self.run_id, self.text = run_id, bytearray(text)
        self.events: list[ev.Event] = list(_decode(b"[%b]" % text))

    def extend(self, events: Iterable[ev.Event]) -> "Journal":
        for event in events:
            self.text += (b",%b" if self.text else b"%b") % msgspec.json.encode(event)
            self.events.append(event)
        return self

    def state(self) -> RunState:
        """Returns a fresh state each time, so that a reader cannot touch the one that is being driven."""
        return fold(self.run_id, self.events)

    def status(self) -> Status:
        return status(Scheduler(self.state()))

    def entries(self) -> list[Entry]:
        bodies = map(bytes, msgspec.json.decode(b"[%b]" % bytes(self.text), type=list[msgspec.Raw]))
        return history(self.run_id, self.events, list(accumulate(bodies, Chain().link, initial=self.run_id))[1:])

    def stage(self, now: float, change: Callable[[Run], object]) -> list[ev.Event]:
        """Returns what `change` emits on a copy of the run, as it would in a process that does not own the run."""
        run = Run(self.state(), NO_SETTINGS, now)
        change(run)
        return run.pending


class Decision(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A person's decision as data: "approve" or "reject" with `id`, "undo", or one of `resolve`'s with `step`."""

    decision: str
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
        """Returns the events that record the decision and what follows without a call, or raises `DecisionError`."""
        choose = signed(self._choose, self.by, self.note, self.revision)
        return journal.stage(now, lambda run: list(decide(run, choose)))

    def _choose(self, scheduler: Scheduler, now: float, by: str, note: str) -> list[ev.Event]:
        choice = self.decision.strip().lower()
        if self.id and choice in ("approve", "reject"):
            return decisions.answer_approval(scheduler, now, self.id, choice == "approve", by, note)
        if self.is_undo:
            return decisions.undo(scheduler, now, by, note)
        return decisions.resolve(scheduler, now, self.step, choice, by, note, self.result)
