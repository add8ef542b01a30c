"""The file's tables: recognising a ledger, creating one, and migrating one from format 1."""

import sqlite3
from pathlib import Path

from amends.errors import LedgerError
from amends.ledger.protocol import new_identity
from amends.ledger.rows import FORMAT

APPLICATION_ID = 0x616D6E64  # "amnd"

_LEDGER = "CREATE TABLE ledger (identity TEXT NOT NULL)"
_TABLES = (
    _LEDGER,
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, saga TEXT, status TEXT NOT NULL,
        seq INTEGER NOT NULL, head TEXT NOT NULL, started_at REAL NOT NULL, updated_at REAL NOT NULL,
        due REAL, notice INTEGER NOT NULL, asks INTEGER NOT NULL, owner TEXT, lease_ends REAL, last_row INTEGER)""",
    "CREATE INDEX runs_by_status ON runs (status, started_at, run_id)",
    # Most runs are `running` for a moment only, so the next two indexes leave them out.
    "CREATE INDEX runs_by_saga ON runs (saga, status, started_at, run_id) WHERE status <> 'running'",
    "CREATE INDEX runs_due ON runs (due) WHERE due IS NOT NULL AND status <> 'running'",
    "CREATE INDEX runs_to_notice ON runs (notice) WHERE notice",
    "CREATE INDEX runs_asking ON runs (status, started_at, run_id) WHERE asks",
    # A row holds the records of one write. Rows are only appended, so that a batch fills a few pages and not one for
    # each run. A run's rows are linked from its `last_row` back through `previous`, which is 0 in the first.
    "CREATE TABLE events (id INTEGER PRIMARY KEY, body TEXT NOT NULL, hash TEXT NOT NULL, previous INTEGER)",
    "CREATE TABLE keys (tool TEXT, key TEXT, run_id TEXT NOT NULL, PRIMARY KEY (tool, key)) WITHOUT ROWID",
    """CREATE TABLE pruned (
        run_id TEXT PRIMARY KEY, seq INTEGER NOT NULL, head TEXT NOT NULL, started_at REAL NOT NULL DEFAULT 0
    ) WITHOUT ROWID""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)

# Format 1 has a row for each event, whose id is its run's number << 32 | its position. Those rows stay as they are:
# where `previous` is null, it is the id before.
_FROM_FORMAT_1 = (
    "ALTER TABLE events ADD COLUMN previous INTEGER",
    "ALTER TABLE runs ADD COLUMN last_row INTEGER",
    "UPDATE runs SET last_row = (SELECT max(id) FROM events WHERE id BETWEEN number << 32 AND (number + 1) << 32)",
    # Every transaction of format 1's code fails on one of these two changes, which stops a process that is still open.
    "ALTER TABLE runs RENAME COLUMN lease_until TO lease_ends",
    "ALTER TABLE pruned ADD COLUMN started_at REAL NOT NULL DEFAULT 0",
    _LEDGER,
    f"PRAGMA user_version = {FORMAT}",
)

# This selects the row ids of the run whose `last_row` is given. They must fall, so that an edit cannot make a loop.
ROWS_OF_RUN = """(
    WITH RECURSIVE chain (id) AS (
        SELECT ? UNION ALL
        SELECT coalesce(previous, id - 1) FROM chain JOIN events USING (id) WHERE coalesce(previous, id - 1) < id
    ) SELECT id FROM chain)"""


def prepare(db: sqlite3.Connection, path: Path, create: bool) -> None:
    """Makes an empty file a ledger. Any other file that is not one is refused before anything is written."""
    if format_of(db, path) is None:
        if not create:
            raise LedgerError(f"{path} is empty, not an amends ledger")
        db.execute("BEGIN IMMEDIATE")
        if format_of(db, path) is None:
            path.chmod(0o600)
            for statement in _TABLES:
                db.execute(statement)
            db.execute("INSERT INTO ledger VALUES (?)", [new_identity()])
        db.execute("COMMIT")
    if db.execute("PRAGMA journal_mode = WAL").fetchall() != [("wal",)]:
        raise LedgerError(f"the ledger {path} cannot use SQLite's WAL mode there; keep it on a local disk")
    format_of(db, path)  # SQLite makes the -wal and -shm files at the first read.


def migrate(db: sqlite3.Connection, path: Path) -> None:
    """Migrates the file from format 1 in one transaction, unless another process just has."""
    db.execute("BEGIN IMMEDIATE")
    if format_of(db, path) == 1:
        for statement in _FROM_FORMAT_1:
            db.execute(statement)
        # The oldest event's hash is random, and a backup from before the migration has it too.
        oldest = "(SELECT substr(hash, 1, 32) FROM events ORDER BY id LIMIT 1)"
        db.execute(f"INSERT INTO ledger VALUES (coalesce({oldest}, ?))", [new_identity()])
    db.execute("COMMIT")


def format_of(db: sqlite3.Connection, path: Path) -> int | None:
    """Returns the format of a ledger that this release can open, or None for an empty file."""
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ((application, version, objects),) = db.execute(query).fetchall()
    if not (application or version or objects):
        return None
    if application != APPLICATION_ID:
        raise LedgerError(f"{path} is another program's database, not an amends ledger; give amends a file of its own")
    if version > FORMAT:
        raise LedgerError(f"the ledger {path} has format {version}, newer than {FORMAT}; upgrade amends")
    return int(version)


def identity_of(db: sqlite3.Connection, path: Path) -> str:
    if not (rows := db.execute("SELECT identity FROM ledger").fetchall()):
        raise LedgerError(f"the ledger {path} has lost its identity; restore it from a backup")
    return str(rows[0][0])
