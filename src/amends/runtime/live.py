"""A run that this process has open: its lock, its definitions, and how its pending events become a write."""

import asyncio
import logging
import threading
from collections.abc import Callable
from copy import deepcopy
from enum import Enum, auto

from amends.core import events as ev
from amends.core.scheduler import Scheduler
from amends.core.state import RunState
from amends.core.status import due, has_pending_approval, status, status_while_calling, unnoticed
from amends.engine.requests import Invoke
from amends.engine.run import Run, Settings
from amends.errors import LedgerCorrupt, RunBusy
from amends.execute.bindings import Bindings
from amends.ledger.chain import Chain
from amends.ledger.protocol import Rejected, Stored, Summary, Write
from amends.report.build import build_report, final_report, snapshot
from amends.report.history import entry
from amends.report.model import Report
from amends.report.subjects import subject_of
from amends.runtime.logs import log, logger
from amends.runtime.tracing import RunSpan


class AlreadyStarted(RunBusy):
    """The id of a run that we tried to create is taken."""


class Ownership(Enum):
    """Says which part of this process must release a run. `released` says whether the ledger still shows our lease."""

    OPEN = auto()  # The caller that created or claimed it, such as a scope that has not been left.
    DRIVEN = auto()  # The manager, which is driving it for that caller.
    WATCHED = auto()  # A background thread, which drives it while a call is overdue.
    RELEASING = auto()  # Nobody drives it again. It is forgotten once its calls have ended and are stored.


