"""The `Ledger` protocol, as SQLite statements."""

import os
import sqlite3
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from amends.core.status import FINAL, UNFINISHED
from amends.errors import LedgerError
from amends.ledger.protocol import Rejected, Stored, Summary, Write, tombstone
from amends.ledger.rows import FORMAT, unpack
from amends.ledger.sqlite.append import TRIGGERS, store
from amends.ledger.sqlite.connection import Connection
from amends.ledger.sqlite.files import check_path
from amends.ledger.sqlite.schema import ROWS_OF_RUN, format_of, identity_of, migrate

# A flag is read as the indexes read it, whatever the column holds.
_COLUMNS = (
    "run_id, saga, status, seq, head, started_at, updated_at, due, NOT NOT notice, NOT NOT asks, owner, lease_ends"
)
# This finds every status in the file, by one look in the index for each.
_STATUSES = """
    WITH RECURSIVE found (name) AS (
        SELECT min(status) FROM runs UNION ALL
        SELECT (SELECT min(status) FROM runs WHERE status > name) FROM found WHERE name IS NOT NULL
    ) SELECT name FROM found WHERE name IS NOT NULL"""


class SQLiteLedger:
    """A ledger in one SQLite file.

    `timeout` is how long to wait for another process's lock. With `create=False` the ledger must exist.
    """

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True, timeout: float = 30) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise LedgerError("a SQLite ledger needs a file; for tests, use MemoryLedger()")
        if os.fspath(path).endswith(("/", os.sep)):
            raise LedgerError(f"the ledger {path} names a folder; name a file, such as trips.db")
        self.path = Path(path).expanduser().absolute()
        self.location = str(self.path)
        file_id = check_path(self.path, create)
        self._reader = Connection(self.path, file_id, timeout, create=create)
        self._writer = Connection(self.path, file_id, timeout, setup=TRIGGERS)
        try:
            if self._reader.read(format_of, self.path) != FORMAT:
                # The writer's triggers need format 2.
                with closing(Connection(self.path, file_id, timeout)) as connection:
                    connection.write(migrate, self.path)
            self.identity = self._reader.read(identity_of, self.path)
        except BaseException:
            self.close()
            raise

    def write(self, writes: Sequence[Write], now: float) -> list[Rejected | None]:
        return self._writer.write(store, writes, now)

    def read(self, run_id: str) -> Stored | None:
        return self._reader.read(_read, run_id)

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
        filters = {"saga = ?": (saga,), "started_at >= ?": (since,), "(started_at, run_id) < (?, ?)": before or (None,)}
        used: dict[str, Sequence[object]] = {
            clause: values for clause, values in filters.items() if values[0] is not None
        }
        table = "runs"
        if asking:
            table, used["asks"] = "runs INDEXED BY runs_asking", ()
        if statuses is None:
            statuses = [*UNFINISHED, *FINAL, *(status for (status,) in self._reader.read(_fetch, _STATUSES))]
        wanted = tuple(dict.fromkeys(statuses))
        # The query merges one index range for each status, so that no filter scans past what it returns.
        ranges = " UNION ALL ".join(
            f"SELECT {_COLUMNS} FROM {table} WHERE {' AND '.join(['status = ?', *used])}"
            + ("" if status == "running" else " AND status <> 'running'")  # This lets SQLite use the partial index.
            for status in wanted
        )
        values = [value for status in wanted for value in (status, *(v for vs in used.values() for v in vs))]
        query = f"{ranges} ORDER BY started_at DESC, run_id DESC LIMIT ?"
        return self._select(query, *values, -1 if limit is None else limit) if wanted else []

    def due(self, by: float, *, notices: bool = False) -> list[Summary]:
        those = f"SELECT {_COLUMNS} FROM runs WHERE due <= ? AND status"
        runs = self._select(f"{those} = 'running' UNION ALL {those} <> 'running' ORDER BY due, started_at", by, by)
        if notices:
            query = f"SELECT {_COLUMNS} FROM runs INDEXED BY runs_to_notice WHERE notice AND (due IS NULL OR due > ?)"
            runs += self._select(query, by)
        return runs

    def claim(self, run_id: str, owner: str, lease: float, now: float, *, dead_owner: str | None = None) -> bool:
        statement = (
            "UPDATE runs SET owner = ?, lease_ends = ?"
            " WHERE run_id = ? AND (owner IS NULL OR lease_ends <= ? OR owner = ?)"
        )
        return self._writer.write(_update, statement, [(owner, now + lease, run_id, now, dead_owner)]) == 1

    def renew(self, held: Sequence[tuple[str, str]], lease: float, now: float) -> None:
        statement = "UPDATE runs SET lease_ends = ? WHERE run_id = ? AND owner = ?"
        self._writer.write(_update, statement, [(now + lease, *run) for run in held])

    def prune(self, runs: Sequence[Summary]) -> int:
        return self._writer.write(_prune, runs)

    def pruned_ids(self) -> list[str]:
        """Returns the id of every pruned run, for `amends copy`."""
        return [run_id for (run_id,) in self._reader.read(_fetch, "SELECT run_id FROM pruned")]

    def held_keys(self) -> list[tuple[str, str, str]]:
        """Returns every (tool, key, run id), for `amends copy`."""
        return self._reader.read(_fetch, "SELECT tool, key, run_id FROM keys")

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _select(self, query: str, *values: object) -> list[Summary]:
        return [_summary(row) for row in self._reader.read(_fetch, query, *values)]


def _summary(row: Sequence[Any]) -> Summary:
    return Summary._make((*row[:8], bool(row[8]), bool(row[9]), *row[10:]))


def _fetch(db: sqlite3.Connection, query: str, *values: object) -> list[Any]:
    return db.execute(query, values).fetchall()


def _read(db: sqlite3.Connection, run_id: str) -> Stored | None:
    db.execute("BEGIN")
    if not (runs := _fetch(db, f"SELECT last_row, {_COLUMNS} FROM runs WHERE run_id = ?", run_id)):
        pruned = _fetch(db, "SELECT run_id, seq, head, started_at FROM pruned WHERE run_id = ?", run_id)
        return tombstone(*pruned[0]) if pruned else None
    # Events are read as bytes, so that a garbled one fails its own chain rather than the read.
    query = f"SELECT CAST(body AS BLOB), CAST(hash AS BLOB) FROM events WHERE id IN {ROWS_OF_RUN} ORDER BY id"
    rows = [
        (body.decode(errors="replace"), hash.decode(errors="replace")) for body, hash in _fetch(db, query, runs[0][0])
    ]
    summary = _summary(runs[0][1:])
    return Stored(summary._replace(head=str(summary.head)), unpack(rows))


def _update(db: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]) -> int:
    db.execute("BEGIN IMMEDIATE")
    changed = db.executemany(statement, rows).rowcount
    db.execute("COMMIT")
    return changed


def _prune(db: sqlite3.Connection, runs: Sequence[Summary]) -> int:
    count = 0
    db.execute("BEGIN IMMEDIATE")
    for run in runs:
        query = "SELECT last_row, head, started_at FROM runs WHERE run_id = ? AND seq = ? AND owner IS NULL"
        for last_row, head, started_at in _fetch(db, query, run.run_id, run.seq):
            db.execute(f"DELETE FROM events WHERE id IN {ROWS_OF_RUN}", [last_row])
            db.execute("DELETE FROM runs WHERE run_id = ?", [run.run_id])
            db.execute("INSERT INTO pruned VALUES (?, ?, ?, ?)", (run.run_id, run.seq, head, started_at))
            count += 1
    db.execute("COMMIT")
    return count
