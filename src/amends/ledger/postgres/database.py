"""Connections to the server that survive its restarts and failovers, and this process's interrupts and forks."""

import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.errors import DeadlockDetected, ReadOnlySqlTransaction, SerializationFailure
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow

from amends.errors import LedgerError
from amends.ledger.postgres.address import Address

_MOST_CONNECTIONS = 8
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5  # These are seconds between tries.


class Connection(psycopg.Connection[TupleRow]):
    """A connection that gives up on a server that has been silent for `patience` seconds."""

    patience: float | None = None
    own_cursor: psycopg.Cursor[TupleRow]  # The cursor is kept, since it remembers how to encode a repeated statement.

    def is_pooled(self) -> bool:
        """Whether others may share this session. A pooler gives itself away by making up the backend's process id."""
        return self.execute("SELECT pg_backend_pid()").fetchone() != (self.info.backend_pid,)

    def wait(self, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        if timeout is not None or self.patience is None:
            return super().wait(*args, timeout=timeout, **kwargs)  # type: ignore[misc]
        give_up_at = time.monotonic() + self.patience
        try:
            return super().wait(*args, timeout=self.patience, **kwargs)  # type: ignore[misc]
        except psycopg.OperationalError as error:
            if time.monotonic() < give_up_at:
                raise
            self.close()
            raise psycopg.OperationalError(f"no reply in {self.patience:g} s") from error


class _Slot:
    """Holds one connection, which is borrowed by `with slot.lock`. Unlike a pool's loan, no interrupt can leak that."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: Connection | None = None

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()


class Database:
    """Runs each statement as its own transaction, so that a frozen client holds no lock.

    Behind a pooler, it keeps no state in the session.
    """

    def __init__(self, address: Address, timeout: float) -> None:
        self._location, self._timeout = address.location, timeout
        self._options: dict[str, Any] = {
            **address.parameters,
            "autocommit": True,
            "prepare_threshold": None,
            "cursor_factory": psycopg.RawCursor,
        }
        self.closed = False
        self.forget_connections()
        _databases.add(self)

    def forget_connections(self) -> None:
        """Starts afresh in a forked child, which must neither use nor close its parent's connections."""
        self._slots = [_Slot() for _ in range(_MOST_CONNECTIONS)]
        self._in_turn = itertools.cycle(self._slots)
        weakref.finalize(self, _close_abandoned, self._slots, os.getpid()).atexit = False

    def connect(self) -> Connection:
        """Opens a connection for the caller alone."""
        connection = Connection.connect(**self._options)
        connection.patience = self._timeout
        return connection

    def ask(
        self, query: str, values: Sequence[Any], *, again: Sequence[Any] | None = None, prepare: bool = False
    ) -> list[TupleRow]:
        """Runs a statement that is safe to repeat. If it may have run unanswered, it is repeated with `again`."""
        give_up_at, pause = time.monotonic() + 2 * self._timeout, _FIRST_PAUSE
        while True:
            slot = self._free_slot()
            with slot.lock:
                if self.closed:
                    raise LedgerError(f"the ledger {self._location} is closed")
                if pause == _FIRST_PAUSE and time.monotonic() >= give_up_at:
                    raise LedgerError(f"the ledger {self._location} cannot be used: no reply to earlier statements")
                connection, usable = None, False
                try:
                    connection = slot.connection or self._fill(slot)
                    rows = connection.own_cursor.execute(query, values, prepare=prepare).fetchall()
                    usable = True
                    return rows
                except psycopg.Error as error:
                    answered = connection is not None and connection.info.transaction_status == TransactionStatus.IDLE
                    if connection is not None and not answered and again is not None:
                        values = again
                    # A server that refuses writes is a standby. A new connection may reach the primary.
                    usable = answered and not isinstance(error, ReadOnlySqlTransaction)
                    if pause == _FIRST_PAUSE:
                        give_up_at = time.monotonic() + self._timeout
                    passing = not usable or isinstance(error, DeadlockDetected | SerializationFailure)
                    if not passing or time.monotonic() >= give_up_at:
                        raise self.trouble(error) from error
                    if connection is None:
                        logging.getLogger("amends").warning("error connecting, will try again: %s", self.trouble(error))
                finally:
                    if not usable or self.closed:
                        slot.disconnect()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def trouble(self, error: psycopg.Error) -> LedgerError:
        """Returns a `LedgerError` without the server's detail and context, which can quote a run's arguments."""
        cause = " ".join((error.diag.message_primary or str(error)).split())
        return LedgerError(f"the ledger {self._location} cannot be used: {cause}")

    def close(self) -> None:
        """Closes the idle connections. One that is running a statement is closed by its own thread."""
        self.closed = True
        for slot in self._slots:
            if not slot.lock.locked():
                with slot.lock:
                    slot.disconnect()

    def _free_slot(self) -> _Slot:
        """Returns the first free slot, so that few connections are opened. If none is free, returns each in turn."""
        for slot in self._slots:
            if not slot.lock.locked():
                return slot
        return next(self._in_turn)

    def _fill(self, slot: _Slot) -> Connection:
        connection = self.connect()
        connection.own_cursor = connection.cursor(binary=True)
        slot.connection = connection
        if not connection.is_pooled():
            connection.prepare_threshold = 0
        return connection


def _close_abandoned(slots: list[_Slot], process: int) -> None:
    for slot in slots if process == os.getpid() else ():
        slot.disconnect()


def _after_fork() -> None:
    for database in list(_databases):
        database.forget_connections()


_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
