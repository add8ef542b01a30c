"""An asyncio event loop on virtual time."""

import asyncio
from contextvars import copy_context

from simulation.threads import Event
from simulation.timeline import Timeline, Timer


class Loop(asyncio.AbstractEventLoop):
    """The timeline runs its callbacks. A thread that runs the loop only waits."""

    _closed = False

    def __init__(self, process=None):
        self._timeline = Timeline.current
        self._process = process or self._timeline.process
        self._stopped = Event()

    def time(self):
        return self._timeline.now

    def call_at(self, when, callback, *args, context=None):
        timer = Timer(self._process, callback, args, self, copy_context() if context is None else context)
        return self._timeline.add(max(when, self._timeline.now), timer)

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._timeline.now + delay, callback, *args, context=context)

    def call_soon(self, callback, *args, context=None):
        timer = Timer(self._process, callback, args, self, copy_context() if context is None else context)
        return self._timeline.add(self._timeline.now, timer)

    call_soon_threadsafe = call_soon

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self._timeline.tasks.append(task)
        return task

    def run_forever(self):
        self._stopped.wait()

    def run_until_complete(self, work):
        done, future = Event(), asyncio.ensure_future(work, loop=self)
        future.add_done_callback(lambda _: done.set())
        done.wait()
        return future.result()

    def stop(self):
        self._stopped.set()

    def close(self):
        self._closed = True

    async def shutdown_asyncgens(self):
        """It tracks no generators."""

    async def shutdown_default_executor(self, timeout=None):
        """It has no executor."""

    def call_exception_handler(self, context):
        """The schedule hears of an error from the caller that gets it, or from the log."""

    def get_debug(self):
        return False

    def is_running(self):
        return not self._stopped.is_set()

    def is_closed(self):
        return self._closed
