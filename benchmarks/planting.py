"""Large ledgers in little time: copies of one real run, each with its own id, time and hash chain."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from amends import MemoryLedger, Orchestrator, Saga, SQLiteLedger
from amends.ledger.chain import Chain
from amends.ledger.protocol import Record, Write
from amends.testing import FakeClock
from benchmarks.workload import Work, World, saga_of

_BATCH = 5_000
_THEN = 1_500_000_000.5  # when the original ran
_APART = 0.01  # seconds between the starts of two copies


def one_step() -> tuple[World, Saga]:
    world = World(Work(steps=1))
    return world, saga_of(world)


def gated() -> Saga:
    """A saga whose runs park at once, to wait for an approval."""
    return Saga("gated").step("send", lambda: None, compensability="irreversible")


def run_id(number: int) -> str:
    return f"{number:028x}"  # as long as the ids that amends makes up, and like them in order of time


def plant(path: Path, numbers: range, begin: Callable[[Orchestrator], object], sagas: Iterable[Saga] = ()) -> None:
    """Store a copy of the run that `begin` makes under each number, through the ledger's own `write`.

    A worker can move the copies only if their saga is among `sagas`, since any other run's code is tied to its id.
    """
    original, chain = MemoryLedger(), Chain()
    with Orchestrator(original, sagas=sagas, clock=FakeClock(_THEN)) as orchestrator:
        begin(orchestrator)
    (listed,) = original.runs()
    summary, records = original.read(listed.run_id)
    parts = [record.body.split(repr(_THEN)) for record in records]

    def copy(number: int) -> Write:
        at, last, copies = _THEN + number * _APART, run_id(number), []
        stamp = repr(at)
        for body in map(stamp.join, parts):
            last = chain.link(last, body.partition("\n")[0].encode())  # Only the first line is chained.
            copies.append(Record(body, last))
        return Write(
            summary._replace(run_id=run_id(number), head=chain.head(last), started_at=at, updated_at=at), copies
        )

    with closing(SQLiteLedger(path)) as ledger:
        for first in range(0, len(numbers), _BATCH):
            if any(ledger.write([copy(number) for number in numbers[first : first + _BATCH]], time.time())):
                raise AssertionError("the ledger rejected a planted run")


def plant_finished(path: Path, count: int) -> None:
    _, saga = one_step()
    plant(path, range(count), lambda orchestrator: orchestrator.run(saga))
