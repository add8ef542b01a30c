"""A simulated process: a real orchestrator whose way to the ledger has faults."""

from math import inf

from amends import LedgerError, Orchestrator
from simulation import threads
from simulation.loop import Loop
from simulation.plans import APPROVAL_TTL, LEASE
from simulation.system import FIRST_PID


class Unreachable(LedgerError):
    """Every error of the ledger that the simulation causes."""


def is_ours(error):
    return isinstance(error, Unreachable) or "is closed" in str(error)


class Process:
    dead = closed = _was_frozen = False
    frozen_until = cut_off_until = troubled_at = 0.0

    def __init__(self, schedule, number):
        self.schedule, self.timeline, self.application = schedule, schedule.timeline, schedule.application
        self.name, self.pid = f"p{number}", FIRST_PID + number
        self.is_nearby = schedule.random.random() < 0.5  # others can tell when it has died
        self.owners = set()
        self.loop = Loop(self)
        self.timeline.process, outer = self, self.timeline.process
        self.orchestrator = Orchestrator(
            _Connection(self), clock=schedule, lease=LEASE, approval_ttl=APPROVAL_TTL, **self.application.options
        )
        self.timeline.process = outer

    def __str__(self):
        return self.name

    @property
    def is_able(self):
        return not self.closed and max(self.frozen_until, self.cut_off_until) <= self.timeline.now

    def start_thread(self, work):
        thread = threads.Thread(target=work)
        thread.process = self
        thread.start()
        return thread

    def suffer(self, fault):
        if self.dead:
            return
        schedule = self.schedule
        schedule.note("{}: {}", self, fault)
        if fault == "crash":
            self.stop()
            if schedule.random.random() < 0.5:  # it is restarted while its requests are still on their way
                self.timeline.after(schedule.random.random(), schedule.take_over_from, self)
        elif fault == "cancel":
            for caller in schedule.callers:
                if caller.process is self:
                    caller.interrupt()
        elif fault == "shutdown":
            self.closed = True
            self.start_thread(self.orchestrator.close)
        elif fault == "outage":
            self.cut_off_until = self.timeline.now + self._absence()
        elif not self._was_frozen:
            self._was_frozen, self.frozen_until = True, self.timeline.now + self._absence(is_long=fault == "stall")

    def stop(self):
        """None of its code runs again. The requests that it has sent still land."""
        self.dead, self.frozen_until, self.troubled_at = True, inf, inf
        self.schedule.callers[:] = [caller for caller in self.schedule.callers if caller.process is not self]
        for request in self.schedule.world.requests:
            if request.process is self:
                request.end(self.timeline.now)

    def _absence(self, is_long=False):
        """A long one leaves a new owner the time to settle whatever this process was doing."""
        random = self.schedule.random
        if is_long or random.random() < 0.8:
            self.timeline.after(LEASE + random.uniform(0.1, 3), self.schedule.take_over_from, self)
        return LEASE * random.choice((1.3, 2, 4) if is_long else (0.2, 1.1, 1.3, 2, 4)) + random.random()


class _Connection:
    """The ledger as one process reaches it."""

    def __init__(self, process):
        self._process, self._schedule = process, process.schedule
        self._has_slow_disk = process.schedule.random.random() < 0.4

    def __getattr__(self, name):
        return getattr(self._schedule.ledger, name)

    def _reach(self, fails=False):
        process, now = self._process, self._process.timeline.now
        if process.frozen_until > now or process.timeline.over:
            threads.sleep(0)  # it was stopped in the middle of this call
        if fails or process.timeline.now < process.cut_off_until:
            process.troubled_at = max(process.troubled_at, process.timeline.now)
            raise Unreachable("the ledger cannot be reached")
        return self._schedule.ledger

    def read(self, run_id):
        return self._reach(self._schedule.weather.strikes("read error")).read(run_id)

    def due(self, *args, **options):
        return self._reach().due(*args, **options)

    def renew(self, *args, **options):
        return self._reach().renew(*args, **options)

    def claim(self, run_id, owner, *args, **options):
        claimed = self._reach().claim(run_id, owner, *args, **options)
        if claimed:
            self._process.owners.add(owner)
            self._schedule.note("{} claims the run", self._process)
            self._schedule.checker.claimed(owner, self._process)
        return claimed

    def write(self, writes, now):
        process, schedule = self._process, self._schedule
        fault = schedule.weather.strikes("crash", "freeze", "cancel", "outage", "write refused", "write unconfirmed")
        early = schedule.random.random() < 0.5
        is_slow = fault == "cancel" or (self._has_slow_disk and schedule.random.random() < 0.5)
        if fault in ("crash", "cancel", "outage") and early:
            process.suffer(fault)
        if is_slow:
            threads.sleep(schedule.random.uniform(0, 0.3))
        answers = self._reach(fault == "write refused").write(writes, now)
        stored, stored_at = [], schedule.now()
        for write, rejected in zip(writes, answers, strict=True):
            if rejected is None:
                process.owners.add(write.summary.owner)
                stored += schedule.stored(process, write)
            else:
                schedule.note("{} has a write rejected", process)
        if fault == "freeze" or (fault in ("crash", "cancel", "outage") and not early):
            process.suffer(fault)
        if is_slow:
            threads.sleep(schedule.random.uniform(0, 0.3))
        self._reach(fault == "write unconfirmed")
        if schedule.now() - stored_at > LEASE:
            schedule.checker.held_up(stored)
        return answers
