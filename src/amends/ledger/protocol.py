"""What a store must do. `amends.testing` has the conformance suite."""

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
    """A run's row in the index. All but the lease derives from its events."""

    run_id: str
    saga: str | None
    status: str
    seq: int  # how many events it has
    head: str  # seals the last of them
    started_at: float
    updated_at: float
    due: float | None = None  # when a worker can next move it
    notice: bool = False  # `on_attention` has yet to be told of something
    asks: bool = False  # it has a pending approval
    owner: str | None = None
    lease_until: float | None = None  # a store with its own clock gives None once the lease has run out


class Write(NamedTuple):
    """Events to append to one run, whole or not at all.

    It is refused unless the run has `summary.seq - len(records)` events so far; with none, the id must be new.
    With `summary.owner`, it is refused unless that owner holds the run and no other run holds one of `claims`; it
    then extends the lease by `lease` seconds, or gives it up if that is None. Without, it leaves the lease alone.
    """

    summary: Summary
    records: Sequence[Record]
    lease: float | None = None
    claims: Sequence[tuple[str, str]] = ()  # (tool, idempotency key)
    frees: Sequence[tuple[str, str]] = ()  # claims of this run to give up

    def fits(self, seq: int, owner: str | None) -> bool:
        """Whether it may follow a stored run with that many events and that owner."""
        mine = self.summary
        return seq == mine.seq - len(self.records) > 0 and mine.owner in (None, owner)

    @property
    def creates(self) -> bool:
        return self.summary.seq == len(self.records)


class Rejected(NamedTuple):
    """Why a write was not stored: `key` is held by the run `holder`, or else the run has moved on."""

    key: tuple[str, str] | None = None
    holder: str | None = None


class Stored(NamedTuple):
    summary: Summary
    records: Sequence[Record]


@runtime_checkable
class Ledger(Protocol):
    """Safe to use from many threads. Trouble is a `LedgerError`. A store with a clock of its own times leases by it."""

    @property
    def location(self) -> str | None:
        """What `amends --ledger` takes to open this ledger, without any password; None if there is no such thing."""

    @property
    def identity(self) -> str:
        """Random text that is made with the store and kept in it, backups included. Default keys derive from it."""

    def write(self, writes: Sequence[Write], now: float) -> list[Rejected | None]:
        """Stores or rejects each write, judging those for one run in order. Those stored are durable on return."""

    def read(self, run_id: str) -> Stored | None:
        """One run, from one moment. A pruned run has the status `pruned`, its last head, and no records."""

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
        """Runs that are not pruned, by falling (started_at, run_id), below `before`; with `asking`, those that ask.

        With no `statuses`, that includes a run whose status is one that amends never writes, so that `verify` sees it.
        """

    def due(self, by: float, *, notices: bool = False) -> list[Summary]:
        """Runs due by that time, earliest first; with `notices`, also those that have one."""

    def claim(self, run_id: str, owner: str, lease: float, now: float, *, dead_owner: str | None = None) -> bool:
        """Takes a run that has no owner, whose lease has run out, or that `dead_owner` holds."""

    def renew(self, held: Sequence[tuple[str, str]], lease: float, now: float) -> None:
        """Extends the lease of each (run id, owner) that still holds."""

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
    """What is left of a pruned run. With its `started_at`, a listing can still go on from it."""
    return Stored(Summary(run_id, None, PRUNED, seq, head, started_at, 0.0), ())
