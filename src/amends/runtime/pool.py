"""The orchestrator's daemon threads, which never keep a process alive and end when they are idle.

A task waits in its lane's queue until the lane has room and a thread is free. So the number of threads is bounded, and
a thread that the system refuses only delays work. A task that turns out to be slow stops counting against its lane, so
hung calls hold up nothing else.
"""

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Literal

from amends.runtime.clock import monotonic
from amends.runtime.logs import get_logger
from amends.runtime.waiting import call_later

Task = Callable[[], object]
LaneName = Literal["write", "read", "background", "call"]

MOST_CALLS = 64
_MOST_READS = 8
_IDLE_SECONDS = 5.0
_TICK = 0.1  # The seconds between looks at a backlog. Slowness is counted in ticks, so a paused process is not slow.

_thread_state = threading.local()


def on_our_thread() -> bool:
    """Tells whether this thread is an orchestrator's, where no signal handler runs."""
    return hasattr(_thread_state, "is_ours")


class _Lane:
    """One kind of task, with its own queue and bound."""

    def __init__(self, limit: int = sys.maxsize, slow_after: int = sys.maxsize) -> None:
        self.limit, self.slow_after = limit, slow_after
        self.queue: deque[Task] = deque()
        self.running: dict[object, int] = {}  # The tick at which each thread began its task.
        self.slow: set[object] = set()

    @property
    def room(self) -> int:
        """Counts the tasks that may start. A slow task frees its slot and adds one, so hung tasks are soon outgrown."""
        return self.limit + len(self.slow) - len(self.running)


class Pool:
    """Runs tasks on threads. No state depends on a submitter finishing, because an interrupt can stop it anywhere."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes: dict[LaneName, _Lane] = {  # A free thread serves them in this order.
            "write": _Lane(),
            "read": _Lane(_MOST_READS, slow_after=20),
            "background": _Lane(),
            "call": _Lane(MOST_CALLS, slow_after=5),
        }
        self._idle: dict[object, threading.Lock] = {}
        self._free = 0  # The threads that have no task, whether idle or just woken.
        self._ticks, self._ticked_at = 0, 0.0
        self._ticking: set[asyncio.AbstractEventLoop] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    def submit(self, task: Task, lane: LaneName = "background") -> bool:
        """Queues a task, and returns whether a thread is on its way to it. If this raises, the task may not run."""
        chosen = self._lanes[lane]
        try:
            with self._lock:
                chosen.queue.append(task)
                has_room = len(chosen.queue) <= chosen.room
            if has_room and self._wake_thread():
                return True
        except BaseException:
            self._take_back(task, chosen)
            raise
        loop = asyncio._get_running_loop()
        if loop is not None and loop not in self._ticking:
            with self._lock:
                self._ticking = {loop, *(each for each in self._ticking if not each.is_closed())}
            call_later(loop, _TICK, partial(self._tick, loop))
        return False

    def try_submit(self, task: Task, lane: LaneName = "background") -> bool:
        """Starts a task now or not at all, for a caller that could do it on its own thread."""
        return self.submit(task, lane) or not self._take_back(task, self._lanes[lane])

    def submit_later(self, delay: float, task: Task) -> None:
        def wait_and_run() -> None:
            time.sleep(delay)
            task()

        self.submit(wait_and_run)

    def _take_back(self, task: Task, lane: _Lane) -> bool:
        with self._lock:
            if task not in lane.queue:
                return False
            lane.queue.remove(task)
            return True

    def _ready(self) -> int:
        return sum(min(len(lane.queue), max(0, lane.room)) for lane in self._lanes.values())

    def _wake_thread(self) -> bool:
        """Wakes an idle thread or starts one. Returns False if the system has no thread to give."""
        with self._lock:
            if self._idle:
                self._idle.popitem()[1].release()
                return True
            if self._free >= self._ready():
                return True
        try:
            threading.Thread(target=self._serve, name="amends", daemon=True).start()
        except (RuntimeError, MemoryError):
            return False
        return True

    def _tick(self, loop: asyncio.AbstractEventLoop) -> None:
        """Finds threads for a backlog. It runs on a submitter's loop, since there may be no thread to run it."""
        with self._lock:
            if monotonic() - self._ticked_at > _TICK / 2:  # Several loops may be ticking.
                self._ticks, self._ticked_at = self._ticks + 1, monotonic()
            for lane in self._lanes.values():
                for thread in [each for each, tick in lane.running.items() if self._ticks - tick > lane.slow_after]:
                    del lane.running[thread]
                    lane.slow.add(thread)
            ready = self._ready()
            if any(lane.queue for lane in self._lanes.values()):
                call_later(loop, _TICK, partial(self._tick, loop))
            else:
                self._ticking.discard(loop)
        if not all(self._wake_thread() for _ in range(ready)):
            self._use_ledger_here()

    def _use_ledger_here(self) -> None:
        """Does ledger work on the loop's own thread when no other is to be had, or else no outcome could be stored."""
        until = monotonic() + _TICK / 2
        while monotonic() < until:
            with self._lock:
                queue = self._lanes["write"].queue or self._lanes["read"].queue
                if not queue:
                    return
                task = queue.popleft()
            task()

    def _serve(self) -> None:
        _thread_state.is_ours = True
        me, may_wait = object(), True
        with self._lock:
            self._free += 1
        while True:
            with self._lock:
                self._idle.pop(me, None)
                for lane in self._lanes.values():
                    if lane.queue and lane.room > 0:
                        task: Task | None = lane.queue.popleft()
                        lane.running[me] = self._ticks
                        self._free -= 1
                        break
                else:
                    if self._closed or not may_wait:
                        self._free -= 1
                        return
                    task = None
                    wake = self._idle[me] = threading.Lock()
                    wake.acquire()
            if task is None:
                may_wait = wake.acquire(timeout=_IDLE_SECONDS)
                continue
            try:
                task()
            except BaseException:
                get_logger().exception("background work failed")
            task, may_wait = None, True
            with self._lock:
                self._free += 1
                if lane.running.pop(me, None) is None:
                    lane.slow.remove(me)

    def loop(self) -> asyncio.AbstractEventLoop:
        """Returns the one lasting loop for async functions under the sync runner, so that their clients stay usable."""
        with self._lock:
            if self._loop is None:
                self._loop = _start_loop()
            return self._loop

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, {}
            loop, self._loop = self._loop, None
        for wake in idle.values():
            wake.release()
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)

    def __del__(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.stop)


def _start_loop() -> asyncio.AbstractEventLoop:
    """Runs a new loop on a thread of its own. Raises `RuntimeError` if the system has no thread to give."""

    def run() -> None:
        _thread_state.is_ours = True
        try:
            made.append(asyncio.new_event_loop())  # Under gevent, a loop works only on the thread that made it.
        finally:
            ready.release()
        with asyncio.Runner(loop_factory=lambda: made[0]):
            made[0].run_forever()

    made: list[asyncio.AbstractEventLoop] = []
    ready = threading.Lock()
    ready.acquire()
    if gevent := sys.modules.get("gevent.monkey"):  # In a greenlet, the loop would seem to run in all the others too.
        gevent.get_original("_thread", "start_new_thread")(run, ())
    else:
        threading.Thread(target=run, name="amends loop", daemon=True).start()
    ready.acquire()
    if not made:
        raise RuntimeError("an event loop could not be made")
    return made[0]
