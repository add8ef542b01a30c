"""Moving runs that have no live owner: once, or until stopped."""

import logging
import time
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple, Protocol

from amends.core.agenda import Agenda
from amends.core.rules import PATIENCE, REASK_AFTER
from amends.core.verdicts import due, unanswered_lookups, unnoticed
from amends.engine.drive import cut_off, drive, take_over
from amends.engine.requests import Procedure
from amends.errors import LedgerCorrupt, LedgerError, RunBusy, RunClosed, RunNotFound
from amends.ledger.protocol import Summary
from amends.report.model import Report, Todo
from amends.runtime.driver import Driver
from amends.runtime.host import Host
from amends.runtime.live import LiveRun
from amends.runtime.logs import log
from amends.runtime.sagas import abandon
from amends.runtime.threads import Bell, running_loop

_POLL = 0.2  # real seconds between a worker's looks at the ledger
_PAUSE_PER_IDLE_RUN = 0.0003
_LONGEST_POLL = 5.0
_RETRY_BLOCKED = 30.0  # real seconds before a worker tries a run again that it could not move
_RETRY_ERROR = 1.0


class Stop(Protocol):
    def is_set(self) -> bool: ...


def unreadable(summary: Summary, error: Exception) -> Report:
    """The report of a run whose events cannot be trusted, from its row in the index."""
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


def _has_live_owner(host: Host, summary: Summary) -> bool:
    owner = summary.owner
    return owner is not None and (summary.lease_until or 0) > host.clock.now() and not host.leases.is_dead(owner)


def _candidates(host: Host, within: float) -> list[Summary]:
    host.check_open()
    found = host.ledger.due(host.clock.now() + within, notices=host.settings.has_on_attention)
    return [summary for summary in found if not _has_live_owner(host, summary)]


def _take(host: Host, run_id: str, ask_again: bool) -> LiveRun | Report | None:
    """The run, claimed; or a report of why it cannot be moved; or None if it has an owner or nothing to do."""
    try:
        stored = host.read(run_id)
        if _has_live_owner(host, stored.summary):
            return None
        try:
            state = host.state_of(stored)
        except Exception as error:
            log(logging.ERROR, "run cannot be read", run_id=run_id, error=type(error).__name__)
            return unreadable(stored.summary, error)
        agenda = Agenda(state)
        time = due(agenda)
        wanted = stored.summary.owner or agenda.current().moving or (time is not None and time <= host.clock.now())
        notice = host.settings.has_on_attention and unnoticed(agenda)
        if not (wanted or notice or (ask_again and unanswered_lookups(agenda))):
            return None
        if obstacle := host.registry.obstacle(state, host.registry.memory_of(state)):
            log(logging.WARNING, "run lacks its definition", run_id=run_id)
            return host.report(agenda, obstacle)
        return host.claim(stored, state)
    except (RunBusy, RunNotFound):
        return None


def _recovery(run: LiveRun, dead: set[str], patience: float, ask_again: bool) -> Procedure[None]:
    yield from take_over(run, dead)
    if run.state.phase == "open":
        cut_off(run, "its process stopped")
    yield from drive(run, patience, ask_again=ask_again)


async def _move(host: Host, driver: Driver, run: LiveRun, patience: float, ask_again: bool) -> Report | None:
    run.loop = running_loop()
    try:
        return await host.hold(driver, run, _recovery(run, host.dead_workers(run), patience, ask_again))
    except (RunBusy, RunClosed):
        return None


async def recover(host: Host, driver: Driver) -> list[Report]:
    """The first pass never waits, so that the short waits of many runs pass together."""
    reports: dict[str, Report] = {}
    summaries = await driver.blocking(partial(_candidates, host, REASK_AFTER))
    for patience in (0.0, PATIENCE):
        unfinished = []
        for summary in summaries:
            run_id, first = summary.run_id, not patience
            try:
                found = await driver.blocking(partial(_take, host, run_id, first), partial(abandon, host))
                report = await _move(host, driver, found, patience, first) if isinstance(found, LiveRun) else found
            except Exception as error:
                if isinstance(error, LedgerError) and not isinstance(error, LedgerCorrupt):
                    raise  # the store itself is in trouble, not this run
                log(logging.ERROR, "run could not be moved", run_id=run_id, error=type(error).__name__)
                found = report = unreadable(summary, error)
            if report is not None:
                reports[run_id] = report
                if isinstance(found, LiveRun) and report.status in ("running", "compensating"):
                    unfinished.append(summary)
        summaries = unfinished
    return list(reports.values())


