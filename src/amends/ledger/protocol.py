"""The protocol that every ledger implements. `amends.testing` has its conformance suite."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from amends.core.status import FINAL

PRUNED = "pruned"


class Record(NamedTuple):
    """An event as it is stored, to the byte, and its link in the hash chain."""

    body: str
    hash: str


class Summary(NamedTuple):
    """A run's row in the index. Every field but the lease derives from the run's events."""

    run_id: str
    saga: str | None
    status: str
    seq: int  # The run has this many events.
    head: str  # The head seals the last event.
    started_at: float
    updated_at: float
    due: float | None = None  # A worker can next advance the run at this time.
    notice: bool = False  # `on_attention` has yet to be told of something.
    asks: bool = False  # The run has a pending approval.
    owner: str | None = None
    lease_until: float | None = None  # A store with its own clock gives None once the lease has run out.


class Write(NamedTuple):
    """Events to append to one run, whole or not at all.

    The write is rejected unless the run has `summary.seq - len(records)` events so far; with none, the id must be new.
    With `summary.owner`, it is also rejected unless that owner holds the run and no other run holds one of `claims`. It
    then extends the lease by `lease` seconds, or releases the lease if that is None. A write without an owner leaves
    the lease alone.
    """

    summary: Summary
    records: Sequence[Record]
    lease: float | None = None
    claims: Sequence[tuple[str, str]] = ()  # Each claim is a tool and an idempotency key.
    frees: Sequence[tuple[str, str]] = ()  # The run gives up these claims.

    def fits(self, seq: int, owner: str | None) -> bool:
        """Whether this write may follow a stored run with that many events and that owner."""
        mine = self.summary
        return seq == mine.seq - len(self.records) > 0 and mine.owner in (None, owner)

    @property
    def creates(self) -> bool:
        return self.summary.seq == len(self.records)


class Rejected(NamedTuple):
    """Why a write was not stored: the run `holder` holds `key`, or else the run has other events or another owner."""

    key: tuple[str, str] | None = None
    holder: str | None = None


class Stored(NamedTuple):
    summary: Summary
    records: Sequence[Record]


@runtime_checkable
class Ledger(Protocol):
    """A store of runs. It is safe to use from many threads, and raises `LedgerError` when it fails.

    A store with a clock of its own times leases by that clock.
    """

    @property
    def location(self) -> str | None:
        """What `amends --ledger` takes to open this ledger, without any password; None if there is no such thing."""

    @property
    def identity(self) -> str:
        """Random text that is made with the store and kept in it, backups included. Default keys derive from it."""

    def write(self, writes: Sequence[Write], now: float) -> list[Rejected | None]:
        """Stores or rejects each write, judging those for one run in order. Those stored are durable on return."""

    def read(self, run_id: str) -> Stored | None:
        """Returns one run as of one moment. A pruned run has the status `pruned`, its last head, and no records."""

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
        """Returns the runs that are not pruned, by falling (started_at, run_id), from just below `before`.

        With `asking`, it returns only runs with a pending approval. With no `statuses`, it includes a run whose status
        is one that amends never writes, so that `verify` sees it.
        """

    def due(self, by: float, *, notices: bool = False) -> list[Summary]:
        """Returns the runs due by that time, earliest first. With `notices`, it adds those whose `notice` is set."""

    def claim(self, run_id: str, owner: str, lease: float, now: float, *, dead_owner: str | None = None) -> bool:
        """Takes a run that has no owner, whose lease has run out, or that `dead_owner` holds."""

    def renew(self, held: Sequence[tuple[str, str]], lease: float, now: float) -> None:
        """Extends the lease of each (run id, owner) whose owner still has the run."""

    def prune(self, runs: Sequence[Summary]) -> int:
        """Drops the events of those runs that still have that `seq` and no owner. Ids and claims stay taken."""

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        """Calls `wake` when work may have come due, if the store can tell. Returns a function that stops this."""

    def close(self) -> None: ...


def new_identity() -> str:
    return os.urandom(16).hex()


def can_prune(summary: Summary, before: float) -> bool:
    return summary.status in FINAL and summary.due is None and summary.owner is None and summary.updated_at < before


def tombstone(run_id: str, seq: int, head: str, started_at: float = 0.0) -> Stored:
    """Returns what is left of a pruned run. It keeps `started_at`, so that a listing can still go on from it."""
    return Stored(Summary(run_id, None, PRUNED, seq, head, started_at, 0.0), ())
