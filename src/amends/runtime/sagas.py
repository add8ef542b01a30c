"""Starting a declared saga, or continuing the run that already has its id."""

import os
from collections.abc import Collection
from functools import partial
from typing import Any

from amends.core.scheduler import Scheduler
from amends.core.state import RunState
from amends.core.status import FINAL, status
from amends.define.compatibility import saga_incompatibility
from amends.define.options import label
from amends.define.saga import Saga
from amends.engine.drive import drive
from amends.engine.resume import resume
from amends.errors import InvalidInput, Paused, RunMismatch, RunNotFound, SagaFailed
from amends.ledger.protocol import PRUNED, Stored
from amends.report.model import Report
from amends.runtime.blocking import claim
from amends.runtime.driver import Driver
from amends.runtime.live import AlreadyStarted, LiveRun
from amends.runtime.manager import RunManager
from amends.runtime.threads import run_sync, running_loop
from amends.values.codec import Unstorable, untyped


def run_id_or_new(run_id: str | None, now: float) -> str:
    """Checks the given id, or makes one. Generated ids sort by time, which keeps the ledger's index compact."""
    if run_id is None:
        return f"{int(now * 1000):012x}{os.urandom(8).hex()}"
    return label("a run id", run_id, InvalidInput)


def store_context(context: Any) -> Any:
    try:
        return untyped().store(context)
    except Unstorable as error:
        raise InvalidInput(f"the context cannot be stored: {error}; keep ids in it, and use provide=") from None


def read_existing(manager: RunManager, run_id: str, saga: Saga | None, context: Any) -> tuple[Stored, RunState]:
    """Reads the run with that id, and checks that it is a run of that saga, or a scope, with that context."""
    manager.check_open()
    stored = manager.ledger.read(run_id)
    if stored is None:
        raise RunNotFound(f"there is no run {run_id!r}")
    if stored.summary.status == PRUNED:
        raise RunMismatch(f"run {run_id!r} finished and was pruned, and its id stays taken; use a new one")
    state = manager.state_of(stored)
    check_same_kind(state, saga, context)
    return stored, state


def check_same_kind(state: RunState, saga: Saga | None, context: Any) -> None:
    run_id = state.id
    found, wanted = (f"saga {name!r}" if name else "a scope" for name in (state.start.saga, saga and saga.name))
    if found != wanted:
        raise RunMismatch(f"run {run_id!r} is a run of {found}, not {wanted}; use a new id")
    if context is not None and not untyped().matches(state.start.context, context, state.start.format):
        raise RunMismatch(f"run {run_id!r} began with another context; give the same one or none, or use a new id")


class Submission:
    """The arguments of one call of `run` or `start`, checked before anything is written."""

    def __init__(self, saga: Saga, input: object, run_id: str | None, context: Any, now: float) -> None:
        self.saga, self.context, self.now = saga, store_context(context), now
        self.run_id = run_id_or_new(run_id, self.now)
        self.may_exist = run_id is not None
        self.compares_input = input is not None
        self.generated: Collection[str] = ()
        self.refusal: InvalidInput | None = None
        try:
            self.input, self.generated = saga.store_input(input)
        except InvalidInput as error:
            if input is not None or run_id is None:
                raise
            self.refusal = error  # No input is needed to continue a run.

    def start_fields(self) -> dict[str, Any]:
        saga = self.saga
        return {
            "at": self.now,
            "saga": saga.name,
            "version": saga.version,
            "steps": saga.rules,
            "parallel": saga.parallel,
            "input": self.input,
            "context": self.context,
            "deadline": None if saga.deadline is None else self.now + saga.deadline,
        }

    def check_same_input(self, state: RunState) -> None:
        recorded = state.start.input or {}
        if self.compares_input:
            added = self.input.keys() - recorded.keys() if state.start.version != self.saga.version else ()
            fields = {*recorded, *self.input} - {*self.generated, *added}
            is_same = partial(self.saga.is_same_input, format=state.start.format)
            if other := sorted(name for name in fields if not is_same(name, recorded.get(name), self.input.get(name))):
                raise RunMismatch(f"run {self.run_id!r} began with another input ({', '.join(other)}); use a new id")


