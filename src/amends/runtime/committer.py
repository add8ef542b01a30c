"""Group commit: the runs that ask to commit while one write is on its way to the disk share the next write."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from amends.errors import LedgerError
from amends.ledger.chain import Chain
from amends.ledger.protocol import Ledger, Stored, Write
from amends.runtime.live import LiveRun
from amends.runtime.pool import Pool, on_our_thread
from amends.runtime.waiting import Waiter, wake_all


@dataclass(slots=True, eq=False)
class CommitRequest:
    """Asks for a run's pending events to be stored. `amends.engine.requests.Commit` explains the options."""

    run: LiveRun
    verify: bool = False
    release: bool = False
    seen: int | None = None
    done: bool = False
    error: LedgerError | None = None
    waiter: Waiter | None = None


_ByRun = dict[LiveRun, list[CommitRequest]]


class Committer:
    """Writes the runs' events in batches. One thread writes at a time, which also puts each run's writes in order."""

    def __init__(self, ledger: Ledger, chain: Chain, pool: Pool, now: Callable[[], float]) -> None:
        self._ledger, self._chain, self._pool, self._now = ledger, chain, pool, now
        self._lock, self._write_lock = threading.Lock(), threading.Lock()
        self._queue: list[CommitRequest] = []
        self._writing = False

    def submit(self, request: CommitRequest, *, here: bool = False) -> None:
        """Queues a request. With `here`, the caller writes if no other thread is writing, which saves two hand-offs."""
        leads = False
        try:
            with self._lock:
                self._queue.append(request)
                if self._writing:
                    return
                self._writing = leads = True
            if not here:
                self._pool.submit(self._drain, "write")
                return
            self._write_queue()
            while self._more_to_write() and not self._pool.try_submit(self._drain, "write"):
                self._write_queue()
        except BaseException:  # An interrupt can strike anywhere above, and a second writer is better than none.
            if leads and self._more_to_write():
                self._pool.submit(self._drain, "write")
            raise

    def write_apart(self, requests: list[CommitRequest]) -> None:
        """Serves requests on this thread, in a write of their own, so that their failure is no other run's."""
        with self._write_lock:
            self._serve(requests)

    def _more_to_write(self) -> bool:
        with self._lock:
            self._writing = bool(self._queue)
            return self._writing

    def _drain(self) -> None:
        try:
            self._write_queue()
            while self._more_to_write():
                self._write_queue()
        except BaseException:  # Whoever waits has been told, and the next caller must find a working committer.
            if self._more_to_write():
                self._pool.submit(self._drain, "write")
            if not on_our_thread():
                raise

    def _write_queue(self) -> None:
        with self._write_lock:
            self._serve(None)

    def _serve(self, given: list[CommitRequest] | None) -> None:
        """Answers the given requests, or else all that are queued."""
        requests = given or []
        waiting: _ByRun = {}
        try:
            if given is None:
                with self._lock:
                    requests, self._queue = self._queue, []
            for request in requests:
                waiting.setdefault(request.run, []).append(request)
            while waiting:
                self._write(waiting)
        except BaseException as error:
            waiting = {}
            for request in requests:
                if not request.done:
                    waiting.setdefault(request.run, []).append(request)
                elif request.waiter is not None:  # An interrupt may have come before it was woken.
                    request.waiter.wake()
            for run in list(waiting):
                if isinstance(error, Exception) or on_our_thread():
                    self._fail(run, waiting, error)
                else:  # An interrupt is for this thread's own run. The others' writes are read back and made again.
                    run.unsure = True
            with self._lock:
                self._queue[:0] = [request for request in requests if not request.done]
            if not isinstance(error, Exception):
                raise

    def _write(self, waiting: _ByRun) -> None:
        writes: dict[LiveRun, Write] = {}
        # One failed read ends the round, as a failed write does, or each run would wait out an outage in turn.
        found = {run: self._ledger.read(run.id) for run in waiting if run.unsure}
        for run, requests in list(waiting.items()):
            try:
                if run in found:
                    self._read_back(run, requests, found[run])
                verify = release = False
                with run.lock:
                    for request in requests:
                        verify |= request.verify
                        release |= request.release and request.seen in (None, run.changes)
                    write = run.next_write(self._chain, verify, release)
            except Exception as error:
                self._fail(run, waiting, error)
                continue
            if write is None:
                _answer(waiting.pop(run))
            else:
                writes[run] = write
        answers = self._ledger.write(list(writes.values()), self._now()) if writes else []
        served: list[CommitRequest] = []
        for run, rejected in zip(writes, answers, strict=True):
            with run.lock:
                run.reject(rejected) if rejected is not None else run.confirm()
            if rejected is None:
                served += waiting.pop(run)
        _answer(served)

    def _read_back(self, run: LiveRun, requests: list[CommitRequest], stored: Stored | None) -> None:
        events = self._chain.open(stored) if stored and stored.records else []
        with run.lock:
            run.reconcile(stored, events)
            if run.halt is None:
                for request in requests:
                    request.verify = request.release = False  # There may be more to do now.

    def _fail(self, run: LiveRun, waiting: _ByRun, cause: BaseException) -> None:
        error = cause if isinstance(cause, LedgerError) else LedgerError(f"the ledger failed: {cause!r}")
        if error is not cause:
            error.__cause__ = cause
        with run.lock:
            run.unsure = True
            run.stop(error)
        _answer(waiting.pop(run, []), error)


def _answer(requests: list[CommitRequest], error: LedgerError | None = None) -> None:
    waiters = []
    for request in requests:
        request.error, request.done = error, True
        if request.waiter is not None:
            waiters.append(request.waiter)
    if waiters:
        wake_all(waiters)
