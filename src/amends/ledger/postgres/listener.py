"""Listens for the server's notice that a run needs a worker. Workers also poll, so a missed notice only costs time."""

import logging
import threading
from collections.abc import Callable

import psycopg

from amends.ledger.postgres.database import Connection, Database

_STOP_CHECK = 0.25  # The listener checks whether to stop after this many seconds.
_RECONNECT = 1.0


class Listener:
    def __init__(self, database: Database, channel: str, wake: Callable[[], None]) -> None:
        self._database, self._channel, self._wake = database, channel, wake
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="amends-listener", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    @property
    def _wanted(self) -> bool:
        return not (self._stopped.is_set() or self._database.closed)

    def _run(self) -> None:
        while self._wanted:
            try:
                with self._database.connect() as connection:
                    # Through a pooler, LISTEN would stay on a shared connection and send our notices to strangers.
                    if not connection.is_pooled():
                        self._listen(connection)
                    return
            except psycopg.Error as error:
                logging.getLogger("amends").warning("not listening for work, only polling: %s", type(error).__name__)
                self._stopped.wait(_RECONNECT)

    def _listen(self, connection: Connection) -> None:
        connection.execute(f'LISTEN "{self._channel}"')
        heard = True  # Work may have come while nobody listened.
        while self._wanted:
            if heard:
                self._wake()
            heard = bool(list(connection.notifies(timeout=_STOP_CHECK, stop_after=1)))
