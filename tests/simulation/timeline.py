"""Virtual time, and an asyncio loop that runs on it. One thread runs every callback, in an order fixed by the seed."""

import asyncio
import itertools
from contextvars import copy_context
from heapq import heappop, heappush

START = 1_800_000_000.0
MOST_CALLBACKS = 50_000


class Endless(BaseException):
    """The schedule never comes to rest. Not an `Exception`, so that the engine cannot take it for a step's."""


class Timer:
    __slots__ = ("args", "callback", "context", "loop")

    def __init__(self, loop, callback, args, context):
        self.loop, self.callback, self.args, self.context = loop, callback, args, context

    def cancel(self):
        self.callback = None


class Timeline:
    def __init__(self):
        self.now = START
        self._timers = []
        self._order = itertools.count()
        self._callbacks = 0

    def add(self, when, timer):
        heappush(self._timers, (when, next(self._order), timer))
        return timer

    def after(self, delay, callback, *args):
        """For what happens outside every process."""
        return self.add(self.now + delay, Timer(None, callback, args, copy_context()))

    def step(self, until=float("inf")):
        """Runs the next callback that is due by then, if there is one. A callback outside a task may call this too."""
        while self._timers and self._timers[0][0] <= until:
            when, _, timer = heappop(self._timers)
            if timer.callback is None:
                continue
            self.now = max(self.now, when)
            if timer.loop is not None and timer.loop.frozen_until > self.now:
                self.add(timer.loop.frozen_until, timer)
                continue
            self._callbacks += 1
            if self._callbacks > MOST_CALLBACKS:
                raise Endless
            asyncio._set_running_loop(timer.loop)
            try:
                timer.context.run(timer.callback, *timer.args)
            finally:
                asyncio._set_running_loop(None)
            return True
        return False

    def run_for(self, seconds):
        until = self.now + seconds
        while self.step(until):
            pass
        self.now = max(self.now, until)

    def run_until_quiet(self):
        while self.step():
            pass


class Loop(asyncio.AbstractEventLoop):
    frozen_until = 0.0

    def __init__(self, timeline):
        self.timeline = timeline
        self.tasks = []

    def time(self):
        return self.timeline.now

    def call_at(self, when, callback, *args, context=None):
        return self.timeline.add(when, Timer(self, callback, args, copy_context() if context is None else context))

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.timeline.now + delay, callback, *args, context=context)

    def call_soon(self, callback, *args, context=None):
        return self.call_at(self.timeline.now, callback, *args, context=context)

    call_soon_threadsafe = call_soon

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        self.tasks.append(asyncio.Task(coro, loop=self, **options))
        return self.tasks[-1]

    def call_exception_handler(self, context):
        """The schedule looks at every task when it ends."""

    def get_debug(self):
        return False

    def is_running(self):
        return True

    def is_closed(self):
        return False
