"""An in-memory ledger for tests, which is lost with its process."""

import threading
from collections.abc import Callable, Collection, Sequence
from heapq import nlargest

from amends.ledger.protocol import Record, Rejected, Stored, Summary, Write, new_identity, tombstone


class MemoryLedger:
    location = None

    def __init__(self) -> None:
        self.identity = new_identity()
        self._lock = threading.Lock()
        self._summaries: dict[str, Summary] = {}
        self._records: dict[str, list[Record]] = {}
        self._wanting_work: set[str] = set()
        self._pruned: dict[str, Stored] = {}
        self._keys: dict[tuple[str, str], str] = {}

    def write(self, writes: Sequence[Write], now: float) -> list[Rejected | None]:
        with self._lock:
            return [self._write(write, now) for write in writes]

    def _write(self, write: Write, now: float) -> Rejected | None:
        new = write.summary
        run_id, old = new.run_id, self._summaries.get(new.run_id)
        if not (write.fits(old.seq, old.owner) if old else write.creates and run_id not in self._pruned):
            return Rejected()
        for key in write.claims if new.owner else ():
            if self._keys.get(key, run_id) != run_id:
                return Rejected(key, self._keys[key])
        for key in write.claims:
            self._keys.setdefault(key, run_id)
        for key in write.frees:
            if self._keys.get(key) == run_id:
                del self._keys[key]
        if new.owner is None:
            lease = (old.owner, old.lease_until) if old else (None, None)
        else:
            lease = (None, None) if write.lease is None else (new.owner, now + write.lease)
        summary = Summary(*new[:-2], *lease)  # type: ignore[call-arg,unused-ignore]
        records = self._records.setdefault(run_id, [])
        records += write.records  # No call returns between here and the end, so an interrupt cannot split the write.
        self._summaries[run_id] = summary
        if new.due is not None or new.notice:
            self._wanting_work.add(run_id)
        else:
            self._wanting_work.discard(run_id)
        return None

    def read(self, run_id: str) -> Stored | None:
        with self._lock:
            if run_id in self._summaries:
                return Stored(self._summaries[run_id], list(self._records[run_id]))
            return self._pruned.get(run_id)

    def runs(
        self,
        *,
        statuses: Collection[str] | None = None,
        saga: str | None = None,
        asking: bool = False,
        since: float | None = None,
        before: tuple[float, str] | None = None,
        limit: int | None = None,
    ) -> list[Summary]:
        with self._lock:
            found = [
                run
                for run in self._summaries.values()
                if (statuses is None or run.status in statuses)
                and (saga is None or run.saga == saga)
                and (run.asks or not asking)
                and (since is None or run.started_at >= since)
                and (before is None or (run.started_at, run.run_id) < before)
            ]
        return nlargest(len(found) if limit is None else limit, found, key=lambda run: (run.started_at, run.run_id))

    def due(self, by: float, *, notices: bool = False) -> list[Summary]:
        with self._lock:
            runs = [self._summaries[run_id] for run_id in self._wanting_work]
        found = [run for run in runs if (run.due is not None and run.due <= by) or (notices and run.notice)]
        return sorted(found, key=lambda run: (run.due or 0.0, run.started_at, run.run_id))

    def claim(self, run_id: str, owner: str, lease: float, now: float, *, dead_owner: str | None = None) -> bool:
        with self._lock:
            run = self._summaries.get(run_id)
            if run is None or (run.owner not in (None, dead_owner) and (run.lease_until or 0.0) > now):
                return False
            self._summaries[run_id] = run._replace(owner=owner, lease_until=now + lease)
            return True

    def renew(self, held: Sequence[tuple[str, str]], lease: float, now: float) -> None:
        with self._lock:
            for run_id, owner in held:
                if (run := self._summaries.get(run_id)) and run.owner == owner:
                    self._summaries[run_id] = run._replace(lease_until=now + lease)

    def prune(self, runs: Sequence[Summary]) -> int:
        with self._lock:
            before = len(self._pruned)
            for run_id, seq in ((run.run_id, run.seq) for run in runs):
                if (run := self._summaries.get(run_id)) and run.seq == seq and run.owner is None:
                    del self._summaries[run_id], self._records[run_id]
                    self._wanting_work.discard(run_id)
                    self._pruned[run_id] = tombstone(run_id, seq, run.head, run.started_at)
            return len(self._pruned) - before

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        """There is nothing to release, and the events stay for the next orchestrator."""