class LiveRun(Run):
    """A run in this process. `lock` guards all of it, and is never held across I/O or user code."""

    bindings: Bindings
    location: str | None = None  # It is the ledger's location, for the commands in reports.
    announces = False
    span: RunSpan | None = None
    loop: asyncio.AbstractEventLoop | None = None  # The caller's async functions run on this loop.
    ownership = Ownership.OPEN
    unsure = False  # The ledger may differ from what we believe, so it must be read before the next write.
    written: Summary | None = None  # It is our latest write, unless the run has been read since.
    _unconfirmed: Write | None = None
    _parting_report: Callable[[], Report] | None = None

    def __init__(self, state: RunState, settings: Settings, now: float, worker: str | None, stored: Stored | None):
        super().__init__(state, settings, now, worker)
        self.lock = threading.Lock()
        self.released = worker is None
        self.cancels: dict[str, Callable[[], object]] = {}  # Each cancels an async action, by its step's name.
        self.callers: list[asyncio.AbstractEventLoop] = []  # It has the loop of each task that is inside a tool call.
        self._adopt(stored)
        if stored is None:
            self.begin()

    @property
    def driven(self) -> bool:
        """Tells whether its caller has handed it to the manager, which then releases it."""
        return self.ownership is not Ownership.OPEN

    def report(self) -> Report:
        with self.lock:
            return (self._parting_report or snapshot(self.scheduler, self.bindings.now(), self.location))()

    def last_report(self) -> Report:
        """Returns the report for the caller of a run that has been driven as far as it goes."""
        with self.lock:
            is_over = self.state.finished and self.released and not (self.detached or self.busy)
            return (final_report if is_over else build_report)(self.scheduler, self.bindings.now(), self.location)

    def give_up_state(self) -> Scheduler:
        """Hands the state over for other code to change. This run's report stays as it is now."""
        self._parting_report = snapshot(self.scheduler, self.bindings.now(), self.location)
        return self.scheduler

    def reuse(self, scheduler: Scheduler) -> None:
        """Adopts a scheduler that has already sorted this run's steps, unless the run was read afresh since."""
        if scheduler.state is self.state:
            self.scheduler = scheduler

    def subject(self, request: Invoke) -> object:
        if request.hook == "on_attention":
            return self.report()
        with self.lock:
            return subject_of(self.state, request, self.report)

    def _adopt(self, stored: Stored | None) -> None:
        self.stored_seq, self.written = stored.summary.seq if stored else 0, None
        self.last_hash = stored.records[-1].hash if stored else self.id

    def next_write(self, chain: Chain, verify: bool, release: bool) -> Write | None:
        """Returns the write that stores the pending events and keeps or frees the lease, or None if none is needed."""
        if self.halt is not None and not self.stored_seq:  # The run was never stored, and now never will be.
            self.pending.clear()
            self.released = True
        if not self.pending and (self.released or not (verify or release)):
            return None
        state, scheduler = self.state, self.scheduler
        records = chain.seal(self.last_hash, self.pending)
        keeps_lease = not (release or self.released)
        summary = Summary(
            self.id,
            state.start.saga,
            status_while_calling(state) if self.pending and type(self.pending[-1]) is ev.Intent else status(scheduler),
            self.stored_seq + len(records),
            chain.head(records[-1].hash if records else self.last_hash),
            state.start.at,
            state.at,
            0.0 if keeps_lease else due(scheduler),  # An owned run is always due, so that it is found if we die.
            not keeps_lease and bool(unnoticed(scheduler)),
            has_pending_approval(scheduler),
            None if self.released else self.worker,
        )
        lease = self.settings.lease if keeps_lease else None
        self._unconfirmed = Write(summary, records, lease, *(self._key_changes() if state.by_key else ()))
        return self._unconfirmed

    def _key_changes(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
        """Returns the custom keys that the pending events claim, and those that they free."""
        claims, frees = {}, {}
        for event in self.pending:
            if isinstance(event, ev.StepEvent) and event.kind == "action":
                step = self.state.steps[event.step]
                for key, is_held in step.keys().items():
                    if self.state.by_key.get(key) is not step:
                        continue
                    if not is_held:
                        frees[key] = True
                    elif isinstance(event, ev.Intent) or self.released:
                        claims[key] = True
        return list(claims), list(frees)

    def confirm(self) -> None:
        """Notes that the last write is durable."""
        write, self._unconfirmed = self._unconfirmed, None
        assert write is not None
        records = write.records
        if self.announces or logger.isEnabledFor(logging.INFO):
            self._announce(write)
        self.stored(len(records))
        self.stored_seq, self.written = write.summary.seq, write.summary
        self.last_hash = records[-1].hash if records else self.last_hash
        self.released = write.lease is None

    def _announce(self, write: Write) -> None:
        for seq, (event, record) in enumerate(zip(self.pending, write.records, strict=False), self.stored_seq + 1):
            if self.announces:
                self.announce([entry(self.state, seq, deepcopy(event), record.hash)])
            names = ("step", "kind", "attempt", "outcome", "answer", "verdict", "decision", "status")
            fields = {name: getattr(event, name) for name in names if hasattr(event, name)}
            log(logging.INFO, getattr(event, "type", ""), run_id=self.id, **fields)

    def reject(self, rejected: Rejected) -> None:
        self._unconfirmed, self.unsure = None, True
        if rejected.key is not None:
            self.refuse_key(rejected.key, rejected.holder or "")

    def reconcile(self, stored: Stored | None, events: list[ev.Event]) -> None:
        """Takes in what the ledger holds: our own unconfirmed write, other people's events, or a new owner."""
        write = self._unconfirmed
        if write and write.records and stored and write.records[-1] in stored.records[write.summary.seq - 1 :][:1]:
            self.confirm()
        self._unconfirmed, self.unsure = None, False
        if stored is None and not self.stored_seq:
            self.rebase([])
        elif stored is None or not stored.records or not self.stored_seq:
            gone = LedgerCorrupt(f"run {self.id!r} has gone from the ledger")
            self.stop(gone if self.stored_seq else AlreadyStarted(f"run {self.id!r} already exists"))
            self.pending.clear()
            self.released = True
            self.rebases += 1
        else:
            if (
                stored.records[self.stored_seq - 1 :][:1] == []
                or stored.records[self.stored_seq - 1].hash != self.last_hash
            ):
                raise LedgerCorrupt(f"run {self.id!r} has lost events that were stored")
            lost = not self.released and stored.summary.owner != self.worker
            if lost:
                self.released = True
                self.stop(RunBusy(f"run {self.id!r} was taken over after our lease ran out; its new owner goes on"))
            self._adopt(stored)
            self.rebase(events, still_owner=not self.released)
