"""Stores writes. Triggers do the fencing, so that a whole batch is one statement, which runs without the GIL."""

import sqlite3
from collections.abc import Sequence
from functools import cache

from amends.ledger.protocol import Rejected, Write
from amends.ledger.rows import pack

_WRITES_AT_ONCE = 64  # Their 960 values are within the 999 that every SQLite takes in one statement.

# The triggers live in the writer's connection, not in the file. A rejection rolls back the whole statement.
TRIGGERS = """
CREATE TEMP VIEW writes (
    run_id, saga, status, seq, head, started_at, updated_at, due, notice, asks, writer, lease_ends, base, body, hash
) AS VALUES (0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);

CREATE TEMP TRIGGER create_run INSTEAD OF INSERT ON writes WHEN new.base = 0 BEGIN
    INSERT INTO events VALUES (NULL, new.body, new.hash, 0);
    INSERT INTO runs VALUES (
        NULL, new.run_id, new.saga, new.status, new.seq, new.head, new.started_at, new.updated_at, new.due, new.notice,
        new.asks, CASE WHEN new.lease_ends IS NOT NULL THEN new.writer END, new.lease_ends, last_insert_rowid()
    ) ON CONFLICT DO NOTHING;
    SELECT RAISE(ABORT, 'rejected') WHERE changes() = 0 OR EXISTS (SELECT 1 FROM pruned WHERE run_id = new.run_id);
END;

CREATE TEMP TRIGGER extend_run INSTEAD OF INSERT ON writes WHEN new.base <> 0 BEGIN
    INSERT INTO events SELECT NULL, new.body, new.hash, last_row FROM runs
    WHERE run_id = new.run_id AND new.body IS NOT NULL;
    UPDATE runs SET
        seq = new.seq, head = new.head, updated_at = new.updated_at,
        last_row = CASE WHEN new.body IS NULL THEN last_row ELSE last_insert_rowid() END,
        owner = CASE WHEN new.writer IS NULL OR new.lease_ends IS NOT NULL THEN owner END,
        lease_ends = CASE WHEN new.writer IS NULL THEN lease_ends ELSE new.lease_ends END
    WHERE run_id = new.run_id AND seq = new.base AND (new.writer IS NULL OR owner = new.writer);
    SELECT RAISE(ABORT, 'rejected') WHERE changes() = 0;
    -- Naming an indexed column rewrites its index, even with the same value.
    UPDATE runs SET status = new.status, due = new.due, notice = new.notice, asks = new.asks
    WHERE run_id = new.run_id AND (status, due, notice, asks) IS NOT (new.status, new.due, new.notice, new.asks);
END;
"""


def store(db: sqlite3.Connection, writes: Sequence[Write], now: float) -> list[Rejected | None]:
    """Stores or rejects each write, in one transaction."""
    if 0 < len(writes) <= _WRITES_AT_ONCE and _append_if_keyless(db, writes, now):
        return [None] * len(writes)
    answers: list[Rejected | None] = []
    db.execute("BEGIN IMMEDIATE")
    for start in range(0, len(writes), _WRITES_AT_ONCE):
        batch = writes[start : start + _WRITES_AT_ONCE]
        if len(writes) > _WRITES_AT_ONCE and _append_if_keyless(db, batch, now):
            answers += [None] * len(batch)
        else:
            answers += [_store_with_keys(db, write, now) for write in batch]
    db.execute("COMMIT")
    return answers


def _append_if_keyless(db: sqlite3.Connection, writes: Sequence[Write], now: float) -> bool:
    return not [write for write in writes if write.claims or write.frees] and _append(db, writes, now)


def _append(db: sqlite3.Connection, writes: Sequence[Write], now: float) -> bool:
    """Stores all of the writes, or none if one of them is rejected."""
    values: list[object] = []
    for summary, records, lease, _, _ in writes:
        values += summary[:8]
        lease_ends = None if lease is None or summary.owner is None else now + lease
        # The sqlite3 module binds an int much faster than a bool.
        values += (+summary.notice, +summary.asks, summary.owner, lease_ends, summary.seq - len(records))
        values += pack(records)
    try:
        db.execute(_insert(len(writes)), values)
    except sqlite3.IntegrityError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_CONSTRAINT_TRIGGER:
            raise
        return False
    return True


@cache
def _insert(count: int) -> str:
    return "INSERT INTO writes VALUES " + ", ".join([f"({', '.join('?' * 15)})"] * count)


def _store_with_keys(db: sqlite3.Connection, write: Write, now: float) -> Rejected | None:
    run_id = write.summary.run_id
    for key in write.claims if write.summary.owner else ():
        query = "SELECT run_id FROM keys WHERE tool = ? AND key = ? AND run_id <> ?"
        if holders := db.execute(query, (*key, run_id)).fetchall():
            query = "SELECT seq, owner FROM runs WHERE run_id = ? UNION ALL SELECT 0, NULL FROM pruned WHERE run_id = ?"
            runs = db.execute(query, (run_id, run_id)).fetchall()
            return Rejected(key, holders[0][0]) if (write.fits(*runs[0]) if runs else write.creates) else Rejected()
    if not _append(db, [write], now):
        return Rejected()
    for key in write.claims:
        db.execute("INSERT OR IGNORE INTO keys VALUES (?, ?, ?)", (*key, run_id))
    for key in write.frees:
        db.execute("DELETE FROM keys WHERE tool = ? AND key = ? AND run_id = ?", (*key, run_id))
    return None
