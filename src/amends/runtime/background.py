"""A call of a user's function that runs on another thread or task than the one that waits for it.

Every driver's timeouts, cancellations and late results are handled here.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any

from amends.core.spec import DEFAULT_TIMEOUT
from amends.engine.requests import Reply
from amends.execute.invocation import Invocation
from amends.runtime.clock import monotonic
from amends.runtime.live import LiveRun
from amends.runtime.pool import on_our_thread
from amends.runtime.threads import ExitCalled, run_sync, running_loop
from amends.runtime.waiting import Waiter, call_later, call_on

GRACE = 0.05  # A call that is just ending gets this many real seconds, before the run goes on without it.
_LATEST_START = 1.0
_pending: set["BackgroundCall"] = set()  # A loop holds its tasks only weakly.


def contain_exit(reply: Reply) -> None:
    """Makes a `SystemExit` an ordinary error if it came on one of our threads, where only the step can raise it."""
    if isinstance(reply.exception, SystemExit) and on_our_thread():
        reply.exception = ExitCalled(reply.exception)


class BackgroundCall:
    """One call on another thread or task. If its waiter has left, the call records its outcome and calls `commit`."""

    reply: Reply | None = None
    begun = False
    _detached = _timed_out = False
    _task: asyncio.Task[None] | None = None
    _loop: asyncio.AbstractEventLoop | None = None
    _on_begin: Waiter | None = None

    def __init__(self, run: LiveRun, invocation: Invocation, waiter: Waiter, commit: Callable[[LiveRun], None]) -> None:
        self._run, self._invocation, self.waiter, self._commit = run, invocation, waiter, commit
        self._cancellable = (
            invocation.is_async and invocation.request.hook == "attempt" and invocation.request.kind == "action"
        )
        self._created_at = monotonic()

    def _begin(self) -> bool:
        """Returns False if the call is withdrawn, or if another thread has begun it."""
        with self._run.lock:
            if self.begun or self.reply is not None:
                return False
            self.begun = True
        invocation, waited = self._invocation, monotonic() - self._created_at
        is_attempt = invocation.request.late is not None  # The ledger already has its deadline.
        is_too_late = is_attempt and waited > max(_LATEST_START, (invocation.timeout or DEFAULT_TIMEOUT) / 2)
        if is_too_late:  # Its process was held up, and a new owner may no longer expect the request to land.
            self.complete(Reply("withdrawn", delay=0.0))
        elif self._on_begin is not None and is_attempt and invocation.timeout is not None:
            invocation.timeout -= int(waited * 10) / 10
        if self._on_begin is not None:
            self._on_begin.wake()
        return not is_too_late

    async def until_begun(self, waiter: Waiter, timeout: float | None) -> bool:
        """Waits for a thread to take the call from the queue. Returns False if the time ran out first."""
        self._on_begin = waiter
        return self.begun or await waiter.wait(timeout)

    def run_here(self, context: Context, work: Callable[[], Coroutine[Any, Any, Reply]]) -> None:
        if self._begin():
            self.complete(context.run(run_sync, work()))

    def start_on(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[Reply]]) -> None:
        self._loop = loop
        if self._cancellable:
            self._run.cancels[self._invocation.request.step] = self.cancel
        if running_loop() is loop:
            self._start(loop, work)
        elif self._invocation.request.late is not None and monotonic() - self._created_at > _LATEST_START:
            self.withdraw()  # The loop had to wait for a thread, and the ledger has this attempt's deadline.
        else:
            loop.call_soon_threadsafe(self._start, loop, work)

    def _start(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[Reply]]) -> None:
        self._task = loop.create_task(self._perform(work))
        if not self._task.done():  # An eager task may be done already.
            _pending.add(self)
            self._task.add_done_callback(self._never_began)

    async def _perform(self, work: Callable[[], Awaitable[Reply]]) -> None:
        if self._task is not None:
            self._task.remove_done_callback(self._never_began)  # Completing from here saves a turn of the loop.
        if not self._begin():
            _pending.discard(self)
            return
        reply = await work()
        if self._timed_out and reply.ending == "unknown" and isinstance(reply.exception, asyncio.CancelledError):
            reply = self._invocation.timed_out(still_running=False)
        if not isinstance(reply.exception, GeneratorExit):  # That means that the interpreter is exiting.
            self.complete(reply)

    def _never_began(self, task: object) -> None:
        _pending.discard(self)
        if self.reply is None:
            self.complete(Reply("withdrawn", delay=0.0))

    async def within_timeout(self, new_waiter: Callable[[], Waiter]) -> Reply:
        """Waits for the reply. At the timeout an async call is cancelled, and one that still runs is detached."""
        invocation = self._invocation
        if self.reply is None:
            await self.waiter.wait(invocation.timeout)
        if self.reply is None and invocation.is_async:
            self.waiter = new_waiter()
            self.expire()
            if self.reply is None:
                await self.waiter.wait(GRACE)
        return self.reply or self.detach(interrupted=False) or invocation.timed_out(still_running=True)

    def cancel(self) -> None:
        if self._loop is not None:
            call_on(self._loop, lambda: self._task and self._task.cancel())

    def expire(self) -> None:
        self._timed_out = True
        self.cancel()

    def complete(self, reply: Reply) -> None:
        """Hands the reply to the waiter or, if that has left, records it and commits it."""
        run, request = self._run, self._invocation.request
        _pending.discard(self)
        self._task = None
        if reply.exception is not None:
            contain_exit(reply)
        with run.lock:
            self.reply = reply
            if self._cancellable:
                run.cancels.pop(request.step, None)
            if self._detached:
                run.deliver(request, reply, run.bindings.now())
                self._commit(run)
        self.waiter.wake()

    def withdraw(self) -> bool:
        """Makes sure that the call never begins. Returns False if it has begun."""
        with self._run.lock:
            if not self.begun:
                self.reply = Reply("withdrawn", delay=0.0)
                if self._cancellable:
                    self._run.cancels.pop(self._invocation.request.step, None)
            return not self.begun

    def detach(self, interrupted: bool) -> Reply | None:
        """Stops waiting for the call. Returns the reply if it came after all."""
        run, request = self._run, self._invocation.request
        if interrupted:
            self.withdraw()
        with run.lock:
            if request.late is None:
                self.cancel()
            elif self.reply is None:
                self._detached = True
                run.detach(request)
                self._expire_later()
            elif interrupted:
                run.deliver(request, self.reply, run.bindings.now())
            return self.reply

    def _expire_later(self) -> None:
        """Sets a timer for an async call's timeout, which its waiter enforced until now."""
        loop, timeout = self._loop, self._invocation.timeout
        if loop is not None and timeout is not None and self._invocation.is_async and not self._timed_out:
            call_on(loop, partial(call_later, loop, self._created_at + timeout - monotonic(), self.expire))
