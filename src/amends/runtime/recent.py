"""The states of long runs that this process has just released, so that taking one up again need not read it all."""

from typing import NamedTuple

from amends.core.scheduler import Scheduler
from amends.ledger.protocol import Ledger, Record, Stored, Summary
from amends.runtime.cache import BoundedCache
from amends.runtime.live import LiveRun

_MOST_RUNS = 64
_FEWEST_EVENTS = 32  # A shorter run is cheap to read.


class _Released(NamedTuple):
    scheduler: Scheduler
    written: Summary
    last_hash: str


class RecentRuns:
    """Caches the states of released runs. One is used only while the ledger's head for it is the one that we wrote."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._kept = BoundedCache[str, _Released](_MOST_RUNS)

    def __contains__(self, run_id: object) -> bool:
        return run_id in self._kept

    def keep(self, run: LiveRun) -> None:
        """Takes over the state of an unfinished run, if its user is done with it and the ledger has all of it."""
        if run.stored_seq < _FEWEST_EVENTS:
            return
        with run.lock:
            written, in_use = run.written, run.pending or run.busy or run.detached or not run.released
            if written is None or in_use or run.unsure or run.halt or run.state.finished:
                return
            self._kept[run.id] = _Released(run.give_up_state(), written, run.last_hash)

    def take(self, run_id: str) -> tuple[Stored, Scheduler] | None:
        """Removes a kept run and returns it. Its records are just the last hash, which the next write goes on from."""
        if (kept := self._kept.pop(run_id, None)) is None:
            return None
        stored = self._unchanged(kept.written, kept.last_hash)
        return stored and (stored, kept.scheduler)

    def confirm(self, stored: Stored) -> Stored | None:
        """Refreshes the lease details of a run that `take` gave. Returns None for any other run, or a changed one."""
        summary, records = stored
        return None if len(records) == summary.seq else self._unchanged(summary, records[-1].hash)

    def _unchanged(self, known: Summary, last_hash: str) -> Stored | None:
        just_after = known.started_at, f"{known.run_id}\x01"
        found = self._ledger.runs(statuses=[known.status], since=known.started_at, before=just_after, limit=1)
        if found and (found[0].head, found[0].seq) == (known.head, known.seq):
            return Stored(found[0], [Record("", last_hash)])
        return None
