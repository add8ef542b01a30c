"""Taking hold of runs and letting go of them: what `run`, scopes, recovery and decisions all stand on."""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from amends.core import events as ev
from amends.core.agenda import Agenda
from amends.core.state import RunState, fold
from amends.core.verdicts import status
from amends.definition.bindings import Bindings, Memory
from amends.definition.options import is_plain_text
from amends.definition.saga import Saga
from amends.engine.drive import cut_off, drive
from amends.engine.requests import Commit, Procedure
from amends.engine.run import Settings
from amends.errors import LedgerError, RunBusy, RunClosed, RunNotFound
from amends.ledger.chain import Chain
from amends.ledger.protocol import PRUNED, Ledger, Stored
from amends.report.build import build_report
from amends.report.model import Report
from amends.report.todo import describe_worker
from amends.runtime.clock import Clock
from amends.runtime.committer import Committer
from amends.runtime.driver import AsyncDriver, Driver, SyncDriver
from amends.runtime.leases import Leases
from amends.runtime.live import LiveRun
from amends.runtime.logs import log
from amends.runtime.registry import Registry, added_gates
from amends.runtime.threads import Pool, finish, running_loop
from amends.runtime.tracing import Tracer

INTERRUPTS = (KeyboardInterrupt, asyncio.CancelledError)
_WATCH_EVERY = 1.0  # real seconds between looks at the ledger, while only an overdue call keeps a run here
_hosts: "weakref.WeakSet[Host]" = weakref.WeakSet()


