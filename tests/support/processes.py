"""Other processes and threads: forked, so that a test's closures come along."""

import contextvars
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.process import BaseProcess
from typing import Any

PATIENCE = 20  # Seconds before a wait counts as a hang. A passing test never waits this long.
FORKING = multiprocessing.get_context("fork")
_TEST_PROCESS = os.getpid()


def die() -> None:
    """`kill -9` this process, which must be a child."""
    assert os.getpid() != _TEST_PROCESS, "the child never reached the point where it was to die"
    os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(PATIENCE)


def fork(work: Callable[[], object]) -> BaseProcess:
    child = FORKING.Process(target=work, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Idle pool threads set it off.
        child.start()
    return child


def exit_code(child: BaseProcess) -> int | None:
    child.join(PATIENCE)
    if child.is_alive():
        child.kill()
        raise AssertionError("the child process hung")
    return child.exitcode


def in_thread(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
    """Start `work` on a thread of its own, in a copy of the caller's context."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return future


def eventually(holds: Callable[[], object]) -> None:
    give_up = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < give_up, "it never came true"
        time.sleep(0.005)
