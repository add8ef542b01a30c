"""Gives amends the simulation's threads, time, process ids and randomness in place of the standard library's.

The runtime is otherwise untouched, so the simulation needs to know none of its insides.
"""

import asyncio
import logging
import os
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache, partial
from random import Random
from types import SimpleNamespace

from amends import AmendsError
from simulation import threads
from simulation.loop import Loop
from simulation.timeline import Timeline

_THREADING = ("Thread", "Lock", "RLock", "Condition", "Event", "local", "current_thread", "get_ident")
FIRST_PID = 10_000_000  # above any real one
_SHORTEST_SLEEP = 2.5
_randomness = Random()


def _now():
    return Timeline.current.now


def _oversleep(seconds):
    """A sleep may last longer than it was asked to. That spares the schedule most turns of the runtime's polling."""
    threads.sleep(seconds and max(seconds, _SHORTEST_SLEEP))


def _getpid():
    process = Timeline.current.process
    return FIRST_PID - 1 if process is None else process.pid


def _kill(pid, signal):
    """A process on another machine cannot be told from a live one."""
    other = Timeline.current.process.schedule.processes[pid - FIRST_PID]
    if other.dead and other.is_nearby:
        raise ProcessLookupError


_REPLACED = {
    threading: {name: getattr(threads, name) for name in _THREADING},
    time: {"time": _now, "monotonic": _now, "sleep": _oversleep},
    os: {"getpid": _getpid, "kill": _kill, "urandom": _randomness.randbytes},
    asyncio: {"new_event_loop": Loop},
}


@cache
def _replacements():
    """Lists (namespace, name, real, simulated) for each way in which a module of amends has imported one of them."""
    simulated = {}
    for module, names in _REPLACED.items():
        # Whatever else `threading` has would block the one real thread, so using it must fail.
        rest = {"main_thread": threading.main_thread} if module is threading else vars(module)
        simulated[id(module)] = SimpleNamespace(**{**rest, **names})
        simulated |= {id(getattr(module, name)): each for name, each in names.items()}

    def stand_in_for(real):
        if type(real) is threading.local:
            return threads.local()
        if type(real) is partial and id(real.func) in simulated:
            return partial(simulated[id(real.func)], *real.args, **real.keywords)
        return simulated.get(id(real))

    users = [vars(module) for name, module in sys.modules.items() if name.startswith(("amends.", "concurrent.futures"))]
    found = [(namespace, name, real, stand_in_for(real)) for namespace in users for name, real in namespace.items()]
    return [each for each in found if each[-1] is not None]


class _Errors(logging.Handler):
    """The runtime logs its own bugs and goes on, as it should. Here they must not go unseen."""

    def __init__(self, report):
        super().__init__()
        self._report = report

    def emit(self, record):
        error = sys.exception()
        if isinstance(error, Exception) and not isinstance(error, AmendsError):
            self._report(error)


@contextmanager
def simulated_system(seed, on_error):
    logger = logging.getLogger("amends")
    logging_before = logger.level, logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_Errors(on_error)], False
    logger.setLevel(logging.ERROR)
    _randomness.seed(seed)
    for namespace, name, _, simulated in _replacements():
        namespace[name] = simulated
    try:
        yield
    finally:
        for namespace, name, real, _ in _replacements():
            namespace[name] = real
        level, logger.handlers, logger.propagate = logging_before
        logger.setLevel(level)
