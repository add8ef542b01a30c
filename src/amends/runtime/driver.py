"""Serving the engine's requests. `Driver` holds what the two runners share; they differ only in how they wait."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from amends.definition.job import Caller, Job
from amends.definition.step_job import job_for
from amends.engine.requests import Commit, Invoke, Procedure, Reply, Spawn, Wait
from amends.errors import AmendsError
from amends.runtime.clock import Clock
from amends.runtime.committer import Committer, Ticket
from amends.runtime.flight import Flight
from amends.runtime.live import LiveRun
from amends.runtime.logs import log
from amends.runtime.threads import (
    Bell,
    LoopBell,
    Pool,
    ThreadBell,
    call_awaiting,
    finish,
    on_thread,
    running_loop,
    start_task,
)

T = TypeVar("T")
_GRACE = 0.05  # real seconds for a call that is just ending, before we go on without it


class Driver:
    writes_here: bool

    def __init__(self, committer: Committer, pool: Pool, clock: Clock) -> None:
        self.committer, self.pool, self.clock = committer, pool, clock

    def bell(self) -> Bell:
        raise NotImplementedError

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Runs `work` beside the caller."""
        raise NotImplementedError

    async def blocking(self, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
        """Calls the ledger. `abandon` gets the result if the caller was cancelled before it came."""
        raise NotImplementedError

    async def shielded(self, work: Coroutine[Any, Any, object]) -> None:
        """Finishes `work` for a caller that has been interrupted once already."""
        raise NotImplementedError

    def runs_here(self, job: Job) -> bool:
        raise NotImplementedError

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        raise NotImplementedError

    async def drive(self, run: LiveRun, procedure: Procedure[T]) -> T:
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        while True:
            try:
                while True:  # inside the `try`, so that no interrupt finds a gap between two requests
                    with run.lock:
                        run.now = self.clock.now()
                        request = resume(answer)
                    resume, answer = procedure.send, None
                    if isinstance(request, Invoke):
                        answer = await self.invoke(run, request)
                    elif isinstance(request, Commit):
                        await self.commit(run, request)
                    elif isinstance(request, Wait):
                        await self._wait(run, request)
                    else:
                        assert isinstance(request, Spawn)
                        self.spawn(self.drive(run, request.procedure))
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            except BaseException as error:
                if inspect.getgeneratorstate(procedure) == inspect.GEN_CLOSED:
                    raise
                resume, answer = procedure.throw, error

    async def commit(self, run: LiveRun, request: Commit) -> None:
        ticket = Ticket(run, request.verify, request.release, request.seen)
        self.committer.submit(ticket, here=self.writes_here)
        if not ticket.done:
            bell = ticket.bell = self.bell()
            if not ticket.done:  # it may have been answered before it had a bell
                try:
                    await bell.wait()
                except BaseException:
                    run.unsure |= request.release  # the lease may be on its way out
                    raise
        if ticket.error is not None:
            raise ticket.error

    async def _wait(self, run: LiveRun, request: Wait) -> None:
        if request.until is None:
            await self.until_change(run, request.seen, None)
            return
        if run.detached or len(run.busy) > 1:  # a fake clock would jump before they had any chance
            await self.until_change(run, request.seen, min(_GRACE, max(0.0, request.until - self.clock.now())))
        if run.changes == request.seen:
            await self.until_change(run, request.seen, self.clock.pause(max(0.0, request.until - self.clock.now())))

    async def until_change(self, run: LiveRun, seen: int, timeout: float | None) -> None:
        bell = self.bell()
        ring = bell.ring
        with run.lock:
            if run.changes != seen:
                return
            run.waiters.append(ring)
        try:
            await bell.wait(timeout)
        finally:
            with run.lock:
                if ring in run.waiters:
                    run.waiters.remove(ring)

    async def invoke(self, run: LiveRun, request: Invoke) -> Reply:
        job = job_for(run.bindings, request, run)
        if not job.runs_user_code or self.runs_here(job):
            reply = await self.perform(run, job, partial(self._call_blocking, run, job.timeout))
        else:
            reply = await self._fly(run, job)
        error = reply.exception
        if error is None:
            return reply
        if not isinstance(error, Exception | asyncio.CancelledError):
            if request.late is not None:
                with run.lock:
                    run.now = self.clock.now()
                    request.late(reply)
            raise error
        if request.hook in run.bindings.observers:
            log(logging.WARNING, f"{request.hook} raised", run_id=run.id, error=type(error).__name__)
        return reply

    def perform(self, run: LiveRun, job: Job, caller: Caller) -> Coroutine[Any, Any, Reply]:
        return _traced(run, job, caller) if run.span and job.request.hook == "attempt" else job.run(caller)

    async def _fly(self, run: LiveRun, job: Job) -> Reply:
        """Runs a job elsewhere, and waits for it no longer than its timeout."""
        flight = Flight(run, job, self.bell(), self.committer)
        try:
            if job.is_async:
                flight.start_on(self.loop_for(run), partial(self.perform, run, job, partial(call_awaiting, self.pool)))
            else:
                work = partial(self.perform, run, job, partial(self._call_blocking, run, job.timeout))
                self.pool.submit(partial(copy_context().run, flight.perform_here, work))
            await flight.bell.wait(job.timeout)
            if flight.reply is None and job.is_async:
                flight.bell = self.bell()
                flight.expire()
                if flight.reply is None:
                    await flight.bell.wait(_GRACE)
        except BaseException:
            flight.detach(interrupted=True)
            raise
        return flight.reply or flight.detach(interrupted=False) or job.timed_out(still_running=True)

    async def _call_blocking(
        self, run: LiveRun, timeout: float | None, function: Callable[[], Any], is_async: bool
    ) -> Any:
        value = function()
        if not hasattr(type(value), "__await__"):
            return value
        limited = _within(value, timeout)
        failed, value = asyncio.run_coroutine_threadsafe(limited, self.loop_for(run)).result()
        if failed:
            raise value
        return value


class SyncDriver(Driver):
    """Its coroutines never suspend, so `finish` runs them."""

    writes_here = True

    def bell(self) -> Bell:
        return ThreadBell()

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        self.pool.submit(partial(copy_context().run, finish, work))

    async def blocking(self, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
        return work()

    async def shielded(self, work: Coroutine[Any, Any, object]) -> None:
        await work

    def runs_here(self, job: Job) -> bool:
        return not (job.is_async or job.has_own_timeout)

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        home = run.loop
        return home if home and home.is_running() and home is not running_loop() else self.pool.loop()

    async def until_change(self, run: LiveRun, seen: int, timeout: float | None) -> None:
        if timeout is None and run.changes == seen and running_loop() in run.callers:
            raise AmendsError(
                f"run {run.id!r} must wait for an async call, but this sync code is blocking that call's event loop;"
                " use `async with`, and call sync tools from a thread"
            )
        await super().until_change(run, seen, timeout)


class AsyncDriver(Driver):
    """The loop never waits on the disk, and never runs a sync function."""

    writes_here = False

    def bell(self) -> Bell:
        return LoopBell(asyncio.get_running_loop())

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        start_task(asyncio.get_running_loop(), work)

    async def blocking(self, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
        return await on_thread(self.pool, work, abandon)

    async def shielded(self, work: Coroutine[Any, Any, object]) -> None:
        await asyncio.shield(start_task(asyncio.get_running_loop(), work))

    def runs_here(self, job: Job) -> bool:
        return False

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        home = run.loop
        return running_loop() or (home if home and home.is_running() else self.pool.loop())


async def _traced(run: LiveRun, job: Job, caller: Caller) -> Reply:
    assert run.span is not None
    with run.span.attempt(job.request.step, job.request.kind, job.request.attempt) as span:
        reply = await job.run(caller)
        span.ended(reply.ending)
    return reply


async def _within(awaitable: Awaitable[Any], timeout: float | None) -> tuple[bool, Any]:
    try:
        async with asyncio.timeout(timeout):
            return False, await awaitable
    except BaseException as error:  # an interrupt raised here is the waiting thread's, and must not stop this loop
        return True, error
