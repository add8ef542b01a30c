"""Waiting for another thread or task, in one form for code that blocks and for code on an event loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Protocol


class Waiter(Protocol):
    """Any thread may wake a waiter. It is waited for once, and an early wake is not lost."""

    def wake(self) -> None: ...

    async def wait(self, timeout: float | None = None) -> bool:
        """Returns False if the time ran out first."""


class ThreadWaiter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wake(self) -> None:
        with suppress(RuntimeError):  # It was already woken.
            self._lock.release()

    async def wait(self, timeout: float | None = None) -> bool:
        return self._lock.acquire(timeout=-1 if timeout is None else timeout)


class LoopWaiter:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._thread = threading.get_ident()  # Under gevent, the loop seems to be running in every greenlet.
        self._woken: asyncio.Future[bool] = loop.create_future()

    def wake(self) -> None:
        if threading.get_ident() == self._thread and asyncio._get_running_loop() is self.loop:
            self.resolve(True)
        else:
            call_on(self.loop, partial(self.resolve, True))

    def resolve(self, woken: bool) -> None:
        if not self._woken.done():
            self._woken.set_result(woken)

    async def wait(self, timeout: float | None = None) -> bool:
        if timeout is None or self._woken.done():
            return await self._woken
        timer = call_later(self.loop, timeout, partial(self.resolve, False))
        try:
            return await self._woken
        finally:
            timer.cancel()


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Schedules a callback on a loop, from any thread."""
    with suppress(RuntimeError):  # The loop has closed, so nobody waits.
        loop.call_soon_threadsafe(callback)


def call_later(
    loop: asyncio.AbstractEventLoop, delay: float, callback: Callable[[], object]
) -> asyncio.TimerHandle | threading.Timer:
    """Schedules a callback on the running loop. While freezegun stops the loop's clock, a thread keeps the time."""
    if time.monotonic.__module__ != "freezegun.api":
        return loop.call_later(delay, callback)
    timer = threading.Timer(delay, call_on, (loop, callback))
    timer.daemon = True
    timer.start()
    return timer


def wake_all(waiters: Iterable[Waiter]) -> None:
    """Wakes each loop once, however many of its tasks wait."""
    by_loop: dict[asyncio.AbstractEventLoop, list[LoopWaiter]] = {}
    for waiter in waiters:
        if isinstance(waiter, LoopWaiter):
            by_loop.setdefault(waiter.loop, []).append(waiter)
        else:
            waiter.wake()
    for loop, waiting in by_loop.items():
        call_on(loop, partial(_resolve_all, waiting))


def _resolve_all(waiters: list[LoopWaiter]) -> None:
    for waiter in waiters:
        waiter.resolve(True)
