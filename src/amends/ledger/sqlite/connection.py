"""A connection to the ledger's file that is safe across threads, interrupts and forks."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from amends.errors import LedgerError
from amends.ledger.sqlite.files import FileId, OpenFiles, WritersLock, opening
from amends.ledger.sqlite.schema import prepare

T = TypeVar("T")
_LOCK_POLL = 0.004  # This is in seconds. SQLite's own wait backs off, and so starves whoever has waited longest.
_SETTINGS = """
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 16777216;
    PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;
"""

_registry = threading.Lock()  # This guards `_connections`. It is held across a fork, so forks take turns.
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    """Connects on first use, and then runs the script `setup`. With `create`, it makes an empty file a ledger."""

    def __init__(self, path: Path, file_id: FileId, timeout: float, *, create: bool = False, setup: str = "") -> None:
        self._path, self._file_id, self._timeout, self._create, self._setup = path, file_id, timeout, create, setup
        self._open: tuple[sqlite3.Connection, OpenFiles, WritersLock] | None = None
        self._closed = False
        self.lock = threading.Lock()
        with _registry:
            _connections.add(self)

    def read(self, work: Callable[..., T], *arguments: Any) -> T:
        """Returns `work(db, *arguments)`, and retries while the file is locked. A failure is a `LedgerError`."""
        return self._use(False, work, arguments)

    def write(self, work: Callable[..., T], *arguments: Any) -> T:
        """Works like `read`, under the writers' lock. What `work` has not committed is rolled back."""
        return self._use(True, work, arguments)

    def _use(self, writes: bool, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        give_up_at = None
        with self.lock:
            while True:
                try:
                    return self._attempt(writes, work, arguments)
                except (sqlite3.Error, OSError) as error:
                    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                    locked = code == sqlite3.SQLITE_BUSY or isinstance(error, BlockingIOError)
                    give_up_at = give_up_at or time.monotonic() + self._timeout
                    if not locked or time.monotonic() >= give_up_at:
                        cause = "database is locked" if locked else error
                        raise LedgerError(f"the ledger {self._path} cannot be used: {cause}") from error
                time.sleep(_LOCK_POLL)

    def _attempt(self, writes: bool, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        db, files, writers = self._open or self._connect()
        try:
            if writes:
                writers.acquire()
                files.check_sizes()
            try:
                files.check_names()
            except LedgerError:
                if files.lost_only_the_wal():
                    writes = True
                    writers.acquire()
                    with suppress(sqlite3.Error):
                        db.execute("PRAGMA wal_checkpoint").fetchall()
                raise
            return work(db, *arguments)
        finally:  # Python delivers an interrupt after a C function and not before it, so both calls below are reached.
            try:
                if db.in_transaction:
                    db.rollback()
            finally:
                if writes:
                    writers.release()

    def _connect(self) -> tuple[sqlite3.Connection, OpenFiles, WritersLock]:
        if self._closed:
            raise LedgerError(f"the ledger {self._path} is closed")
        files = OpenFiles.of(self._path, self._file_id, self)
        files.check_names()
        uri = f"{Path(files.database).as_uri()}?mode=rw"
        db = sqlite3.connect(uri, timeout=self._timeout, isolation_level=None, check_same_thread=False, uri=True)
        try:
            db.executescript(_SETTINGS)
            prepare(db, self._path, self._create)
            db.executescript(f"{self._setup} PRAGMA busy_timeout = 0")
            files.keep()
            self._open, self._create = (db, files, WritersLock(files.wal)), False
        except BaseException:
            self._open = None
            db.close()
            raise
        return self._open

    def disconnect(self) -> None:
        """Releases the files before it closes the connection, or SQLite would think them in use and leave the WAL."""
        opened, self._open = self._open, None
        OpenFiles.release(self._file_id, self)
        if opened is not None:
            opened[2].close()
            opened[0].close()

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.disconnect()


def _before_fork() -> None:
    """Closes every connection, since SQLite's locks do not survive a fork. Both processes reconnect on next use."""
    _acquire(_registry)
    connections = list(_connections)
    _acquire(*(connection.lock for connection in connections))
    for connection in connections:
        connection.disconnect()
    _acquire(opening)


def _acquire(*locks: threading.Lock) -> None:
    # This runs wholly in C, so that no interrupt can leave an acquired lock out of the list.
    _held.extend(filter(methodcaller("acquire"), locks))


def _after_fork() -> None:
    held, _held[:] = _held[::-1], []
    list(map(methodcaller("release"), held))


_held: list[threading.Lock] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
