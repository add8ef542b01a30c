"""Connections to the server, across its restarts and our forks."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import psycopg
from psycopg.errors import DeadlockDetected, SerializationFailure
from psycopg.pq import TransactionStatus
from psycopg.rows import TupleRow
from psycopg_pool import ConnectionPool, PoolTimeout

from amends.errors import LedgerError
from amends.ledger.postgres.address import Address

_MOST_CONNECTIONS = 8
_LOOK_AGAIN = 1.0  # seconds; it also bounds the pool's back-off, so that a server that is back is found soon
_PAUSE = 0.02


class Connection(psycopg.Connection[TupleRow]):
    """A server that has gone silent is given up on."""

    patience: float | None = None
    own_cursor: psycopg.Cursor[TupleRow]  # kept, since it remembers how to encode a repeated statement

    def is_pooled(self) -> bool:
        """Whether others may share its session. A pooler makes up the process id that it greets a client with."""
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


class _Pool(ConnectionPool[Connection]):
    def __del__(self) -> None:
        """The base class would wait for its threads, which run neither in a forked child nor at exit."""


class Database:
    """Each statement is its own transaction, so a frozen client holds no lock. Behind a pooler, no session is used."""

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
        """psycopg does not close a connection in any process but the one that made it."""
        self._lock = threading.Lock()
        self._pool: _Pool | None = None

    def connect(self) -> Connection:
        """A connection outside the pool."""
        connection = Connection.connect(**self._options)
        connection.patience = self._timeout
        return connection

    def ask(
        self, query: str, values: Sequence[Any], *, again: Sequence[Any] | None = None, prepare: bool = False
    ) -> list[TupleRow]:
        """Runs a statement that is safe to repeat. If it may have run unanswered, it is repeated with `again`."""
        give_up_at = None
        while True:
            connection, pool = None, self._own_pool()
            try:
                connection = pool.getconn(min(_LOOK_AGAIN, self._timeout))
                return connection.own_cursor.execute(query, values, prepare=prepare).fetchall()
            except psycopg.Error as error:
                unanswered = connection is not None and connection.info.transaction_status != TransactionStatus.IDLE
                if unanswered and again is not None:
                    values = again
                passing = unanswered or connection is None or isinstance(error, DeadlockDetected | SerializationFailure)
                give_up_at = give_up_at or time.monotonic() + self._timeout
                if not passing or time.monotonic() >= give_up_at:
                    raise self.trouble(self._cause_of(error)) from error
            finally:
                if connection is not None:
                    pool.putconn(connection)
            time.sleep(_PAUSE)

    def trouble(self, error: psycopg.Error) -> LedgerError:
        """Without the server's detail and context, which can quote a run's arguments."""
        cause = " ".join((error.diag.message_primary or str(error)).split())
        return LedgerError(f"the ledger {self._location} cannot be used: {cause}")

    def close(self) -> None:
        with self._lock:
            self.closed = True
            pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _cause_of(self, error: psycopg.Error) -> psycopg.Error:
        """The pool says only that it has no connection."""
        if isinstance(error, PoolTimeout):
            try:
                self.connect().close()
            except psycopg.Error as cause:
                return cause
        return error

    def _own_pool(self) -> _Pool:
        with self._lock:
            if self.closed:
                raise LedgerError(f"the ledger {self._location} is closed")
            if self._pool is None:
                self._pool = _Pool(
                    connection_class=Connection,
                    kwargs=self._options,
                    name="amends",
                    configure=partial(_configure, timeout=self._timeout),
                    min_size=0,
                    max_size=_MOST_CONNECTIONS,
                    num_workers=1,
                    reconnect_timeout=_LOOK_AGAIN,
                    open=True,
                )
                weakref.finalize(self, _close_abandoned, self._pool, os.getpid()).atexit = False
            return self._pool


def _configure(connection: Connection, timeout: float) -> None:
    connection.patience, connection.own_cursor = timeout, connection.cursor(binary=True)
    if not connection.is_pooled():
        connection.prepare_threshold = 0


def _close_abandoned(pool: _Pool, process: int) -> None:
    if process == os.getpid() and not pool.closed:  # on a thread, since the collector may be running on the pool's own
        threading.Thread(target=pool.close, daemon=True).start()


def _after_fork() -> None:
    for database in list(_databases):
        database.forget_connections()


_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
