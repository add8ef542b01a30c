"""Serving the engine's requests. `Driver` holds what the two runners share; they differ only in how they wait."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar

from amends.core.rules import DEFAULT_TIMEOUT
from amends.definition.job import Caller, Job
from amends.definition.step_job import job_for
from amends.engine.requests import Commit, Invoke, Procedure, Reply, Spawn, Wait
from amends.errors import AmendsError
from amends.runtime.background import GRACE, BackgroundCall, contain_exit
from amends.runtime.clock import Clock, SystemClock
from amends.runtime.committer import CommitRequest, Committer
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.pool import Pool, Task
from amends.runtime.threads import call_awaiting, on_thread, run_sync, running_loop, shielded, start_task
from amends.runtime.waiting import LoopWaiter, ThreadWaiter, Waiter

T = TypeVar("T")
_NO_THREAD_PAUSE = 0.1


class Driver:
    writes_here: bool
    moves_runs_together = True
    enforces_default_timeout = False  # It matters only where a sync function could run on the driver's own thread.

    def __init__(self, committer: Committer, pool: Pool, clock: Clock) -> None:
        self.committer, self.pool, self.clock = committer, pool, clock

    def unattended(self) -> Self:
        """Returns this driver for runs that have no caller, where nobody would notice a call that hangs."""
        driver = copy(self)
        driver.enforces_default_timeout = True
        return driver

    def waiter(self) -> Waiter:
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

    async def start_on_thread(self, call: BackgroundCall, job: Job, task: Task) -> None:
        """Returns once a thread has the call, or once the call has been withdrawn for want of one."""
        raise NotImplementedError

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        raise NotImplementedError

    async def drive(self, run: LiveRun, procedure: Procedure[T]) -> T:
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        while True:
            try:
                while True:  # This is inside the `try`, so that no interrupt finds a gap between two requests.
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
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    run.unsure = True  # A signal may have struck halfway through a change, so rebuild the state.
                if inspect.getgeneratorstate(procedure) == inspect.GEN_CLOSED:
                    raise
                resume, answer = procedure.throw, error

    async def commit(self, run: LiveRun, commit: Commit) -> None:
        request = CommitRequest(run, commit.verify, commit.release, commit.seen)
        self.committer.submit(request, here=self.writes_here)
        if not request.done:
            waiter = request.waiter = self.waiter()
            if not request.done:  # It may have been answered before it had a waiter.
                try:
                    await waiter.wait()
                except BaseException:
                    run.unsure |= commit.release  # The lease may be on its way out.
                    raise
        if request.error is not None:
            raise request.error

    async def _wait(self, run: LiveRun, request: Wait) -> None:
        until, clock = request.until, self.clock
        if until is None:
            await self.until_change(run, request.seen, None)
            return
        if run.detached or len(run.busy) > 1:  # A fake clock would jump before those calls had any chance.
            await self.until_change(run, request.seen, min(GRACE, max(0.0, until - clock.now())))
        if run.changes == request.seen:
            changed = await self.until_change(run, request.seen, clock.pause(max(0.0, until - clock.now())))
            if not changed and isinstance(clock, SystemClock):
                clock.waited_until(until)

    async def until_change(self, run: LiveRun, seen: int, timeout: float | None) -> bool:
        """Waits until `run.changes` differs from `seen`. Returns False if the time ran out first."""
        waiter = self.waiter()
        wake = waiter.wake
        with run.lock:
            if not run.watch(seen, wake):
                return True
        try:
            return await waiter.wait(timeout)
        finally:
            with run.lock:
                run.unwatch(wake)

    async def invoke(self, run: LiveRun, request: Invoke) -> Reply:
        job = job_for(run.bindings, request, run)
        if not job.runs_user_code or self.runs_here(job):
            reply = await self.perform(run, job, partial(self._call_blocking, run, job.timeout))
            if reply.exception is not None:
                contain_exit(reply)
        else:
            reply = await self._call_in_background(run, job)
        if reply.exception is None:
            return reply
        error = reply.exception
        if not isinstance(error, Exception | asyncio.CancelledError):
            if request.late is not None:
                with run.lock:
                    run.deliver(request, reply, self.clock.now())
            raise error
        if request.hook in run.bindings.observers:
            get_logger(run_id=run.id).warning(f"{request.hook} raised", error=type(error).__name__)
        return reply

    def perform(self, run: LiveRun, job: Job, caller: Caller) -> Coroutine[Any, Any, Reply]:
        return _traced(run, job, caller) if run.span and job.request.hook == "attempt" else job.run(caller)

    async def _call_in_background(self, run: LiveRun, job: Job) -> Reply:
        """Runs a job on another thread or task, and waits for it no longer than its timeout."""
        call = BackgroundCall(run, job, self.waiter(), self._commit_later)
        try:
            if job.is_async:
                call.start_on(self.loop_for(run), partial(self.perform, run, job, partial(call_awaiting, self.pool)))
            else:
                work = partial(self.perform, run, job, partial(self._call_blocking, run, job.timeout))
                await self.start_on_thread(call, job, partial(call.run_here, copy_context(), work))
            return call.reply or await call.within_timeout(self.waiter)
        except BaseException:
            call.detach(interrupted=True)
            raise

    def _commit_later(self, run: LiveRun) -> None:
        self.committer.submit(CommitRequest(run))

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        """Returns the orchestrator's loop, waiting for as long as the system has no thread to run it on."""
        while True:
            try:
                return self.pool.loop()
            except RuntimeError:
                if not threading.main_thread().is_alive():  # The interpreter is exiting, so none will come.
                    raise
                time.sleep(_NO_THREAD_PAUSE)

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
    """Its coroutines never suspend, so `run_sync` runs them. It does itself whatever it can get no thread for."""

    writes_here = True

    def waiter(self) -> Waiter:
        return ThreadWaiter()

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task: Task = partial(copy_context().run, run_sync, work)
        if not self.pool.try_submit(task):
            task()

    async def blocking(self, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
        return work()

    async def shielded(self, work: Coroutine[Any, Any, object]) -> None:
        await work

    def runs_here(self, job: Job) -> bool:
        return not (job.is_async or job.has_own_timeout or (self.enforces_default_timeout and job.timeout is not None))

    async def start_on_thread(self, call: BackgroundCall, job: Job, task: Task) -> None:
        if not self.pool.try_submit(task):
            task()

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        home = run.loop
        return home if home and home.is_running() and home is not running_loop() else self._own_loop()

    async def until_change(self, run: LiveRun, seen: int, timeout: float | None) -> bool:
        if timeout is None and run.changes == seen and running_loop() in run.callers:
            raise AmendsError(
                f"run {run.id!r} must wait for an async call, but this sync code is blocking that call's event loop;"
                " use `async with`, and call sync tools from a thread"
            )
        return await super().until_change(run, seen, timeout)


class AsyncDriver(Driver):
    """The loop never waits on the disk, and never runs a sync function."""

    writes_here = False

    def waiter(self) -> Waiter:
        return LoopWaiter(asyncio.get_running_loop())

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        start_task(asyncio.get_running_loop(), work)

    async def blocking(self, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
        return await on_thread(self.pool, work, "read", abandon)

    async def shielded(self, work: Coroutine[Any, Any, object]) -> None:
        await shielded(work)

    def runs_here(self, job: Job) -> bool:
        return False

    async def start_on_thread(self, call: BackgroundCall, job: Job, task: Task) -> None:
        """An attempt's deadline is already recorded, so waiting for a thread may use up only part of its timeout.

        After a third, the call gets a thread beyond the pool's bound. If the system has given none by half, the attempt
        is withdrawn, and the run makes another.
        """
        timeout = job.timeout or DEFAULT_TIMEOUT
        if self.pool.submit(task, "call") or await call.until_begun(self.waiter(), timeout / 3):
            return
        self.pool.submit(task)
        if not await call.until_begun(self.waiter(), None if job.request.late is None else timeout / 6):
            call.withdraw()

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        home = run.loop
        return running_loop() or (home if home and home.is_running() else self._own_loop())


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
    except BaseException as error:  # An interrupt raised here is the waiting thread's, and must not stop this loop.
        return True, error
