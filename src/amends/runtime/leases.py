"""Who owns a run, whether that owner is still alive, and the renewal of our own leases."""

import itertools
import os
import socket
import threading
import time
import weakref
from functools import cache
from hashlib import sha256
from pathlib import Path

from amends.ledger.protocol import Ledger
from amends.runtime.clock import Clock, SystemClock, keeps_real_time, monotonic
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.pool import Pool

_CHECK_CLOCK_EVERY = 0.25  # An owner notices within this many real seconds that the clock has jumped.
_TIME_TO_RENEW = 1.0  # Whoever finds a lease expired gives its owner this many real seconds to do so.
_on_system_clock: "weakref.WeakValueDictionary[str, Leases]" = weakref.WeakValueDictionary()  # The key is a prefix.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_on_system_clock.clear)


@cache
def _machine() -> str:
    """Returns a name that two processes share only if a process id means the same to both, or else "-"."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        if os.name != "posix" or os.uname().sysname == "Linux":
            return "-"
        import uuid

        identity = f"{socket.gethostname()} {uuid.getnode()}"
    return sha256(identity.encode()).hexdigest()[:12]


def _prefix_of(owner: str) -> str:
    """Returns the part of an owner's name that names its orchestrator."""
    return owner.rpartition(".")[0]


class Leases:
    """Keeps one orchestrator's leases. Each claim has a new owner, named "host process machine orchestrator.serial"."""

    def __init__(self, ledger: Ledger, pool: Pool, seconds: float, clock: Clock) -> None:
        self._ledger, self._pool, self._seconds, self._clock = ledger, pool, seconds, clock
        self._prefix = f"{socket.gethostname().replace(' ', '-')} {os.getpid()} {_machine()} {os.urandom(6).hex()}"
        self._serial = itertools.count(1)
        self._lock = threading.Lock()
        self._renewer: object = None  # It identifies the one task that renews, if there is one.
        self._closed = False
        self._found_expired: dict[str, float] = {}  # When we found each other orchestrator's leases expired.
        self.held: dict[str, LiveRun | None] = {}  # The value is None while the run is being claimed.
        if isinstance(clock, SystemClock):
            _on_system_clock[self._prefix] = self

    def new_owner(self) -> str:
        return f"{self._prefix}.{next(self._serial)}"

    def keep(self, run: LiveRun) -> None:
        """Renews the run's lease until it is dropped."""
        assert run.worker is not None
        try:
            with self._lock:
                self.held[run.worker] = run
                if self._renewer is not None:
                    return
                renewer = self._renewer = object()
            self._pool.submit(lambda: self._renew(renewer))
        except BaseException:
            self._renewer = None  # The next run starts another.
            raise

    def drop(self, owner: str | None) -> None:
        self.held.pop(owner or "", None)

    def runs(self) -> list[LiveRun]:
        return [run for run in list(self.held.values()) if run is not None]

    def is_alive(self, owner: str) -> bool:
        """Tells whether this process still has the run, in which case no clock can make its lease run out.

        Another orchestrator counts only on the system's clock, so that tests can play a frozen owner with a fake one.
        """
        if owner in self.held:
            return True
        sibling = _on_system_clock.get(_prefix_of(owner)) if isinstance(self._clock, SystemClock) else None
        return sibling is not None and owner in sibling.held

    def is_dead(self, owner: str) -> bool:
        """Tells whether the owner has certainly stopped, so that its run can be taken before its lease runs out."""
        if _prefix_of(owner) == self._prefix:
            return owner not in self.held
        _, process, machine, *_ = [*owner.split(" "), "", ""]
        if machine != _machine() or machine == "-":
            return False
        try:
            os.kill(int(process), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def allow_renewal(self, owner: str) -> None:
        """Gives the owner of an expired lease a moment to renew it, since its machine may have just woken up.

        All of one orchestrator's runs share that moment.
        """
        if keeps_real_time(self._clock):
            now, moment = monotonic(), min(_TIME_TO_RENEW, self._seconds / 3)
            with self._lock:
                self._found_expired = {key: at for key, at in self._found_expired.items() if now - at < 10 * moment}
                found_at = self._found_expired.setdefault(_prefix_of(owner), now)
            time.sleep(max(0.0, found_at + moment - now))

    def close(self) -> None:
        self._closed = True

    def _renew(self, renewer: object) -> None:
        """Renews every third of a lease, by real time or by the clock, which jumps when a machine wakes."""
        period = self._seconds / 3
        due, due_by_clock = monotonic() + period, self._clock.now() + period
        while True:
            time.sleep(max(0.0, min(_CHECK_CLOCK_EVERY, period / 4, due - monotonic())))
            is_due = monotonic() >= due or (self._clock.now() >= due_by_clock and keeps_real_time(self._clock))
            with self._lock:
                if self._renewer is not renewer:
                    return
                if not self.held and (is_due or self._closed):
                    self._renewer = None
                    return
            if is_due:
                due, due_by_clock = monotonic() + period, self._clock.now() + period
                held = [(run.id, run.worker or "") for run in self.runs() if not run.released]
                try:
                    if held:
                        self._ledger.renew(held, self._seconds, self._clock.now())
                except Exception as error:  # If this lasts, another owner takes over and the ledger fences us.
                    get_logger().warning("leases not renewed", error=type(error).__name__)
                    due = min(due, monotonic() + _TIME_TO_RENEW / 2)
