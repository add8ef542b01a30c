"""Virtual time, and the requests that are still on their way."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any

from amends.adapters import running_loop
from amends.adapters.runner import Pool
from amends.testing.clock import FakeClock


class Loops:
    """Runs async functions on one loop, which outlasts crashes so that the world's clients stay usable."""

    def __init__(self) -> None:
        self._usual, self._spare = Pool(), Pool()

    def free(self) -> asyncio.AbstractEventLoop:
        """Returns a loop that the calling thread can block on."""
        loop = self._usual.loop()
        return self._spare.loop() if running_loop() is loop else loop

    def call(self, function: Callable[[], Any]) -> Any:
        """Calls a user's function, sync or async, to its end."""
        value = function()
        if not inspect.isawaitable(value):
            return value
        failed, value = asyncio.run_coroutine_threadsafe(_caught(value), self.free()).result()
        if failed:
            raise value
        return value

    def close(self) -> None:
        self._usual.close()
        self._spare.close()


async def _caught(awaitable: Awaitable[Any]) -> tuple[bool, Any]:
    try:
        return False, await awaitable
    except BaseException as error:  # It belongs to the waiting thread, and must not stop the loop.
        return True, error


class Timeline(FakeClock):
    """A fake clock that lands each late request before it moves past that request's time."""

    def __init__(self, loops: Loops) -> None:
        super().__init__()
        self.loops = loops
        self._moving = threading.Lock()
        self._on_their_way: list[tuple[float, Context, Callable[[], Any]]] = []

    def move_to(self, time: float) -> None:
        with self._moving:
            self._land(time)

    def time_out(self, request: Callable[[], Any], timeout: float, settle: float) -> None:
        """Waits for a request in vain. It lands at the last moment that `settle` allows."""
        with self._moving:
            given_up_at = self.now() + timeout
            self._on_their_way.append((given_up_at + settle, copy_context(), request))
            self._on_their_way.sort(key=lambda late: late[0])
            self._land(given_up_at)

    def land_all(self) -> None:
        self.move_to(max((late[0] for late in self._on_their_way), default=0.0))

    def _land(self, time: float) -> None:
        while self._on_their_way and self._on_their_way[0][0] <= time:
            _, context, request = self._on_their_way.pop(0)
            with suppress(Exception):  # Nobody is waiting for its reply any more.
                context.run(self.loops.call, request)
        self._now = max(self._now, time)
