"""Advancing the runs that have no live owner: once for `recover`, or until stopped for `work`."""

import asyncio
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, Protocol

from amends.core.scheduler import Scheduler
from amends.core.spec import PATIENCE, REASK_AFTER
from amends.core.status import due, unanswered_lookups, unnoticed
from amends.define.function import is_async
from amends.engine.resume import resume
from amends.errors import LedgerCorrupt, LedgerError, RunBusy, RunClosed, RunNotFound
from amends.ledger.protocol import Summary
from amends.report.model import Report, Todo
from amends.runtime.blocking import claim, report_without_blocking, unless_blocked
from amends.runtime.clock import monotonic
from amends.runtime.driver import Driver
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.manager import RunManager
from amends.runtime.sagas import abandon
from amends.runtime.threads import running_loop

_POLL = 0.2  # The real seconds between a worker's looks at the ledger.
_PAUSE_PER_IDLE_RUN = 0.0003
_LONGEST_POLL = 5.0
_RETRY_BLOCKED = 30.0  # The real seconds before a worker tries again a run that it could not advance.
_RETRY_ERROR = 1.0
_RECOVER_AT_ONCE = 32
_STALLED_AFTER = 1.0  # If no active run ends for this many real seconds, `recover` takes as many runs again.


class Stop(Protocol):
    def is_set(self) -> bool: ...


def unreadable(summary: Summary, error: Exception) -> Report:
    """Reports on a run whose events cannot be trusted, from its row in the index."""
    fix = " Nothing is done with it; restore the ledger from a backup." if isinstance(error, LedgerCorrupt) else ""
    return Report(
        run_id=summary.run_id,
        saga=summary.saga,
        status="needs_attention",
        started_at=datetime.fromtimestamp(summary.started_at, UTC),
        updated_at=datetime.fromtimestamp(summary.updated_at, UTC),
        revision=summary.seq,
        todo=[Todo(reason="corrupt" if fix else "unreadable", text=f"{type(error).__name__}: {error}.{fix}")],
    )


def _candidates(manager: RunManager, within: float) -> list[Summary]:
    manager.check_open()
    manager.releases.flush()
    found = manager.ledger.due(manager.clock.now() + within, notices=manager.settings.has_on_attention)
    return [summary for summary in found if not manager.has_live_owner(summary)]


def _take(manager: RunManager, run_id: str, ask_again: bool) -> LiveRun | Report | None:
    """Claims a run. Returns a report if it cannot be advanced, and None if it has an owner or nothing to do."""
    try:
        stored = manager.read(run_id)
        if manager.has_live_owner(stored.summary):
            return None
        try:
            state = manager.state_of(stored)
        except Exception as error:
            get_logger(run_id=run_id).error("run cannot be read", error=type(error).__name__)
            return unreadable(stored.summary, error)
        scheduler = Scheduler(state)
        time = due(scheduler)
        wanted = stored.summary.owner or scheduler.current().ready or (time is not None and time <= manager.clock.now())
        notice = manager.settings.has_on_attention and unnoticed(scheduler)
        if not (wanted or notice or state.blocked or (ask_again and unanswered_lookups(scheduler))):
            return None
        return report_without_blocking(manager, scheduler, bool(wanted)) or claim(manager, stored, state)
    except (RunBusy, RunNotFound):
        return None


