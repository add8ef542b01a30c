"""Copies a SQLite ledger to PostgreSQL, to the byte. This needs no audit key, since nothing is sealed again."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from amends.core.status import UNFINISHED
from amends.errors import LedgerError
from amends.ledger.postgres.ledger import Key, PostgresLedger
from amends.ledger.protocol import Record, Stored
from amends.ledger.sqlite import SQLiteLedger

_RUNS_AT_ONCE = 100
_WHY_NOT = {
    "differs": "another run has that id there, or both copies have gone on",
    "key taken": "another run holds one of its idempotency keys there",
}


class Copied(NamedTuple):
    """Counts of what was copied, of what was there already, and of the source's unfinished runs."""

    runs: int
    pruned: int
    present: int
    unfinished: int
    refused: dict[str, str]  # This says why each of these runs was not copied.


def copy_ledger(source: SQLiteLedger, target: PostgresLedger, progress: Callable[[int], object]) -> Copied:
    """Copies each run whole, with its keys, or not at all. So a copy can be repeated, to finish or to catch up."""
    runs, pruned = source.runs(), source.pruned_ids()
    if owned := [run for run in runs if run.owner and (run.lease_until or 0) > time.time()]:
        left = max(run.lease_until or 0 for run in owned) - time.time()
        raise LedgerError(
            f"run {owned[0].run_id!r} is being worked on, so nothing was copied; stop every process that uses"
            f" {source.location}. If one was killed, wait {left + 1:.0f} s for its lease to end"
        )
    keys: dict[str, list[Key]] = defaultdict(list)
    for tool, key, run_id in source.held_keys():
        keys[run_id].append((tool, key))

    target.adopt_identity(source.identity)
    verdicts: dict[str, str] = {}
    for batch in _batches(source, [*(run.run_id for run in reversed(runs)), *pruned]):
        verdicts |= target.adopt(batch, keys)
        progress(len(verdicts))
    # When catching up, the run that held a taken key may have given it up in a later batch.
    for batch in _batches(source, [run_id for run_id, verdict in verdicts.items() if verdict == "key taken"]):
        verdicts |= target.adopt(batch, keys)

    if source.runs() != runs or len(source.pruned_ids()) != len(pruned):
        raise LedgerError(f"{source.location} changed during the copy; stop every process that uses it, and copy again")
    return Copied(
        runs=sum(verdicts[run.run_id] == "copied" for run in runs),
        pruned=sum(verdicts[run_id] == "copied" for run_id in pruned),
        present=sum(verdict == "present" for verdict in verdicts.values()),
        unfinished=sum(run.status in UNFINISHED for run in runs),
        refused={run_id: _WHY_NOT[verdict] for run_id, verdict in verdicts.items() if verdict in _WHY_NOT},
    )


def _batches(source: SQLiteLedger, run_ids: Sequence[str]) -> Iterator[list[Stored]]:
    for start in range(0, len(run_ids), _RUNS_AT_ONCE):
        found = filter(None, map(source.read, run_ids[start : start + _RUNS_AT_ONCE]))
        yield [Stored(summary, [_without_nul(record) for record in records]) for summary, records in found]


def _without_nul(record: Record) -> Record:
    """Replaces NULs, which only a garbled event has. The event is copied as evidence, and still fails its chain."""
    return Record._make(text.replace("\0", "\ufffd") for text in record)
