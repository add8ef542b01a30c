"""Running coroutines without a loop, and sync functions without blocking one."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from amends.runtime.pool import LaneName, Pool
from amends.runtime.waiting import LoopWaiter

T = TypeVar("T")
_tasks: set["asyncio.Task[Any]"] = set()  # A loop holds its tasks only weakly.

running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop


def start_task(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    task = loop.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that blocks its thread instead of suspending. That is how sync and async share their code."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking coroutine was suspended")


async def shielded(work: Coroutine[Any, Any, object]) -> None:
    """Finishes `work` for a task that was cancelled. If it is cancelled again, it leaves and `work` goes on alone.

    An anyio cancel scope cancels again at every `await`. That is no second interrupt, so anyio's shield is used too.
    """
    task = start_task(asyncio.get_running_loop(), work)
    anyio = sys.modules.get("anyio")
    with anyio.CancelScope(shield=True) if anyio else nullcontext():
        await asyncio.shield(task)


async def on_thread(
    pool: Pool, work: Callable[[], T], lane: LaneName, abandon: Callable[[T], object] | None = None
) -> T:
    """Calls `work` on a thread. `abandon` gets its result if the caller was cancelled before that came."""
    waiter, outcome = LoopWaiter(asyncio.get_running_loop()), Future[T]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        waiter.wake()

    pool.submit(partial(copy_context().run, run), lane)
    try:
        await waiter.wait()
    except BaseException:
        if abandon is not None:
            outcome.add_done_callback(
                lambda done: pool.submit(lambda: done.exception() or abandon(done.result()), lane)
            )
        raise
    return outcome.result()


class ExitCalled(Exception):
    """Stands in for a `SystemExit` that a user's function raised on one of our threads, so that it stops no worker."""

    def __init__(self, exit: SystemExit) -> None:
        super().__init__(f"it called sys.exit({exit.code!r})")
        self.__cause__ = exit


async def call_awaiting(pool: Pool, function: Callable[[], Any], is_async: bool) -> Any:
    """Calls a user's function from a loop: on that loop if it is async, and on a thread if it is not."""
    if is_async:
        value = function()
    else:
        try:
            value = await on_thread(pool, function, "call")
        except SystemExit as exit:
            raise ExitCalled(exit) from exit
    if is_async or inspect.isawaitable(value):
        value = await value
    while inspect.iscoroutine(value):  # `return client.cancel()`, with no `await`, has done nothing yet.
        value = await value
    return value
