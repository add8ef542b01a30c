"""Who owns a run, whether that owner is still alive, and keeping our own leases."""

import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path

from amends.ledger.protocol import Ledger
from amends.runtime.live import LiveRun
from amends.runtime.logs import log
from amends.runtime.threads import Pool


@cache
def _machine() -> str:
    """Equal for two processes only if a process id means the same to both. "-" where that cannot be told."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        if os.name != "posix" or os.uname().sysname == "Linux":
            return "-"
        import uuid

        identity = f"{socket.gethostname()} {uuid.getnode()}"
    return sha256(identity.encode()).hexdigest()[:12]


class Leases:
    """An owner is named "host process machine serial", anew for each time that it takes a run."""

    def __init__(self, ledger: Ledger, pool: Pool, seconds: float, now: Callable[[], float]) -> None:
        self._ledger, self._pool, self._seconds, self._now = ledger, pool, seconds, now
        self._prefix = f"{socket.gethostname().replace(' ', '-')} {os.getpid()} {_machine()} {os.urandom(6).hex()}."
        self._serial = itertools.count(1)
        self._lock = threading.Lock()
        self._renewing = False
        self._idle = threading.Event()
        self.held: dict[str, LiveRun | None] = {}  # None while the run is being claimed

    def new_owner(self) -> str:
        owner = f"{self._prefix}{next(self._serial)}"
        self.held[owner] = None
        return owner

    def keep(self, run: LiveRun) -> None:
        assert run.worker is not None
        with self._lock:
            self.held[run.worker] = run
            start, self._renewing = not self._renewing, True
        if start:
            self._pool.submit(self._renew)

    def drop(self, owner: str | None) -> None:
        self.held.pop(owner or "", None)

    def runs(self) -> list[LiveRun]:
        return [run for run in list(self.held.values()) if run is not None]

    def is_dead(self, owner: str) -> bool:
        """True only when it is certain, so that the run can be taken without waiting for its lease."""
        if owner.startswith(self._prefix):
            return owner not in self.held
        _, process, machine, *_ = [*owner.split(" "), "", ""]
        if machine != _machine() or machine == "-":
            return False
        try:
            os.kill(int(process), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def close(self) -> None:
        self._idle.set()

    def _renew(self) -> None:
        renew_at = time.monotonic()
        while True:
            renew_at = max(renew_at + self._seconds / 3, time.monotonic())
            self._idle.wait(renew_at - time.monotonic())
            with self._lock:
                if self._idle.is_set() or not self.held:
                    self._renewing = False
                    return
            held = [(run.id, run.worker or "") for run in self.runs() if not run.released]
            try:
                if held:
                    self._ledger.renew(held, self._seconds, self._now())
            except Exception as error:  # if it lasts, another owner takes over and the store fences us
                log(logging.WARNING, "leases not renewed", error=type(error).__name__)
