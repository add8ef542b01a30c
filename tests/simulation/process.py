"""A simulated process: a real orchestrator whose threads, clock and way to the ledger are the schedule's.

This is the only file here that knows the runtime's insides.
"""

import asyncio
import json

from amends import AmendsError, LedgerError, Orchestrator
from amends.runtime.driver import AsyncDriver, SyncDriver
from amends.runtime.host import RunManager
from amends.runtime.leases import Leases
from simulation.plans import APPROVAL_TTL, LEASE
from simulation.timeline import Loop


class Unreachable(LedgerError):
    """Every error of the ledger that the simulation causes."""


class Process(Loop):
    """A crashed process is cut off from the ledger and the services, and winds down unseen."""

    dead = closed = writing = _renewing = _was_frozen = False
    cut_off_until = troubled_at = 0.0

    def __init__(self, schedule, name):
        super().__init__(schedule.timeline)
        self.schedule, self.name = schedule, name
        self.is_nearby = schedule.random.random() < 0.5  # others can tell when it has died
        self.owners = set()
        self.callers = []
        self.ledger = _Connection(self)
        self.orchestrator = _Orchestrator(
            self.ledger, clock=self, lease=LEASE, approval_ttl=APPROVAL_TTL, **schedule.application.options
        )

    def __str__(self):
        return self.name

    now = Loop.time

    def pause(self, seconds):
        return seconds

    def suffer(self, fault):
        self.schedule.note(f"{self}: {fault}")
        if fault == "crash":
            self.dead, self.troubled_at = True, float("inf")
        elif fault == "cancel":
            for task in self.callers:
                task.cancel()
        elif fault == "shutdown":
            self.closed = True
            self.submit(self.orchestrator.close)
        elif fault == "outage":
            self.cut_off_until = self.now() + self._absence()
        elif not self._was_frozen:
            self._was_frozen, self.frozen_until = True, self.now() + self._absence(is_long=fault == "stall")

    def _absence(self, is_long=False):
        """A long one leaves a new owner the time to settle whatever this process was doing."""
        random = self.schedule.random
        if is_long or random.random() < 0.8:
            self.timeline.after(LEASE + random.uniform(0.1, 3), self.schedule.take_over_from, self)
        return LEASE * random.choice((1.3, 2, 4) if is_long else (0.2, 1.1, 1.3, 2, 4)) + random.random()

    def submit(self, work, lane=None):
        """The runtime's thread pool. Like one connection, it serves one use of the ledger at a time."""
        self.call_later(self.schedule.random.uniform(0.001, 0.02), self._on_thread, work)
        return True

    try_submit = submit

    def submit_later(self, delay, work):
        if not self.dead:
            self.call_later(delay, self.submit, work)

    def _on_thread(self, work):
        asyncio._set_running_loop(None)
        self.submit(work) if self.writing else work()

    def close(self):
        """The pool has no threads to end."""

    def keep_renewing(self, leases):
        def renew():
            held = [(run.id, run.worker) for run in leases.runs() if not run.released]
            self._renewing = False
            if held and not self.dead:
                if self.now() >= self.cut_off_until:
                    self.schedule.ledger.renew(held, LEASE, self.now())
                self.keep_renewing(leases)

        if not self._renewing:
            self._renewing = True
            self.call_later(LEASE / 3, renew)


class _Connection:
    """The ledger as one process reaches it."""

    location = None

    def __init__(self, process):
        self._process, self._schedule = process, process.schedule
        self._has_slow_disk = process.schedule.random.random() < 0.4

    def _reach(self, fails=False):
        process = self._process
        if fails or process.dead or process.now() < process.cut_off_until:
            process.troubled_at = max(process.troubled_at, process.now())
            raise Unreachable("the ledger cannot be reached")
        return self._schedule.ledger

    def _strikes(self, *kinds):
        return None if self._process.dead else self._schedule.weather.strikes(*kinds)

    def read(self, run_id):
        return self._reach(self._strikes("read error")).read(run_id)

    def watch(self, wake):
        return lambda: None

    def due(self, by, **options):
        return self._reach().due(by, **options)

    def claim(self, run_id, owner, *args, **options):
        claimed = self._reach().claim(run_id, owner, *args, **options)
        if claimed:
            self._schedule.note(f"{self._process} claims the run")
            self._schedule.checker.claimed(owner)
        return claimed

    def write(self, writes, now):
        process, schedule = self._process, self._schedule
        fault = self._strikes("crash", "freeze", "cancel", "outage", "write refused", "write unconfirmed")
        early = schedule.random.random() < 0.5
        is_slow = fault == "cancel" or (self._has_slow_disk and schedule.random.random() < 0.5)
        if fault in ("crash", "cancel", "outage") and early:
            process.suffer(fault)
        if is_slow:
            self._linger()
        answers = self._reach(fault == "write refused").write(writes, now)
        for write, rejected in zip(writes, answers, strict=True):
            if rejected is None:
                schedule.stored(process, write)
            else:
                schedule.note(f"{process} has a write rejected")
        if fault == "freeze" or (fault in ("crash", "cancel", "outage") and not early):
            process.suffer(fault)
        if is_slow:
            self._linger()
        self._reach(fault == "write unconfirmed")
        return answers

    def _linger(self):
        """Everything else goes on while this write is under way."""
        self._process.writing = True
        self._schedule.timeline.run_for(self._schedule.random.uniform(0, 0.3))
        self._process.writing = False


def events_of(write):
    return [json.loads(record.body) for record in write.records]


class _Leases(Leases):
    def __init__(self, process):
        super().__init__(process.ledger, process, LEASE, process)
        self._process = process

    def new_owner(self):
        owner = super().new_owner()
        self._process.owners.add(owner)
        return owner

    def allow_renewal(self, owner):
        """No real time passes here."""

    def _renew(self, renewer):
        """The process renews on virtual time instead."""

    def keep(self, run):
        super().keep(run)
        self._process.keep_renewing(self)

    def is_dead(self, owner):
        other = next(each for each in self._process.schedule.processes if owner in each.owners)
        return super().is_dead(owner) if other is self._process else other.dead and other.is_nearby


class _Driver(AsyncDriver):
    async def drive(self, run, procedure):
        """The runtime survives its own bugs, as it should; here they must not go unseen."""
        try:
            return await super().drive(run, procedure)
        except Exception as error:
            if not isinstance(error, AmendsError) or (isinstance(error, LedgerError) and not is_ours(error)):
                self.clock.schedule.engine_raised(error)
            raise


def is_ours(error):
    return isinstance(error, Unreachable) or "is closed" in str(error)


class _BlockingWaiter:
    woken = False

    def __init__(self, timeline):
        self._timeline = timeline

    def wake(self):
        self.woken = True

    async def wait(self, timeout=None):
        while not self.woken:
            assert self._timeline.step(), "a thread waits for ever"
        return True


class _BlockingDriver(SyncDriver):
    def waiter(self):
        return _BlockingWaiter(self.clock.timeline)


class _Watching:
    """A host as its watcher of overdue calls sees it. Here that is a task, not a thread."""

    def __init__(self, host):
        self._host, self.sync = host, host.aio

    def __getattr__(self, name):
        return getattr(self._host, name)


class _Host(RunManager):
    sync_driver, async_driver = _BlockingDriver, _Driver

    def start_threads(self):
        self.assemble(self.clock, _Leases(self.clock))

    async def _watch(self, run):
        self.clock.create_task(RunManager._watch(_Watching(self), run))


class _Orchestrator(Orchestrator):
    _host_class = _Host
