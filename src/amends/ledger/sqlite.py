"""The default ledger: one SQLite file, shared by any number of processes on one machine."""

import os
import sqlite3
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from amends.core.verdicts import FINAL, UNFINISHED
from amends.errors import LedgerError
from amends.ledger.protocol import Record, Rejected, Stored, Summary, Write, tombstone
from amends.ledger.sqlite_file import Connection, check_path, prepare, when_free

_COLUMNS = ", ".join(Summary._fields)
_EVENTS_OF = "events WHERE id BETWEEN :number << 32 AND (:number << 32) + 0xFFFFFFFF"
_INSERT = f"INSERT INTO runs ({_COLUMNS}) VALUES ({','.join('?' * len(Summary._fields))})"
_UPDATE = "UPDATE runs SET seq = ?, head = ?, updated_at = ?, owner = ?, lease_until = ? WHERE number = ?"
_UPDATE_INDEXED = _UPDATE.replace("SET", "SET status = ?, due = ?, notice = ?, asks = ?,")


class SQLiteLedger:
    """`timeout` is how long to wait for another process's lock. With `create=False` the ledger must exist."""

    def __init__(self, path: str | os.PathLike[str], *, create: bool = True, timeout: float = 30) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise LedgerError("a SQLite ledger needs a file; for tests, use MemoryLedger()")
        if os.fspath(path).endswith(("/", os.sep)):
            raise LedgerError(f"the ledger {path} names a folder; name a file, such as trips.db")
        self.path = Path(path).expanduser().absolute()
        self.location = str(self.path)
        check_path(self.path, create)
        self._timeout = timeout
        self._writer, self._reader = Connection(self.path, timeout, writes=True), Connection(self.path, timeout)
        try:
            with self._reader as db:
                self.identity = prepare(db, self.path, create, timeout)
        except BaseException:
            self.close()
            raise

    def write(self, writes: Sequence[Write], now: float) -> list[Rejected | None]:
        with self._writer as db:
            cursor = self._begin(db)
            answers = [_write(cursor, write, now) for write in writes]
            cursor.execute("COMMIT")
            return answers

    def read(self, run_id: str) -> Stored | None:
        with self._reader as db:
            db.execute("BEGIN")
            if row := db.execute(f"SELECT number, {_COLUMNS} FROM runs WHERE run_id = ?", (run_id,)).fetchone():
                # As bytes, so that a garbled event fails its own chain rather than the read.
                query = f"SELECT CAST(body AS BLOB), CAST(hash AS BLOB) FROM {_EVENTS_OF} ORDER BY id"
                rows = db.execute(query, {"number": row[0]})
                records = [Record(body.decode(errors="replace"), hash.decode(errors="replace")) for body, hash in rows]
                summary = _summary(row[1:])
                stored: Stored | None = Stored(summary._replace(head=str(summary.head)), records)
            else:
                row = db.execute("SELECT * FROM pruned WHERE run_id = ?", (run_id,)).fetchone()
                stored = row and tombstone(*row)
            db.execute("COMMIT")
            return stored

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
        wanted = (*UNFINISHED, *FINAL) if statuses is None else tuple(set(statuses))
        # One index range for each status, merged in order, so that no filter scans past what it returns.
        ranges = " UNION ALL ".join(
            f"SELECT {_COLUMNS} FROM {table} WHERE {' AND '.join(['status = ?', *used])}"
            + ("" if status == "running" else " AND status <> 'running'")  # which lets it use the partial index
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
        with self._writer as db:
            self._begin(db)
            changed = db.execute(
                "UPDATE runs SET owner = ?, lease_until = ?"
                " WHERE run_id = ? AND (owner IS NULL OR lease_until <= ? OR owner = ?)",
                (owner, now + lease, run_id, now, dead_owner),
            )
            db.execute("COMMIT")
            return changed.rowcount == 1

    def renew(self, held: Sequence[tuple[str, str]], lease: float, now: float) -> None:
        with self._writer as db:
            self._begin(db)
            rows = [(now + lease, *run) for run in held]
            db.executemany("UPDATE runs SET lease_until = ? WHERE run_id = ? AND owner = ?", rows)
            db.execute("COMMIT")

    def prune(self, runs: Sequence[Summary]) -> int:
        count = 0
        with self._writer as db:
            self._begin(db)
            for run in runs:
                query = "SELECT number, head FROM runs WHERE run_id = ? AND seq = ? AND owner IS NULL"
                if row := db.execute(query, (run.run_id, run.seq)).fetchone():
                    db.execute(f"DELETE FROM {_EVENTS_OF}", {"number": row[0]})
                    db.execute("DELETE FROM runs WHERE number = ?", row[:1])
                    db.execute("INSERT INTO pruned VALUES (?, ?, ?)", (run.run_id, run.seq, row[1]))
                    count += 1
            db.execute("COMMIT")
        return count

    def pruned_ids(self) -> list[str]:
        """For `amends copy`."""
        with self._reader as db:
            return [run_id for (run_id,) in db.execute("SELECT run_id FROM pruned").fetchall()]

    def held_keys(self) -> list[tuple[str, str, str]]:
        """Every (tool, key, run id), for `amends copy`."""
        with self._reader as db:
            return db.execute("SELECT tool, key, run_id FROM keys").fetchall()

    def watch(self, wake: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _begin(self, db: sqlite3.Connection) -> sqlite3.Cursor:
        return when_free(db, "BEGIN IMMEDIATE", self._timeout)

    def _select(self, query: str, *values: object) -> list[Summary]:
        with self._reader as db:
            return [_summary(row) for row in db.execute(query, values).fetchall()]


def _summary(row: Sequence[Any]) -> Summary:
    return Summary._make((*row[:8], bool(row[8]), bool(row[9]), *row[10:]))


def _write(db: sqlite3.Cursor, write: Write, now: float) -> Rejected | None:
    new = write.summary
    run_id = new.run_id
    query = "SELECT number, seq, owner, lease_until, status, due, notice, asks FROM runs WHERE run_id = ?"
    old = db.execute(query, (run_id,)).fetchone()
    if old is None:
        if not write.creates or db.execute("SELECT 1 FROM pruned WHERE run_id = ?", (run_id,)).fetchone():
            return Rejected()
    elif not write.fits(old[1], old[2]):
        return Rejected()
    if write.claims or write.frees:
        for key in write.claims if new.owner else ():
            holder = db.execute("SELECT run_id FROM keys WHERE tool = ? AND key = ?", key).fetchone()
            if holder and holder[0] != run_id:
                return Rejected(key, holder[0])
        db.executemany("INSERT OR IGNORE INTO keys VALUES (?, ?, ?)", [(*key, run_id) for key in write.claims])
        rows = [(*key, run_id) for key in write.frees]
        db.executemany("DELETE FROM keys WHERE tool = ? AND key = ? AND run_id = ?", rows)
    if new.owner is None:
        lease = old[2:4] if old else (None, None)
    else:
        lease = (None, None) if write.lease is None else (new.owner, now + write.lease)
    if old is None:
        number = db.execute(_INSERT, new[:-2] + lease).lastrowid
    else:
        number = old[0]
        values = (new.seq, new.head, new.updated_at, *lease, number)
        indexed = (new.status, new.due, new.notice, new.asks)
        if indexed == old[4:]:  # naming an indexed column rewrites its index, even with the same value
            db.execute(_UPDATE, values)
        else:
            db.execute(_UPDATE_INDEXED, indexed + values)
    assert number is not None
    for id, (body, hash) in enumerate(write.records, (number << 32) + new.seq - len(write.records) + 1):
        db.execute("INSERT INTO events VALUES (?, ?, ?)", (id, body, hash))
    return None
