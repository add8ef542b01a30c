"""Opening the SQLite file: whose it is, its format, and its connections across threads and forks."""

import os
import sqlite3
import stat
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from amends.core.events import FORMAT_VERSION
from amends.errors import LedgerError
from amends.ledger.protocol import new_identity

APPLICATION_ID = 0x616D6E64  # "amnd"
_LOCK_POLL = 0.004  # seconds

_SCHEMA = (
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, saga TEXT, status TEXT NOT NULL,
        seq INTEGER NOT NULL, head TEXT NOT NULL, started_at REAL NOT NULL, updated_at REAL NOT NULL,
        due REAL, notice INTEGER NOT NULL, asks INTEGER NOT NULL, owner TEXT, lease_until REAL)""",
    "CREATE INDEX runs_by_status ON runs (status, started_at, run_id)",
    # Most runs are `running` for a moment only, so just the first index follows them then.
    "CREATE INDEX runs_by_saga ON runs (saga, status, started_at, run_id) WHERE status <> 'running'",
    "CREATE INDEX runs_due ON runs (due) WHERE due IS NOT NULL AND status <> 'running'",
    "CREATE INDEX runs_to_notice ON runs (notice) WHERE notice",
    "CREATE INDEX runs_asking ON runs (status, started_at, run_id) WHERE asks",
    # An event's id is its run's number << 32 | its position, so a run's events lie together and need no index.
    "CREATE TABLE events (id INTEGER PRIMARY KEY, body TEXT NOT NULL, hash TEXT NOT NULL)",
    "CREATE TABLE keys (tool TEXT, key TEXT, run_id TEXT NOT NULL, PRIMARY KEY (tool, key)) WITHOUT ROWID",
    "CREATE TABLE pruned (run_id TEXT PRIMARY KEY, seq INTEGER NOT NULL, head TEXT NOT NULL) WITHOUT ROWID",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

# Closing any descriptor of a file drops the process's locks on it, so no thread connects while one creates.
_opening = threading.Lock()
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """`with connection as db:` lends it to one thread, leaves no transaction open, and raises only `LedgerError`."""

    def __init__(self, path: Path, timeout: float, *, writes: bool = False) -> None:
        self._path, self._timeout, self._writes = path, timeout, writes
        self._db: sqlite3.Connection | None = None
        self._closed = False
        self.lock = threading.Lock()
        with _opening:
            _connections.add(self)

    def __enter__(self) -> sqlite3.Connection:
        self.lock.acquire()
        try:
            if self._db is None:
                self._db = self._connect()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self._db

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is not None and self._db is not None:
                with suppress(sqlite3.Error):
                    self._db.rollback()
        finally:
            self.lock.release()
        if isinstance(error, sqlite3.Error):
            raise LedgerError(f"the ledger {self._path} cannot be used: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        if self._closed:
            raise LedgerError(f"the ledger {self._path} is closed")
        uri = f"{self._path.as_uri()}?mode=rw"
        db = sqlite3.connect(uri, timeout=self._timeout, isolation_level=None, check_same_thread=False, uri=True)
        try:
            db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 16777216")
            if self._writes:
                db.execute("PRAGMA busy_timeout = 0")  # `when_free` does its waiting
        except BaseException:
            db.close()
            raise
        return db

    def disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.disconnect()


def _before_fork() -> None:
    """SQLite's locks do not survive a fork, so a child inherits no handle. Both sides reconnect when next used."""
    _opening.acquire()
    _held.extend(_connections)
    for connection in _held:
        connection.lock.acquire()
        connection.disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _opening.release()


_held: list[Connection] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def check_path(path: Path, create: bool) -> None:
    try:
        if create:
            with _opening, suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        found = path.stat()
    except FileNotFoundError:
        missing = f"its folder {path.parent} does not exist" if create else "there is no such file"
        raise LedgerError(f"cannot open the ledger {path}: {missing}") from None
    except (OSError, ValueError) as error:
        raise LedgerError(f"cannot open the ledger {path}: {error}") from error
    if not stat.S_ISREG(found.st_mode):
        what = "a folder" if stat.S_ISDIR(found.st_mode) else "not a regular file"
        raise LedgerError(f"the ledger {path} is {what}; name a file, such as trips.db")
    if not (found.st_mode & 0o222 and os.access(path, os.W_OK)):
        raise LedgerError(f"the ledger {path} is read-only; make it writable")
    if 0 < found.st_size < 512:  # SQLite would take a one-byte file for an empty one
        raise LedgerError(f"the ledger {path} cannot be used: file is not a database")


def prepare(db: sqlite3.Connection, path: Path, create: bool, timeout: float) -> str:
    """Makes an empty file a ledger. Any other file that is not one is refused before anything is written."""
    if _is_empty(db, path):
        if not create:
            raise LedgerError(f"{path} is empty, not an amends ledger")
        db.execute("BEGIN IMMEDIATE")
        if _is_empty(db, path):
            path.chmod(0o600)
            for statement in _SCHEMA:
                db.execute(statement)
        db.execute("COMMIT")
    when_free(db, "PRAGMA journal_mode = WAL", timeout).fetchall()  # SQLite itself does not wait for this switch
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'ledger'").fetchall():
        db.execute(f"CREATE TABLE IF NOT EXISTS ledger AS SELECT '{new_identity()}' AS identity")
    return str(db.execute("SELECT identity FROM ledger").fetchall()[0][0])


def when_free(db: sqlite3.Connection, statement: str, timeout: float) -> sqlite3.Cursor:
    """Waits for other processes' locks. SQLite's own wait backs off, and so starves whoever has waited longest."""
    began = None
    while True:
        try:
            return db.execute(statement)
        except sqlite3.OperationalError as error:
            began = began or time.monotonic()
            waited = time.monotonic() - began
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or waited >= timeout:
                raise
            time.sleep(_LOCK_POLL)


def _is_empty(db: sqlite3.Connection, path: Path) -> bool:
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ((application, version, objects),) = db.execute(query).fetchall()
    if not (application or version or objects):
        return True
    if application != APPLICATION_ID:
        raise LedgerError(f"{path} is another program's database, not an amends ledger; give amends a file of its own")
    if version > FORMAT_VERSION:
        raise LedgerError(f"the ledger {path} has format {version}, newer than {FORMAT_VERSION}; upgrade amends")
    return False
