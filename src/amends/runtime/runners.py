"""The part of a driver that differs between sync and async code: how it calls, spawns and waits."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol, TypeVar

from amends.core.spec import DEFAULT_TIMEOUT
from amends.engine.requests import Reply, Wait
from amends.errors import AmendsError
from amends.execute.invocation import Caller, Invocation
from amends.runtime.background import GRACE, BackgroundCall
from amends.runtime.clock import Clock, SystemClock
from amends.runtime.live import LiveRun
from amends.runtime.pool import Pool, Task
from amends.runtime.threads import on_thread, run_sync, running_loop, shielded, start_task
from amends.runtime.waiting import LoopWaiter, ThreadWaiter, Waiter

T = TypeVar("T")
_NO_THREAD_PAUSE = 0.1


class Runner(Protocol):
    """What a `Driver` needs in order to serve the engine's requests."""

    writes_here: bool  # A commit is written on the thread that asks for it.
    recovers_concurrently: bool  # Recovery may spawn several runs at once.

    def runs_here(self, invocation: Invocation, unattended: bool) -> bool:
        """Tells whether the driver's own thread makes the call. An `unattended` run has no caller to notice a hang."""

    def perform(self, run: LiveRun, invocation: Invocation, caller: Caller) -> Coroutine[Any, Any, Reply]:
        """Runs an invocation, which calls each of the user's functions through `caller`."""

    async def start_on_thread(self, call: BackgroundCall, invocation: Invocation, task: Task) -> None:
        """Returns once a thread has the call, or once the call has been withdrawn for want of one."""

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        """Returns the event loop for the run's async functions."""

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        """Runs `work` beside the caller."""

    def waiter(self) -> Waiter:
        """Returns a waiter that this runner's coroutines can await."""

    async def wait(self, run: LiveRun, request: Wait) -> None:
        """Sleeps until the run changes, or until the request's time comes on the orchestrator's clock."""

    async def until_change(self, run: LiveRun, seen: int, timeout: float | None) -> bool:
        """Waits until `run.changes` differs from `seen`. Returns False if `timeout` real seconds passed first."""

    async def blocking(self, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
        """Calls the ledger. `abandon` gets the result if the caller was cancelled before it came."""

    async def shielded(self, work: Coroutine[Any, Any, object]) -> None:
        """Finishes `work` for a caller that has been interrupted once already."""


MakeRunners = Callable[[Pool, Clock], tuple[Runner, Runner]]  # It returns a sync runner and an async one.


def standard_runners(pool: Pool, clock: Clock) -> tuple[Runner, Runner]:
    return SyncRunner(pool, clock), AsyncRunner(pool, clock)


class _Standard(ABC):
    """Holds what the sync and async runners share."""

    recovers_concurrently = True

    def __init__(self, pool: Pool, clock: Clock) -> None:
        self.pool, self.clock = pool, clock

    @abstractmethod
    def waiter(self) -> Waiter: ...

    def perform(self, run: LiveRun, invocation: Invocation, caller: Caller) -> Coroutine[Any, Any, Reply]:
        return (
            _traced(run, invocation, caller)
            if run.span and invocation.request.hook == "attempt"
            else invocation.run(caller)
        )

    async def wait(self, run: LiveRun, request: Wait) -> None:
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

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        """Returns the orchestrator's loop, waiting for as long as the system has no thread to run it on."""
        while True:
            try:
                return self.pool.loop()
            except RuntimeError:
                if not threading.main_thread().is_alive():  # The interpreter is exiting, so none will come.
                    raise
                time.sleep(_NO_THREAD_PAUSE)


class SyncRunner(_Standard):
    """Blocks its thread and never suspends, so `run_sync` can run it. Work that gets no thread runs on the caller's."""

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

    def runs_here(self, invocation: Invocation, unattended: bool) -> bool:
        return not (
            invocation.is_async or invocation.has_own_timeout or (unattended and invocation.timeout is not None)
        )

    async def start_on_thread(self, call: BackgroundCall, invocation: Invocation, task: Task) -> None:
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


class AsyncRunner(_Standard):
    """Runs on the caller's event loop, and never makes that loop wait on the disk or run a sync function."""

    writes_here = False

    def waiter(self) -> Waiter:
        return LoopWaiter(asyncio.get_running_loop())

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        start_task(asyncio.get_running_loop(), work)

    async def blocking(self, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
        return await on_thread(self.pool, work, "read", abandon)

    async def shielded(self, work: Coroutine[Any, Any, object]) -> None:
        await shielded(work)

    def runs_here(self, invocation: Invocation, unattended: bool) -> bool:
        return False

    async def start_on_thread(self, call: BackgroundCall, invocation: Invocation, task: Task) -> None:
        """Finds a thread within part of the attempt's timeout, because the attempt's deadline is already recorded.

        After a third of the timeout, the call gets a thread beyond the pool's bound. If the system has given none by
        half, the attempt is withdrawn, and the run makes another.
        """
        timeout = invocation.timeout or DEFAULT_TIMEOUT
        if self.pool.submit(task, "call") or await call.until_begun(self.waiter(), timeout / 3):
            return
        self.pool.submit(task)
        if not await call.until_begun(self.waiter(), None if invocation.request.late is None else timeout / 6):
            call.withdraw()

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        home = run.loop
        return running_loop() or (home if home and home.is_running() else self._own_loop())


async def _traced(run: LiveRun, invocation: Invocation, caller: Caller) -> Reply:
    assert run.span is not None
    with run.span.attempt(invocation.request.step, invocation.request.kind, invocation.request.attempt) as span:
        reply = await invocation.run(caller)
        span.ended(reply.ending)
    return reply
