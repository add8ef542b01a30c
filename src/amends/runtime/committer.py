"""Group commit: whatever runs have pending while one write is on its way to the disk shares the next."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from amends.errors import LedgerError
from amends.ledger.chain import Chain
from amends.ledger.protocol import Ledger, Stored, Write
from amends.runtime.live import LiveRun
from amends.runtime.threads import Bell, Pool, ring_all


@dataclass(slots=True, eq=False)
class Ticket:
    """One request to commit."""

    run: LiveRun
    verify: bool = False
    release: bool = False
    seen: int | None = None
    done: bool = False
    error: LedgerError | None = None
    bell: Bell | None = None


class Committer:
    """One thread writes at a time, which also puts each run's writes in order."""

    def __init__(self, ledger: Ledger, chain: Chain, pool: Pool, now: Callable[[], float]) -> None:
        self._ledger, self._chain, self._pool, self._now = ledger, chain, pool, now
        self._lock, self._turn = threading.Lock(), threading.Lock()
        self._queue: list[Ticket] = []
        self._writing = False

    def submit(self, ticket: Ticket, *, here: bool = False) -> None:
        """With `here`, the caller's own thread does the write if no other is writing, which saves two hand-offs."""
        leads = False
        try:
            with self._lock:
                self._queue.append(ticket)
                if self._writing:
                    return
                self._writing = leads = True
            if here:
                self._round()
            if self._more_to_write():
                self._pool.submit(self._drain)
        except BaseException:  # an interrupt can strike anywhere above; a second writer is better than none
            if leads and self._more_to_write():
                self._pool.submit(self._drain)
            raise

    def _more_to_write(self) -> bool:
        with self._lock:
            self._writing = bool(self._queue)
            return self._writing

    def _drain(self) -> None:
        try:
            self._round()
            while self._more_to_write():
                self._round()
        except BaseException:  # whoever waits has been told; the next caller must find a working committer
            if self._more_to_write():
                self._pool.submit(self._drain)

    def _round(self) -> None:
        with self._turn:
            self._serve_queue()

    def _serve_queue(self) -> None:
        tickets: list[Ticket] = []
        waiting: dict[LiveRun, list[Ticket]] = {}
        try:
            with self._lock:
                tickets, self._queue = self._queue, []
            for ticket in tickets:
                waiting.setdefault(ticket.run, []).append(ticket)
            while waiting:
                self._write(waiting)
        except BaseException as error:
            waiting = {}
            for ticket in tickets:
                if not ticket.done:
                    waiting.setdefault(ticket.run, []).append(ticket)
                elif ticket.bell is not None:  # an interrupt may have come before its ring
                    ticket.bell.ring()
            for run in list(waiting):
                if isinstance(error, Exception) or threading.current_thread().name == "amends":
                    self._fail(run, waiting, error)
                else:  # an interrupt is for this thread's own run; the others' writes are read back and made again
                    run.unsure = True
            with self._lock:
                self._queue[:0] = [ticket for ticket in tickets if not ticket.done]
            if not isinstance(error, Exception):
                raise

    def _write(self, waiting: dict[LiveRun, list[Ticket]]) -> None:
        writes: dict[LiveRun, Write] = {}
        # One failed read ends the round, as a failed write does, or each run would wait out an outage in turn.
        found = {run: self._ledger.read(run.id) for run in waiting if run.unsure}
        for run, tickets in list(waiting.items()):
            try:
                if run in found:
                    self._read_back(run, tickets, found[run])
                verify = release = False
                with run.lock:
                    for ticket in tickets:
                        verify |= ticket.verify
                        release |= ticket.release and ticket.seen in (None, run.changes)
                    write = run.next_write(self._chain, verify, release)
            except Exception as error:
                self._fail(run, waiting, error)
                continue
            if write is None:
                _answer(waiting.pop(run))
            else:
                writes[run] = write
        answers = self._ledger.write(list(writes.values()), self._now()) if writes else []
        served: list[Ticket] = []
        for run, rejected in zip(writes, answers, strict=True):
            with run.lock:
                run.reject(rejected) if rejected is not None else run.confirm()
            if rejected is None:
                served += waiting.pop(run)
        _answer(served)

    def _read_back(self, run: LiveRun, tickets: list[Ticket], stored: Stored | None) -> None:
        events = self._chain.open(stored) if stored and stored.records else []
        with run.lock:
            run.reconcile(stored, events)
            if run.halt is None:
                for ticket in tickets:
                    ticket.verify = ticket.release = False  # there may be more to do now

    def _fail(self, run: LiveRun, waiting: dict[LiveRun, list[Ticket]], cause: BaseException) -> None:
        error = cause if isinstance(cause, LedgerError) else LedgerError(f"the ledger failed: {cause!r}")
        if error is not cause:
            error.__cause__ = cause
        with run.lock:
            run.unsure = True
            run.stop(error)
        _answer(waiting.pop(run, []), error)


def _answer(tickets: list[Ticket], error: LedgerError | None = None) -> None:
    bells = []
    for ticket in tickets:
        ticket.error, ticket.done = error, True
        if ticket.bell is not None:
            bells.append(ticket.bell)
    if bells:
        ring_all(bells)
