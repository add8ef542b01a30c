"""The orchestrator's own daemon threads, which never keep a process alive and end when idle."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, Protocol, TypeVar

from amends.runtime.logs import logger

T = TypeVar("T")
_IDLE_SECONDS = 5.0
_tasks: set["asyncio.Task[Any]"] = set()  # a loop holds its tasks only weakly


def start_task(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    task = loop.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that blocks its thread instead of suspending. That is how sync and async share their code."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking coroutine was suspended")


class Bell(Protocol):
    """Rung from any thread, waited for once."""

    def ring(self) -> None: ...

    async def wait(self, timeout: float | None = None) -> None: ...


class ThreadBell:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # already rung
            self._lock.release()

    async def wait(self, timeout: float | None = None) -> None:
        self._lock.acquire(timeout=-1 if timeout is None else timeout)


class LoopBell:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._rung: asyncio.Future[None] = loop.create_future()

    def ring(self) -> None:
        call_on(self.loop, self.set)

    def set(self) -> None:
        if not self._rung.done():
            self._rung.set_result(None)

    async def wait(self, timeout: float | None = None) -> None:
        timer = None if timeout is None else self.loop.call_later(timeout, self.set)
        try:
            await self._rung
        finally:
            if timer is not None:
                timer.cancel()


running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    if running_loop() is loop:
        callback()
    else:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            loop.call_soon_threadsafe(callback)


def ring_all(bells: Iterable[Bell]) -> None:
    """Wakes each loop once, however many of its tasks wait."""
    by_loop: dict[asyncio.AbstractEventLoop, list[LoopBell]] = {}
    for bell in bells:
        if isinstance(bell, LoopBell):
            by_loop.setdefault(bell.loop, []).append(bell)
        else:
            bell.ring()
    for loop, waiting in by_loop.items():
        call_on(loop, partial(_set_all, waiting))


def _set_all(bells: list[LoopBell]) -> None:
    for bell in bells:
        bell.set()


class _Hand:
    task: Callable[[], object] | None = None

    def __init__(self) -> None:
        self.wake = threading.Lock()
        self.wake.acquire()


class Pool:
    """It has no upper bound: a call that hangs must not keep a compensation waiting for a thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Hand] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closed = False

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            hand = self._idle.pop() if self._idle else None
        if hand is None:
            hand = _Hand()
            hand.task = task
            threading.Thread(target=self._serve, args=(hand,), name="amends", daemon=True).start()
        else:
            hand.task = task
            hand.wake.release()

    def _serve(self, hand: _Hand) -> None:
        while hand.task is not None:
            try:
                hand.task()
            except BaseException:
                logger.log(logging.ERROR, "background work failed", exc_info=True)
            hand.task = None
            with self._lock:
                if self._closed:
                    return
                self._idle.append(hand)
            if not hand.wake.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if hand in self._idle:
                        self._idle.remove(hand)
                        return
                hand.wake.acquire()  # it was picked just as it timed out

    def loop(self) -> asyncio.AbstractEventLoop:
        """One lasting loop for async functions under the sync runner, so that their clients stay usable."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_until_stopped, args=(self._loop,), name="amends loop", daemon=True).start()
            return self._loop

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
            loop, self._loop = self._loop, None
        for hand in idle:
            hand.wake.release()
        if loop is not None:
            loop.call_soon_threadsafe(loop.stop)

    def __del__(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.stop)


def _run_until_stopped(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()


async def on_thread(pool: Pool, work: Callable[[], T], abandon: Callable[[T], object] | None = None) -> T:
    bell, outcome = LoopBell(asyncio.get_running_loop()), Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        bell.ring()

    pool.submit(partial(copy_context().run, run))
    try:
        await bell.wait()
    except BaseException:
        if abandon is not None:
            outcome.add_done_callback(lambda done: pool.submit(lambda: done.exception() or abandon(done.result())))
        raise
    return outcome.result()


async def call_awaiting(pool: Pool, function: Callable[[], Any], is_async: bool) -> Any:
    value = function() if is_async else await on_thread(pool, function)
    if is_async or inspect.isawaitable(value):
        value = await value
    while inspect.iscoroutine(value):  # `return client.cancel()`, with no `await`, has done nothing yet
        value = await value
    return value
