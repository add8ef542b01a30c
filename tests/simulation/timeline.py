"""Virtual time. One real thread runs every callback and every simulated thread, in an order fixed by the seed."""

from asyncio import _get_running_loop, _set_running_loop
from heapq import heappop, heappush
from math import inf

from greenlet import getcurrent

START = 1_800_000_000.0
MOST_CALLBACKS = 50_000


class Endless(BaseException):
    """The schedule never comes to rest. Not an `Exception`, so that the engine cannot take it for a step's."""


class Timer:
    __slots__ = ("args", "callback", "context", "loop", "process")

    def __init__(self, process, callback, args=(), loop=None, context=None):
        self.process, self.callback, self.args, self.loop, self.context = process, callback, args, loop, context

    def cancel(self):
        self.callback = None


class Timeline:
    current: "Timeline"  # that of the schedule being played

    def __init__(self, random):
        self.now, self.random = START, random
        self.scheduler = getcurrent()
        self.process = None  # whose code is running
        self.over = False  # the schedule has been judged, and what is left of it is being unwound
        self.threads, self.tasks = [], []
        self._timers, self._stopped = [], []
        self._added = self._callbacks = 0

    def add(self, when, timer):
        self._added += 1
        heappush(self._timers, (when, self._added, timer))
        return timer

    def after(self, delay, callback, *args):
        """Schedules something that happens outside every process."""
        return self.add(self.now + delay, Timer(None, callback, args))

    def step(self, until=inf):
        """Runs the next callback that is due by then, if there is one."""
        timers = self._timers
        while timers and timers[0][0] <= until:
            when, _, timer = heappop(timers)
            if timer.callback is None:
                continue
            process = timer.process
            if process is not None and process.frozen_until > when:
                if process.frozen_until == inf:
                    self._stopped.append(timer)
                else:
                    self.add(process.frozen_until, timer)
                continue
            self._callbacks += 1
            if self._callbacks > MOST_CALLBACKS:
                raise Endless
            self.now = when
            self._run(timer)
            return True
        return False

    def _run(self, timer):
        self.process = timer.process
        try:
            if timer.loop is None:
                timer.callback(*timer.args)
            else:
                _set_running_loop(timer.loop)
                timer.context.run(timer.callback, *timer.args)
        finally:
            self.process = None
            _set_running_loop(None)

    def run_a_thread(self, within):
        """Runs a thread of the present process that is about to wake, from inside a callback of that process."""
        process, loop = self.process, _get_running_loop()
        for when, _, timer in sorted(self._timers) if process and process.frozen_until <= self.now else ():
            if when <= self.now + within and timer.process is process and timer.loop is None and timer.callback:
                resume, timer.callback = timer.callback, None
                _set_running_loop(None)
                self._run(Timer(process, resume))
                self.process = process
                _set_running_loop(loop)
                return True
        return False

    def run_for(self, seconds):
        until = self.now + seconds
        while self.step(until):
            pass
        self.now = until

    def run_until_quiet(self):
        while self.step():
            pass

    def unwind(self):
        """Ends every thread and task, so that no finaliser of theirs runs during a later schedule."""
        self.over = True
        for _ in range(100):
            threads = [thread for thread in self.threads if thread.is_alive()]
            tasks = [task for task in self.tasks if not task.done()]
            if not (threads or tasks):
                return
            for thread in threads:
                self._run(Timer(thread.process, thread.kill))
            for task in tasks:
                task.cancel()
            timers = self._stopped + [timer for _, _, timer in self._timers]
            self._stopped, self._timers = [], []
            for timer in timers:
                if timer.loop is not None and timer.callback is not None:
                    self._run(timer)
