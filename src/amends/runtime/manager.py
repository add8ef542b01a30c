"""Taking ownership of runs and releasing them, which `run`, scopes, recovery and decisions all rely on."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from amends.core import events as ev
from amends.core.scheduler import Scheduler
from amends.core.state import RunState, fold
from amends.core.status import status
from amends.core.step import derive_key
from amends.define.options import is_plain_text
from amends.define.saga import Saga
from amends.engine.drive import cancel, drive
from amends.engine.requests import Commit, Procedure
from amends.engine.run import Settings
from amends.errors import LedgerError, RunBusy, RunClosed, RunNotFound
from amends.execute.bindings import Bindings, LocalValues
from amends.ledger.chain import Chain
from amends.ledger.protocol import PRUNED, Ledger, Stored, Summary
from amends.report.build import build_report
from amends.report.model import Report
from amends.report.todo import describe_worker
from amends.runtime.clock import Clock, monotonic
from amends.runtime.committer import Committer
from amends.runtime.driver import Driver
from amends.runtime.leases import Leases
from amends.runtime.live import LiveRun, Ownership
from amends.runtime.pool import Pool
from amends.runtime.recent import RecentRuns
from amends.runtime.registry import Registry, tightening_events
from amends.runtime.releases import PendingReleases
from amends.runtime.runners import MakeRunners, standard_runners
from amends.runtime.threads import run_sync, running_loop
from amends.runtime.tracing import Tracer

INTERRUPTS = (KeyboardInterrupt, asyncio.CancelledError)
_WATCH_EVERY = 1.0  # The real seconds between looks at the ledger, while only an overdue call keeps a run here.
_DETACH_WAIT = 5.0  # The most real seconds that a caller who detaches waits for the calls in flight.
_managers: "weakref.WeakSet[RunManager]" = weakref.WeakSet()


class RunManager:
    """Keeps the runs that one orchestrator owns, from their creation or claim to their release."""

    def __init__(
        self,
        ledger: Ledger,
        owns_ledger: bool,
        registry: Registry,
        settings: Settings,
        observers: Mapping[str, Callable[[Any], Any]],
        chain: Chain,
        clock: Clock,
        tracer: Tracer | None,
    ) -> None:
        self.ledger, self._owns_ledger, self.registry, self.settings = ledger, owns_ledger, registry, settings
        self.observers, self.chain, self.clock, self.tracer = observers, chain, clock, tracer
        self.closed = False
        self._make_runners: MakeRunners = standard_runners
        self.start_threads()
        _managers.add(self)

    def start_threads(self) -> None:
        self.pool = pool = Pool()
        self.leases = Leases(self.ledger, pool, self.settings.lease, self.clock)
        self._committer = Committer(self.ledger, self.chain, pool, self.clock.now)
        self.use_runners(self._make_runners)
        self.releases = PendingReleases(self._committer, pool, self._forget)
        self.recent = RecentRuns(self.ledger)
        self.workers: list[Callable[[], None]] = []  # Each wakes one `work` loop.

    def use_runners(self, make: MakeRunners) -> None:
        self._make_runners = make
        runners = make(self.pool, self.clock)
        self.sync, self.aio = (Driver(runner, self._committer, self.pool, self.clock) for runner in runners)

    def check_open(self) -> None:
        if self.closed:
            raise LedgerError("this orchestrator is closed")

    def read(self, run_id: str) -> Stored:
        self.check_open()
        stored = self.ledger.read(run_id) if isinstance(run_id, str) and is_plain_text(run_id) else None
        if stored is None:
            raise RunNotFound(f"there is no run {run_id!r} in {self.ledger.location or 'this ledger'}")
        if stored.summary.status == PRUNED:
            raise RunNotFound(f"run {run_id!r} finished and was pruned; its id cannot be used again")
        return stored

    def state_of(self, stored: Stored) -> RunState:
        return fold(stored.summary.run_id, self.chain.open(stored))

    def load(self, run_id: str) -> tuple[Stored, Scheduler]:
        """Returns a run to write to. It is read and checked, unless it is just as this process left it."""
        self.check_open()
        if isinstance(run_id, str) and (kept := self.recent.take(run_id)):
            return kept
        stored = self.read(run_id)
        return stored, Scheduler(self.state_of(stored))

    def report(self, scheduler: Scheduler, incompatibility: str | None = None) -> Report:
        return build_report(scheduler, self.clock.now(), self.ledger.location, incompatibility)

    def create(self, run_id: str, saga: Saga | None, owned: bool, /, **start: Any) -> LiveRun:
        """Makes a new run, which its first commit stores in the ledger."""
        self.check_open()
        span = self.tracer.begin(run_id, start.get("saga"), None) if self.tracer else None
        started = ev.Started(
            nonce=derive_key(self.ledger.identity, run_id),  # A request that comes again after a restore has its keys.
            has_policy=self.settings.has_policy,
            trace=span.link if span else None,
            **start,
        )
        run = self.open(
            RunState(run_id, started), None, self.leases.new_owner() if owned else None, saga, LocalValues()
        )
        run.span = span
        return run

    def claim(self, stored: Stored, state: RunState) -> LiveRun:
        """Takes over a run that has no owner, or whose owner is dead or has let its lease run out."""
        self.releases.flush()
        run_id, former, leases = state.id, stored.summary.owner, self.leases
        dead = former if former and leases.is_dead(former) else None
        if former and not dead and not self.has_live_owner(stored.summary):
            leases.allow_renewal(former)
        owner, now = leases.new_owner(), self.clock.now()
        try:
            leases.held[owner] = None
            is_ours = former is not None and leases.is_alive(former)
            if is_ours or not self.ledger.claim(run_id, owner, self.settings.lease, now, dead_owner=dead):
                by = describe_worker(former) if former else "another caller"
                raise RunBusy(f"run {run_id!r} is owned by {by}; wait for it, or read its report")
            latest = self.recent.confirm(stored) or self.read(run_id)
            if latest.summary.head != stored.summary.head:
                state = self.state_of(latest)
            saga, local_values = self.registry.saga_of(state), self.registry.local_values_of(state)
            tightenings = tightening_events(
                state, self.registry.unchecked(state, local_values), self.clock.now(), saga, local_values
            )
            run = self.open(state, latest, owner, saga, local_values)
            for event in tightenings:
                run.emit(event, fact=True)
            run.span = self.tracer.begin(run_id, state.start.saga, state.start.trace) if self.tracer else None
        except BaseException:
            leases.drop(owner)
            raise
        return run

    def has_live_owner(self, summary: Summary) -> bool:
        owner, leases = summary.owner, self.leases
        if owner is None:
            return False
        return leases.is_alive(owner) or ((summary.lease_until or 0) > self.clock.now() and not leases.is_dead(owner))

    def open(
        self, state: RunState, stored: Stored | None, owner: str | None, saga: Saga | None, local_values: LocalValues
    ) -> LiveRun:
        run = LiveRun(state, self.settings, self.clock.now(), owner, stored)
        run.announces, run.remembered, run.loop = "on_event" in self.observers, local_values.results, running_loop()
        run.location = self.ledger.location
        run.bindings = Bindings(
            state.id,
            saga,
            local_values,
            state.start.context,
            self.registry.provide,
            self.observers,
            self.clock.now,
        )
        if owner is not None:
            try:
                self.leases.keep(run)
            except BaseException:
                self.leases.drop(owner)
                raise
        return run

    def dead_workers(self, run: LiveRun) -> set[str]:
        return {attempt.worker for attempt in run.state.in_flight.values() if self.leases.is_dead(attempt.worker)}

    async def run_owned(
        self, driver: Driver, run: LiveRun, procedure: Procedure[None], *, caller: bool = False, detach: bool = False
    ) -> Report:
        """Drives a run that we own, and releases it however that ends.

        If the run has a `caller`, an interrupt turns it back, unless that caller chose to `detach`.
        """
        try:
            run.ownership = Ownership.DRIVEN
            await driver.drive(run, procedure)
            report = run.last_report()
        except BaseException as error:
            if not (caller and isinstance(error, INTERRUPTS) and run.halt in (None, error)):
                await self.release(driver, run)
            elif detach:
                self._halt(run)
                await driver.runner.shielded(self.release(driver, run, wait=_DETACH_WAIT))
            else:
                await driver.runner.shielded(self.turn_back(driver, run, error))
            raise
        try:
            self._retire(run)
        except BaseException:  # An interrupt must not leave the run owned for ever.
            self._retire(run)
            raise
        return report

    async def turn_back(self, driver: Driver, run: LiveRun, interrupt: BaseException) -> None:
        """Compensates a run whose caller was interrupted."""

        def procedure() -> Procedure[None]:
            cancel(run, "it was interrupted" if isinstance(interrupt, KeyboardInterrupt) else "it was cancelled")
            for cancel_call in list(run.cancels.values()):
                cancel_call()
            yield from drive(run)

        with run.lock:
            run.halt = None if run.halt is interrupt else run.halt
            run.unsure |= isinstance(interrupt, KeyboardInterrupt)  # It may have struck halfway through an event.
            run.ownership = Ownership.DRIVEN
        try:
            await self._take_back(driver, run)
        except BaseException:  # A second interrupt must not leave the run owned for ever.
            self._halt(run)
            self._retire(run)
            raise
        if run.released:
            self._retire(run)
            return
        with suppress(Exception):  # The caller must see its interrupt, and recovery finishes whatever is left.
            await self.run_owned(driver, run, procedure())

    async def _take_back(self, driver: Driver, run: LiveRun) -> None:
        """Finds out what an interrupted write stored, and claims the run again if that write had parked it."""
        if run.unsure and not run.released:
            with suppress(Exception):
                await driver.commit(run, Commit())
        if run.released and run.worker and not (run.halt or run.state.finished):
            with suppress(Exception):
                again = partial(self.ledger.claim, run.id, run.worker, self.settings.lease, self.clock.now())
                if await driver.runner.blocking(again):
                    run.released, run.unsure = False, True
                    await driver.commit(run, Commit())

    async def release(self, driver: Driver, run: LiveRun, wait: float = 0.0) -> None:
        """Makes no further call, stores what is known, and frees the run for another owner.

        Calls in flight get `wait` real seconds to end. After that, the run is released in the background when they do.
        """
        quiet, until = False, monotonic() + wait
        try:
            self._halt(run)
            while True:
                with run.lock:
                    quiet, seen = run.is_quiet, run.changes
                if quiet or (left := until - monotonic()) <= 0 or not await driver.runner.until_change(run, seen, left):
                    break
            with suppress(LedgerError):
                await driver.commit(run, Commit(release=quiet))
        finally:
            self._retire(run, give_up=quiet)

    def _halt(self, run: LiveRun) -> None:
        with run.lock:
            run.stop(RunClosed(f"run {run.id!r} was let go by this process; recovery takes it from here"))

    def _retire(self, run: LiveRun, give_up: bool = False) -> None:
        """Forgets a run, or hands it to the background if a call is still running or an outcome is not yet stored."""
        with run.lock:
            has_more = not run.is_quiet or (run.pending and run.stored_seq)
            if run.ownership is Ownership.WATCHED:
                return
            is_over = run.released or run.halt is not None
            run.ownership = Ownership.RELEASING if is_over else Ownership.DRIVEN
        if not is_over:
            self.pool.submit(lambda: run_sync(self._watch(run)))
        elif has_more or not (run.released or give_up):
            self.releases.add(run)
        else:
            self._forget(run)

    async def _watch(self, run: LiveRun) -> None:
        """Drives a run while one of its calls is overdue, to act on that call's outcome whenever it comes."""
        with run.lock:
            if run.ownership is not Ownership.DRIVEN:  # An interrupt can start a second watcher.
                return
            run.ownership = Ownership.WATCHED
        driver = self.sync.unattended()
        try:
            while run.halt is None and not run.released:
                seen = run.changes
                await driver.drive(run, drive(run))
                await driver.runner.until_change(run, seen, _WATCH_EVERY)
        except BaseException as error:
            with run.lock:
                run.stop(error)
        finally:
            run.ownership = Ownership.RELEASING
            self._retire(run)

    def _forget(self, run: LiveRun) -> None:
        if run.stored_seq:
            self.registry.remember(run.state, run.bindings.local_values)
        self.leases.drop(run.worker)
        span, run.span = run.span, None
        if span is not None and run.stored_seq:
            with run.lock:
                reached = status(run.scheduler)
            span.end(reached)
        if self.closed:
            self._close_if_idle()

    def wake_workers(self) -> None:
        for wake in list(self.workers):
            wake()

    def close(self) -> None:
        self.closed = True
        self.wake_workers()
        for run in self.leases.runs():
            with run.lock:
                run.stop(RunClosed(f"the orchestrator was closed, and let go of run {run.id!r}"))
            if run.ownership is Ownership.OPEN:
                run_sync(self.release(self.sync, run))
        self.releases.flush()
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        """Closes the ledger, unless a call is still running or an outcome is still to be stored."""
        if not self.leases.held:
            self.leases.close()
            self.pool.close()
            if self._owns_ledger:
                self.ledger.close()


def _after_fork() -> None:
    """Gives a forked process threads of its own, and keeps it from acting on its parent's runs."""
    for manager in list(_managers):
        for run in manager.leases.runs():
            run.lock, run.released, run.pending = threading.Lock(), True, []
            run.halt = RunClosed(f"run {run.id!r} belongs to the process that this one was forked from")
        manager.start_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