class _Rest(NamedTuple):
    """A worker leaves a run alone until it changes, or until either time has come."""

    seq: int
    real: float
    clock: float


class Worker:
    def __init__(self, host: Host, driver: Driver, stop: Stop | None, concurrency: int) -> None:
        self.host, self.driver, self.stop, self.concurrency = host, driver, stop, concurrency
        self.active: dict[str, LiveRun | None] = {}
        self.resting: dict[str, _Rest] = {}
        self.signal: BaseException | None = None
        self.leaving = False
        self.next_look = 0.0
        self.bell: Bell = driver.bell()

    def wake(self) -> None:
        self.next_look = 0.0
        self.bell.ring()

    @property
    def stopping(self) -> bool:
        return self.leaving or self.host.closed or (self.stop is not None and self.stop.is_set())

    async def work(self) -> None:
        host = self.host
        host.check_open()
        unwatch = await self.driver.blocking(partial(host.ledger.watch, self.wake), lambda unwatch: unwatch())
        host.workers.append(self.wake)
        try:
            while not self.stopping:
                bell = self.bell = self.driver.bell()
                if time.monotonic() < self.next_look or not await self._start_what_is_due():
                    await bell.wait(_POLL)
        finally:
            self.leaving = True
            host.workers.remove(self.wake)
            unwatch()
            for run in list(self.active.values()):
                if run is not None:
                    self._halt(run)
        await self._until_fewer_than(1)
        if self.signal is not None:
            raise self.signal

    def _halt(self, run: LiveRun) -> None:
        with run.lock:
            run.stop(RunClosed(f"the worker stopped, and let go of run {run.id!r}"))

    async def _until_fewer_than(self, most: int) -> None:
        while True:
            self.bell = self.driver.bell()
            if len(self.active) < most or (self.stopping and not self.leaving):
                return
            await self.bell.wait(_POLL)

    async def _start_what_is_due(self) -> bool:
        try:
            summaries = await self.driver.blocking(partial(_candidates, self.host, PATIENCE))
        except LedgerError as error:
            log(logging.ERROR, "the ledger cannot be read", error=type(error).__name__)
            return False
        listed = {summary.run_id for summary in summaries}
        for run_id in [run_id for run_id in list(self.resting) if run_id not in listed]:
            self.resting.pop(run_id, None)
        wanted = [summary for summary in summaries if summary.run_id not in self.active and not self._rests(summary)]
        if not wanted:  # a pile of runs that this worker cannot move is not worth listing five times a second
            self.next_look = time.monotonic() + min(len(summaries) * _PAUSE_PER_IDLE_RUN, _LONGEST_POLL)
        for summary in wanted:
            await self._until_fewer_than(self.concurrency)
            if self.stopping:
                break
            self.active[summary.run_id] = None
            self.driver.spawn(self._move(summary))
        return bool(wanted)

    def _rests(self, summary: Summary) -> bool:
        rest = self.resting.get(summary.run_id)
        return (
            rest is not None
            and rest.seq == summary.seq
            and time.monotonic() < rest.real
            and self.host.clock.now() < rest.clock
        )

    async def _move(self, summary: Summary) -> None:
        host, run_id = self.host, summary.run_id
        seq, pause, until = summary.seq, _RETRY_BLOCKED, float("inf")
        try:
            found = await self.driver.blocking(partial(_take, host, run_id, False), partial(abandon, host))
            if isinstance(found, LiveRun):
                self.active[run_id] = found
                if self.stopping:
                    self._halt(found)
                found = await _move(host, self.driver, found, PATIENCE, False)
            if found is None:
                pause = _RETRY_ERROR
            else:
                seq = found.revision
            next_due = found.due_at.timestamp() if found and found.due_at else summary.due
            if next_due is not None and next_due > host.clock.now():
                until = next_due
        except Exception as error:
            log(logging.ERROR, "run could not be moved", run_id=run_id, error=type(error).__name__)
            pause = _RETRY_ERROR
        except BaseException as signal:
            self.signal, self.leaving = signal, True
        finally:
            self.resting[run_id] = _Rest(seq, time.monotonic() + pause, until)
            del self.active[run_id]
            self.wake()