class _Recoverer:
    """Advances runs side by side, each on a thread or task of its own."""

    def __init__(self, manager: RunManager, driver: Driver) -> None:
        self.manager, self.driver = manager, driver.unattended()
        self.observers = manager.observers
        self.active: dict[str, LiveRun | None] = {}  # The value is None while the run is being claimed.
        self.error: BaseException | None = None  # It is raised once the other runs have been released.
        self.leaving = False
        self.waiter = driver.runner.waiter()

    @property
    def stopping(self) -> bool:
        return self.leaving or self.manager.closed

    async def advance(self, run_id: str, patience: float, ask_again: bool) -> tuple[Report | None, bool]:
        """Returns the run's report, unless it has an owner or nothing to do, and whether the run could be claimed."""
        manager = self.manager
        run = await self.driver.runner.blocking(partial(_take, manager, run_id, ask_again), partial(abandon, manager))
        try:
            if not isinstance(run, LiveRun):
                return run, False
            self.active[run_id] = run
            run.loop, run.bindings.observers = running_loop(), self.observers
            if self.stopping:
                _halt(run)
            procedure = resume(run, manager.dead_workers(run), for_caller=False, patience=patience, ask_again=ask_again)
            return await manager.run_owned(self.driver, run, unless_blocked(manager.registry, run, procedure)), True
        except (RunBusy, RunClosed):
            return None, True
        finally:
            if isinstance(run, LiveRun) and not run.driven:  # An interrupt came before anything would release it.
                await manager.release(self.driver, run)

    async def until_fewer_than(self, most: int, timeout: float) -> bool:
        """Waits once for a run to end, unless fewer than `most` are active. Returns False if the time ran out."""
        waiter = self.waiter = self.driver.runner.waiter()
        return len(self.active) < most or await waiter.wait(timeout)

    async def until_idle(self) -> None:
        while self.active:
            await self.until_fewer_than(1, _POLL)
        if self.error is not None:
            raise self.error

    def leave(self) -> None:
        """Lets the calls in flight end, and makes no further one."""
        self.leaving = True
        for run in list(self.active.values()):
            if run is not None:
                _halt(run)


def _halt(run: LiveRun) -> None:
    with run.lock:
        run.stop(RunClosed(f"the worker stopped, and let go of run {run.id!r}"))


async def recover(manager: RunManager, driver: Driver) -> list[Report]:
    return await _Recovery(manager, driver).recover()


class _Recovery(_Recoverer):
    """One call of `recover`."""

    def __init__(self, manager: RunManager, driver: Driver) -> None:
        super().__init__(manager, driver)
        self.reports: dict[str, Report] = {}
        self.unfinished: set[str] = set()
        if "approver" in manager.observers:
            self.observers = {**manager.observers, "approver": _one_at_a_time(manager.observers["approver"])}

    async def recover(self) -> list[Report]:
        """Advances the due runs in two passes. The first never waits, so that the runs' short waits overlap."""
        summaries = await self.driver.runner.blocking(partial(_candidates, self.manager, REASK_AFTER))
        try:
            await self._advance_all(summaries, 0.0)
            await self._advance_all([each for each in summaries if each.run_id in self.unfinished], PATIENCE)
        finally:
            self.leave()
        return [self.reports[each.run_id] for each in summaries if each.run_id in self.reports]

    async def _advance_all(self, summaries: list[Summary], patience: float) -> None:
        most = _RECOVER_AT_ONCE
        for summary in summaries:
            while len(self.active) >= most:
                if not await self.until_fewer_than(most, _STALLED_AFTER):
                    most += _RECOVER_AT_ONCE
            if self.leaving:
                break
            self.active[summary.run_id] = None
            if len(summaries) > 1 and self.driver.runner.recovers_concurrently:
                self.driver.runner.spawn(self._advance_one(summary, patience))
            else:
                await self._advance_one(summary, patience)
        await self.until_idle()

    async def _advance_one(self, summary: Summary, patience: float) -> None:
        run_id = summary.run_id
        try:
            report, claimed = await self.advance(run_id, patience, ask_again=not patience)
            if report is not None:
                self.reports[run_id] = report
                if claimed and report.status in ("running", "compensating"):
                    self.unfinished.add(run_id)
        except BaseException as error:
            is_outage = isinstance(error, LedgerError) and not isinstance(error, LedgerCorrupt)
            if is_outage or not isinstance(error, Exception):
                self.error = self.error or error
                self.leave()
            else:
                get_logger(run_id=run_id).error("run could not be moved", error=type(error).__name__)
                self.reports[run_id] = unreadable(summary, error)
        finally:
            del self.active[run_id]
            self.waiter.wake()