class Host:
    sync_driver: type[SyncDriver] = SyncDriver
    async_driver: type[AsyncDriver] = AsyncDriver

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
        self.start_threads()
        _hosts.add(self)

    def start_threads(self) -> None:
        self.pool = Pool()
        self.leases = Leases(self.ledger, self.pool, self.settings.lease, self.clock.now)
        committer = Committer(self.ledger, self.chain, self.pool, self.clock.now)
        self.sync = self.sync_driver(committer, self.pool, self.clock)
        self.aio = self.async_driver(committer, self.pool, self.clock)
        self.workers: list[Callable[[], None]] = []  # wakes each `work` loop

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

    def report(self, agenda: Agenda, obstacle: str | None = None) -> Report:
        return build_report(agenda, self.clock.now(), self.ledger.location, obstacle)

    def create(self, run_id: str, saga: Saga | None, owned: bool, /, **start: Any) -> LiveRun:
        """A new run, of which the ledger hears with its first commit."""
        self.check_open()
        span = self.tracer.begin(run_id, start.get("saga"), None) if self.tracer else None
        started = ev.Started(
            type="started",
            format=ev.FORMAT_VERSION,
            nonce=os.urandom(16).hex(),
            trace=span.link if span else None,
            **start,
        )
        run = self.open(RunState(run_id, started), None, self.leases.new_owner() if owned else None, saga, Memory())
        run.span = span
        return run

    def claim(self, stored: Stored, state: RunState) -> LiveRun:
        """Takes a run from nobody, from an owner that is dead, or from one whose lease has run out."""
        run_id, former = state.id, stored.summary.owner
        owner = self.leases.new_owner()
        try:
            dead = former if former and self.leases.is_dead(former) else None
            if not self.ledger.claim(run_id, owner, self.settings.lease, self.clock.now(), dead_owner=dead):
                by = describe_worker(former) if former else "another caller"
                raise RunBusy(f"run {run_id!r} is owned by {by}; wait for it, or read its report")
            latest = self.read(run_id)
            if latest.summary.head != stored.summary.head:
                state = self.state_of(latest)
            saga, memory = self.registry.saga_of(state), self.registry.memory_of(state)
            gates = added_gates(state, self.clock.now(), saga, memory)
            run = self.open(state, latest, owner, saga, memory)
            for event in gates:
                run.emit(event, fact=True)
        except BaseException:
            self.leases.drop(owner)
            raise
        run.span = self.tracer.begin(run_id, state.start.saga, state.start.trace) if self.tracer else None
        return run

    def open(
        self, state: RunState, stored: Stored | None, owner: str | None, saga: Saga | None, memory: Memory
    ) -> LiveRun:
        run = LiveRun(state, self.settings, self.clock.now(), owner, stored)
        run.announces, run.remembered, run.loop = "on_event" in self.observers, memory.results, running_loop()
        run.location = self.ledger.location
        run.bindings = Bindings(
            state.id,
            saga,
            memory,
            state.start.context,
            self.registry.provide,
            self.observers,
            self.clock.now,
        )
        if owner is not None:
            self.leases.keep(run)
        return run

    def dead_workers(self, run: LiveRun) -> set[str]:
        running = (run.state.steps[name].call(kind).running for name, kind in run.state.in_flight)
        return {intent.worker for intent in running if intent and self.leases.is_dead(intent.worker)}

    async def hold(self, driver: Driver, run: LiveRun, procedure: Procedure[None], *, caller: bool = False) -> Report:
        """Drives a run that we own, and lets go of it however that ends. Its `caller`'s interrupt turns it back."""
        run.driven = True
        try:
            await driver.drive(run, procedure)
            report = run.report() if run.detached else run.last_report()
        except BaseException as error:
            if caller and isinstance(error, INTERRUPTS) and run.halt in (None, error):
                await driver.shielded(self.turn_back(driver, run, error))
            else:
                await self.let_go(driver, run)
            raise
        self._retire(run)
        return report

    async def turn_back(self, driver: Driver, run: LiveRun, interrupt: BaseException) -> None:
        def procedure() -> Procedure[None]:
            cut_off(run, "it was interrupted" if isinstance(interrupt, KeyboardInterrupt) else "it was cancelled")
            for cancel in list(run.cancels.values()):
                cancel()
            yield from drive(run)

        with run.lock:
            run.halt = None if run.halt is interrupt else run.halt
            run.unsure |= isinstance(interrupt, KeyboardInterrupt)  # it may have struck halfway through an event
        if run.unsure and not run.released:
            with suppress(Exception):
                await driver.commit(run, Commit())
        if run.released and run.worker and not (run.halt or run.state.finished):  # it had just been parked
            with suppress(Exception):
                again = partial(self.ledger.claim, run.id, run.worker, self.settings.lease, self.clock.now())
                if await driver.blocking(again):
                    run.released, run.unsure = False, True
                    await driver.commit(run, Commit())
        if run.released:
            self._retire(run)
            return
        with suppress(Exception):  # the caller must see its interrupt; recovery finishes whatever is left
            await self.hold(driver, run, procedure())

    async def let_go(self, driver: Driver, run: LiveRun) -> None:
        """Makes no further call, stores what is known, and frees the run for another owner."""
        with run.lock:
            run.stop(RunClosed(f"run {run.id!r} was let go by this process; recovery takes it from here"))
            quiet = not (run.busy or run.detached)
        try:
            with suppress(LedgerError):
                await driver.commit(run, Commit(release=quiet))
        finally:
            self._retire(run, give_up=quiet)

    def _retire(self, run: LiveRun, give_up: bool = False) -> None:
        with run.lock:  # an outcome may have come during a former owner's last write
            done = not (run.busy or run.detached) and (not run.pending if run.released else give_up)
        if done:
            self._forget(run)
        else:
            run.driven = True
            self.pool.submit(lambda: finish(self._watch(run)))

    async def _watch(self, run: LiveRun) -> None:
        """Keeps a run while a call of it is still running, to record and act on the outcome whenever it comes."""
        try:
            while True:
                seen = run.changes
                if run.halt is None and not run.released:
                    try:
                        await self.sync.drive(run, drive(run))
                    except BaseException as error:
                        with run.lock:
                            run.stop(error)
                with run.lock:
                    quiet = not (run.busy or run.detached) and (run.released or run.halt is not None)
                if quiet:
                    await self.sync.commit(run, Commit(release=True))
                    return
                await self.sync.until_change(run, seen, _WATCH_EVERY)
        except LedgerError:
            log(logging.ERROR, "a late outcome could not be stored", run_id=run.id)
        finally:
            self._forget(run)

    def _forget(self, run: LiveRun) -> None:
        if run.stored_seq:
            self.registry.remember(run.state, run.bindings.memory)
        self.leases.drop(run.worker)
        span, run.span = run.span, None
        if span is not None and run.stored_seq:
            with run.lock:
                reached = status(run.agenda)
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
                driven, run.driven = run.driven, True
            if not driven:
                finish(self.let_go(self.sync, run))
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        """A call that is still running keeps the ledger open, so that its outcome is not lost."""
        if not self.leases.held:
            self.leases.close()
            self.pool.close()
            if self._owns_ledger:
                self.ledger.close()


def _after_fork() -> None:
    """A child has none of its parent's threads, and must not act on its parent's runs."""
    for host in list(_hosts):
        for run in host.leases.runs():
            run.lock, run.released, run.pending = threading.Lock(), True, []
            run.halt = RunClosed(f"run {run.id!r} belongs to the process that this one was forked from")
        host.start_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
