"""The one loop that serves the engine's requests. Its `Runner` supplies what differs between sync and async code."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any, Self, TypeVar

from amends.engine.requests import Commit, Invoke, Procedure, Reply, Spawn, Wait
from amends.execute.invocation import Invocation
from amends.execute.step_invocation import invocation_for
from amends.runtime.background import BackgroundCall, contain_exit
from amends.runtime.clock import Clock
from amends.runtime.committer import CommitRequest, Committer
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.pool import Pool
from amends.runtime.runners import Runner
from amends.runtime.threads import call_awaiting

T = TypeVar("T")


class Driver:
    """Keeps the contract that `amends.engine.run` states, for the runs of one orchestrator."""

    _unattended = False

    def __init__(self, runner: Runner, committer: Committer, pool: Pool, clock: Clock) -> None:
        self.runner, self.committer, self.pool, self.clock = runner, committer, pool, clock

    def unattended(self) -> Self:
        """Returns this driver for runs that have no caller, where nobody would notice a call that hangs."""
        driver = copy(self)
        driver._unattended = True
        return driver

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
                        await self.runner.wait(run, request)
                    else:
                        assert isinstance(request, Spawn)
                        self.runner.spawn(self.drive(run, request.procedure))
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
        self.committer.submit(request, here=self.runner.writes_here)
        if not request.done:
            waiter = request.waiter = self.runner.waiter()
            if not request.done:  # It may have been answered before it had a waiter.
                try:
                    await waiter.wait()
                except BaseException:
                    run.unsure |= commit.release  # The lease may be on its way out.
                    raise
        if request.error is not None:
            raise request.error

    async def invoke(self, run: LiveRun, request: Invoke) -> Reply:
        invocation = invocation_for(run.bindings, request, run)
        if not invocation.runs_user_code or self.runner.runs_here(invocation, self._unattended):
            reply = await self.runner.perform(run, invocation, partial(self._call_blocking, run, invocation.timeout))
            if reply.exception is not None:
                contain_exit(reply)
        else:
            reply = await self._call_in_background(run, invocation)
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

    async def _call_in_background(self, run: LiveRun, invocation: Invocation) -> Reply:
        """Runs an invocation on another thread or task, and waits for it no longer than its timeout."""
        call = BackgroundCall(run, invocation, self.runner.waiter(), self._commit_later)
        try:
            if invocation.is_async:
                work = partial(self.runner.perform, run, invocation, partial(call_awaiting, self.pool))
                call.start_on(self.runner.loop_for(run), work)
            else:
                work = partial(
                    self.runner.perform, run, invocation, partial(self._call_blocking, run, invocation.timeout)
                )
                await self.runner.start_on_thread(call, invocation, partial(call.run_here, copy_context(), work))
            return call.reply or await call.within_timeout(self.runner.waiter)
        except BaseException:
            call.detach(interrupted=True)
            raise

    def _commit_later(self, run: LiveRun) -> None:
        self.committer.submit(CommitRequest(run))

    async def _call_blocking(
        self, run: LiveRun, timeout: float | None, function: Callable[[], Any], is_async: bool
    ) -> Any:
        value = function()
        if not hasattr(type(value), "__await__"):
            return value
        limited = _within(value, timeout)
        failed, value = asyncio.run_coroutine_threadsafe(limited, self.runner.loop_for(run)).result()
        if failed:
            raise value
        return value


async def _within(awaitable: Awaitable[Any], timeout: float | None) -> tuple[bool, Any]:
    try:
        async with asyncio.timeout(timeout):
            return False, await awaitable
    except BaseException as error:  # An interrupt raised here is the waiting thread's, and must not stop this loop.
        return True, error