def _one_at_a_time(approver: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Keeps the questions of several runs apart, because the approver may be a person at one prompt."""
    lock, async_lock = threading.Lock(), asyncio.Lock()

    def ask(approval: Any) -> Any:
        with lock:
            return approver(approval)

    async def aask(approval: Any) -> Any:
        async with async_lock:
            return await approver(approval)

    return aask if is_async(approver) else ask


class _Backoff(NamedTuple):
    """Makes a worker leave a run alone until it changes, or until the real time or the clock's time has come."""

    seq: int
    real: float
    clock: float


class Worker(_Recoverer):
    """One call of `work`, which polls the ledger and advances each run that is due."""

    def __init__(self, manager: RunManager, driver: Driver, stop: Stop | None, concurrency: int) -> None:
        super().__init__(manager, driver)
        self.stop, self.concurrency = stop, concurrency
        self.backoffs: dict[str, _Backoff] = {}
        self.next_look = 0.0

    def wake(self) -> None:
        self.next_look = 0.0
        self.waiter.wake()

    @property
    def stopping(self) -> bool:
        return super().stopping or (self.stop is not None and self.stop.is_set())

    async def work(self) -> None:
        manager = self.manager
        manager.check_open()
        unwatch = await self.driver.runner.blocking(partial(manager.ledger.watch, self.wake), lambda unwatch: unwatch())
        manager.workers.append(self.wake)
        try:
            while not self.stopping:
                waiter = self.waiter = self.driver.runner.waiter()
                if monotonic() < self.next_look or not await self._start_what_is_due():
                    await waiter.wait(_POLL)
        finally:
            self.leave()
            manager.workers.remove(self.wake)
            unwatch()
        await self.until_idle()

    async def _start_what_is_due(self) -> bool:
        try:
            summaries = await self.driver.runner.blocking(partial(_candidates, self.manager, PATIENCE))
        except LedgerError as error:
            get_logger().error("the ledger cannot be read", error=type(error).__name__)
            return False
        listed = {summary.run_id for summary in summaries}
        for run_id in [run_id for run_id in list(self.backoffs) if run_id not in listed]:
            self.backoffs.pop(run_id, None)
        wanted = [
            summary for summary in summaries if summary.run_id not in self.active and not self._is_backing_off(summary)
        ]
        if not wanted:  # Runs that this worker cannot advance are not worth listing five times a second.
            self.next_look = monotonic() + min(len(summaries) * _PAUSE_PER_IDLE_RUN, _LONGEST_POLL)
        for summary in wanted:
            while len(self.active) >= self.concurrency and not self.stopping:
                await self.until_fewer_than(self.concurrency, _POLL)
            if self.stopping:
                break
            self.active[summary.run_id] = None
            self.driver.runner.spawn(self._advance_one(summary))
        return bool(wanted)

    def _is_backing_off(self, summary: Summary) -> bool:
        backoff = self.backoffs.get(summary.run_id)
        return (
            backoff is not None
            and backoff.seq == summary.seq
            and monotonic() < backoff.real
            and self.manager.clock.now() < backoff.clock
        )

    async def _advance_one(self, summary: Summary) -> None:
        manager, run_id = self.manager, summary.run_id
        seq, pause, until = summary.seq, _RETRY_BLOCKED, float("inf")
        try:
            found, _ = await self.advance(run_id, PATIENCE, ask_again=False)
            if found is None:
                pause = _RETRY_ERROR
            else:
                seq = found.revision
            next_due = found.due_at.timestamp() if found and found.due_at else summary.due
            if next_due is not None and next_due > manager.clock.now():
                until = next_due
        except Exception as error:
            get_logger(run_id=run_id).error("run could not be moved", error=type(error).__name__)
            pause = _RETRY_ERROR
        except BaseException as signal:
            self.error, self.leaving = signal, True
        finally:
            self.backoffs[run_id] = _Backoff(seq, monotonic() + pause, until)
            del self.active[run_id]
            self.wake()