class SagaCall(Submission):
    """One call of `run` or `start` on an orchestrator."""

    def __init__(self, manager: RunManager, saga: Saga, input: object, run_id: str | None, context: Any) -> None:
        manager.registry.check_saga(saga)
        super().__init__(saga, input, run_id, context, manager.clock.now())
        self.manager = manager

    async def start(self, driver: Driver) -> str:
        while not self.may_exist or await driver.runner.blocking(self._existing) is None:
            run = self._create(owned=False)
            try:
                await driver.drive(run, run.commit())
            finally:
                if run.span is not None and run.stored_seq:
                    run.span.end("running")
            if run.halt is None:
                self.manager.wake_workers()
                break
            self.manager.registry.disown(run.state, run.bindings.local_values)
            self.may_exist = True
        return self.run_id

    async def run(self, driver: Driver, check: bool, detach: bool = False) -> Report:
        manager = self.manager
        run = found = await driver.runner.blocking(self._take, partial(abandon, manager)) if self.may_exist else None
        try:
            if isinstance(found, Report):
                return checked(found, None) if check else found
            run = found or self._create(owned=True)
            run.loop = running_loop()
            procedure = drive(run) if found is None else resume(run, manager.dead_workers(run), for_caller=True)
            report = await manager.run_owned(driver, run, procedure, caller=True, detach=detach)
        except AlreadyStarted:  # Another caller created it just now.
            if isinstance(run, LiveRun):
                manager.registry.disown(run.state, run.bindings.local_values)
            self.may_exist = True
            return await self.run(driver, check, detach)
        finally:
            if isinstance(run, LiveRun) and not run.driven:  # An interrupt came before anything would release it.
                await manager.release(driver, run)
        try:
            for name in run.scheduler.paused:
                if (reply := run.replies.get(name)) and reply.exception and not isinstance(reply.exception, Paused):
                    raise reply.exception  # The framework that raised it is waiting to catch it.
            return checked(report, run) if check else report
        finally:
            run.replies.clear()  # Their tracebacks lead back to the run, which only the collector could then free.

    def _create(self, owned: bool) -> LiveRun:
        manager, saga = self.manager, self.saga
        code = manager.registry.code_of_saga(saga, self.run_id)
        run = manager.create(self.run_id, saga, owned, code=code, **self.start_fields())
        manager.registry.adopt_saga(run.state, run.bindings.local_values, saga)
        return run

    def _existing(self) -> tuple[Stored, RunState] | None:
        try:
            stored, state = read_existing(self.manager, self.run_id, self.saga, self.context)
        except RunNotFound:
            if self.refusal is not None:
                raise self.refusal from None
            return None
        self.check_same_input(state)
        return stored, state

    def _take(self) -> LiveRun | Report | None:
        manager, registry = self.manager, self.manager.registry
        if (existing := self._existing()) is None:
            return None
        stored, state = existing
        scheduler = Scheduler(state)
        if status(scheduler) in FINAL:
            return manager.report(scheduler)
        saga = self.saga if state.start.version == self.saga.version else registry.saga_of(state)
        if incompatibility := registry.missing_policy(state) or saga_incompatibility(state, saga, registry.provide):
            raise RunMismatch(f"run {self.run_id!r} cannot go on: {incompatibility}")
        if saga is self.saga:
            registry.adopt_saga(state, registry.local_values_of(state), saga)
        return claim(manager, stored, state)


def abandon(manager: RunManager, taken: object) -> None:
    """Releases a run that was claimed just as its caller was cancelled."""
    if isinstance(taken, LiveRun):
        run_sync(manager.release(manager.sync, taken))


def checked(report: Report, run: LiveRun | None) -> Report:
    if report.status in ("completed", "waiting"):
        return report
    raise failure(report, run)


def failure(report: Report, run: LiveRun | None) -> SagaFailed:
    """Builds a run's error. Its cause is the exception of the step that stopped the run, if this process saw that."""
    error = SagaFailed(report)
    if run is not None:
        stopped = run.state.stopped
        causes = [stopped.cause or ""] if stopped else [todo.step or "" for todo in report.todo]
        error.__cause__ = next((run.replies[name].exception for name in causes if name in run.replies), None)
    return error
