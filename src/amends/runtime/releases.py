"""Runs that make no further call here, but cannot be released yet: a call is running, or the ledger is down."""

import threading
from collections.abc import Callable
from functools import partial

from amends.errors import LedgerCorrupt
from amends.runtime.committer import CommitRequest, Committer
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.pool import Pool

_FIRST_RETRY, _LONGEST_RETRY = 0.05, 1.0


class PendingReleases:
    """Keeps each run, with its lease, until its calls have ended and the ledger has taken their outcomes.

    A run that waits here needs no thread of its own.
    """

    def __init__(self, committer: Committer, pool: Pool, forget: Callable[[LiveRun], None]) -> None:
        self._committer, self._pool, self._forget = committer, pool, forget
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        self._ready: dict[LiveRun, None] = {}  # These have changed, or their last write failed.
        self._scheduled = False
        self._delay = 0.0  # It is zero unless the last write failed.

    def add(self, run: LiveRun) -> None:
        with self._lock:
            self._ready[run] = None
        self._schedule()

    def _schedule(self) -> None:
        with self._lock:
            if self._scheduled or not self._ready:
                return
            self._scheduled = True
        try:
            self._pool.submit_later(self._delay, self._flush_as_scheduled)
        except BaseException:
            self._pool.submit_later(self._delay, self._flush_as_scheduled)  # An interrupt may have lost the first.
            raise

    def _flush_as_scheduled(self) -> None:
        try:
            self.flush()
        finally:
            self._scheduled = False
            self._schedule()

    def flush(self) -> None:
        """Stores and releases whatever it can, on this thread. Whoever is about to take a run calls this first."""
        if not self._ready:
            return
        with self._flushing:
            requests = [CommitRequest(run, release=True) for run in list(self._ready) if self._is_quiet(run)]
            if not requests:
                return
            self._committer.write_apart(requests)
            kept = [request for request in requests if not self._settle(request)]
            if kept and not self._delay:
                get_logger().error("outcomes are kept until the ledger takes them", runs=len(kept))
            self._delay = min(max(2 * self._delay, _FIRST_RETRY), _LONGEST_RETRY) if kept else 0.0

    def _is_quiet(self, run: LiveRun) -> bool:
        """Tells whether the run's calls have ended. If they have not, its next change adds it again."""
        with run.lock:
            if run.is_quiet:
                return True
            run.watch(run.changes, partial(self.add, run))
            with self._lock:
                del self._ready[run]
            return False

    def _settle(self, request: CommitRequest) -> bool:
        """Forgets a run unless its write is worth another try. Returns whether it did."""
        run, error = request.run, request.error
        if run.pending and run.stored_seq:
            if not isinstance(error, LedgerCorrupt):
                return False
            get_logger(run_id=run.id).error("an outcome could not be stored")
        self._forget(run)
        with self._lock:
            del self._ready[run]
        return True
