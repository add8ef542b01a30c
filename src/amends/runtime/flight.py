"""A job under way on another thread or task."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from amends.definition.job import Job
from amends.engine.requests import Reply
from amends.runtime.committer import Committer, Ticket
from amends.runtime.live import LiveRun
from amends.runtime.threads import Bell, running_loop, start_task


class Flight:
    """An attempt that nobody waits for any more is still recorded."""

    reply: Reply | None = None
    _detached = False
    _timed_out = False
    _task: "asyncio.Task[Reply] | None" = None
    _loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, run: LiveRun, job: Job, bell: Bell, committer: Committer) -> None:
        self._run, self._job, self.bell, self._committer = run, job, bell, committer
        self._cancellable = job.is_async and job.request.hook == "attempt" and job.request.kind == "action"

    def start_on(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Reply]) -> None:
        def start() -> None:
            self._task = task = start_task(loop, work)
            timer = None if self._job.timeout is None else loop.call_later(self._job.timeout, self._expire)
            task.add_done_callback(partial(self._task_ended, timer))

        self._loop = loop
        if self._cancellable:
            self._run.cancels[self._job.request.step] = self.cancel
        start() if running_loop() is loop else loop.call_soon_threadsafe(start)

    def cancel(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def _expire(self) -> None:
        self._timed_out = True
        self.cancel()

    def _task_ended(self, timer: asyncio.TimerHandle | None, task: "asyncio.Task[Reply]") -> None:
        if timer is not None:
            timer.cancel()
        reply = Reply("withdrawn", delay=0.0) if task.cancelled() else task.result()  # cancelled before it began
        if self._timed_out and reply.ending == "unknown" and isinstance(reply.exception, asyncio.CancelledError):
            reply = self._job.timed_out(still_running=False)
        self.land(reply)

    def land(self, reply: Reply) -> None:
        run, request = self._run, self._job.request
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
            if request.late is None:
                self.cancel()
            elif self.reply is None:
                self._detached = True
                run.detached.add((request.step, request.kind))
            elif interrupted:
                run.now = run.bindings.now()
                request.late(self.reply)
            return self.reply
