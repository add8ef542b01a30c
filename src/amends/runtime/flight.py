"""A job under way on another thread or task."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

from amends.definition.job import Job
from amends.engine.requests import Reply
from amends.runtime.committer import Committer, Ticket
from amends.runtime.live import LiveRun
from amends.runtime.threads import Bell, call_on, finish, running_loop

_airborne: set["Flight"] = set()  # a loop holds its tasks only weakly


class Flight:
    """An attempt that nobody waits for any more is still recorded."""

    def __init__(self, run: LiveRun, job: Job, bell: Bell, committer: Committer) -> None:
        self._run, self._job, self.bell, self._committer = run, job, bell, committer
        self._cancellable = job.is_async and job.request.hook == "attempt" and job.request.kind == "action"
        self.reply: Reply | None = None
        self._detached = self._timed_out = self._begun = False
        self._task: asyncio.Task[None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._began = time.monotonic()

    def _begin(self) -> bool:
        """False if its waiter was interrupted first, and has recorded that no call was made."""
        with self._run.lock:
            self._begun = self.reply is None
        return self._begun

    def perform_here(self, work: Callable[[], Coroutine[Any, Any, Reply]]) -> None:
        if self._begin():
            self.land(finish(work()))

    def start_on(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[Reply]]) -> None:
        self._loop = loop
        if self._cancellable:
            self._run.cancels[self._job.request.step] = self.cancel
        if running_loop() is loop:
            self._start(loop, work)
        else:
            loop.call_soon_threadsafe(self._start, loop, work)

    def _start(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[Reply]]) -> None:
        self._task = loop.create_task(self._perform(work))
        if not self._task.done():  # an eager task may be
            _airborne.add(self)
            self._task.add_done_callback(self._never_began)

    async def _perform(self, work: Callable[[], Awaitable[Reply]]) -> None:
        if self._task is not None:
            self._task.remove_done_callback(self._never_began)  # landing from here saves a turn of the loop
        if not self._begin():
            _airborne.discard(self)
            return
        reply = await work()
        if self._timed_out and reply.ending == "unknown" and isinstance(reply.exception, asyncio.CancelledError):
            reply = self._job.timed_out(still_running=False)
        if not isinstance(reply.exception, GeneratorExit):  # the interpreter is exiting
            self.land(reply)

    def _never_began(self, task: object) -> None:
        _airborne.discard(self)
        if self.reply is None:
            self.land(Reply("withdrawn", delay=0.0))

    def cancel(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def expire(self) -> None:
        self._timed_out = True
        self.cancel()

    def land(self, reply: Reply) -> None:
        run, request = self._run, self._job.request
        _airborne.discard(self)
        self._task = None
        with run.lock:
            self.reply = reply
            if self._cancellable:
                run.cancels.pop(request.step, None)
            if self._detached and request.late is not None:
                run.detached.discard((request.step, request.kind))
                run.now = run.bindings.now()
                request.late(reply)
                run.touch()
                self._committer.submit(Ticket(run))
        self.bell.ring()

    def detach(self, interrupted: bool) -> Reply | None:
        """Stops waiting. Returns the reply if it came after all."""
        run, request = self._run, self._job.request
        with run.lock:
            if interrupted and not self._begun:
                self.reply = Reply("withdrawn", delay=0.0)
                if self._cancellable:
                    run.cancels.pop(request.step, None)
            if request.late is None:
                self.cancel()
            elif self.reply is None:
                self._detached = True
                run.detached.add((request.step, request.kind))
                self._expire_later()
            elif interrupted:
                run.now = run.bindings.now()
                request.late(self.reply)
            return self.reply

    def _expire_later(self) -> None:
        """Its waiter kept the time until now."""
        loop, timeout = self._loop, self._job.timeout
        if loop is not None and timeout is not None and not self._timed_out:
            call_on(loop, partial(loop.call_later, self._began + timeout - time.monotonic(), self.expire))
