"""Reading the call stack, to find the generator that holds a scope open and whether it is at a `yield`."""

from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from opcode import opmap
from types import FrameType

_ENTERS = ("__enter__", "__aenter__")
_ENTERS_ON_A_STACK = ("enter_context", "enter_async_context")
# These packages run a generator as a context manager, as `contextlib` does, but from a function of another name.
_RUN_FIXTURES = ("_pytest", "pytest_asyncio", "behave", "dishka", "litestar")
_AFTER_AWAIT = 3  # These are the low bits of the argument of RESUME, as the `dis` module documents them.


def holding_generator(frame: FrameType | None) -> FrameType | None:
    """Returns the generator that holds a scope which `frame` is entering, or None if ordinary code holds it.

    A generator that serves as a context manager or a fixture does not count, since its `yield` is the scope's body.
    """
    outlives_caller = False  # An exit stack may belong to any caller further up.
    while frame is not None:
        code, caller = frame.f_code, frame.f_back
        if _is_generator(frame):
            driver = caller
            while driver is not None and _is_generator(driver):
                driver = driver.f_back
            if driver is not None and _runs_fixtures(driver):
                return None
            if driver is None or driver.f_code.co_name not in _ENTERS:
                return frame
            caller, outlives_caller = driver, False
        elif code.co_name in _ENTERS_ON_A_STACK:
            outlives_caller = True
        elif not (outlives_caller or code.co_name in _ENTERS):
            return None
        if code.co_flags & CO_COROUTINE and caller and not caller.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
            return None  # The task begins here, and the frames above are its event loop's.
        frame = caller
    return None


def is_advancing(generator: FrameType) -> bool:
    """Tells whether a generator is running or awaiting, as opposed to resting at a `yield`."""
    if generator.f_back is not None:
        return True
    code, at = generator.f_code.co_code, generator.f_lasti
    at += 0 if code[at] == opmap["RESUME"] else 2  # By version, a suspended frame is at RESUME or just before it.
    return code[at : at + 1] == bytes([opmap["RESUME"]]) and code[at + 1] & 3 == _AFTER_AWAIT


def is_unstarted(generator: object) -> bool:
    """Tells whether none of a generator's body has run. `inspect` cannot tell for an async one before Python 3.12."""
    frame = getattr(generator, "gi_frame", None) or getattr(generator, "ag_frame", None)
    return frame is not None and opmap["RESUME"] not in frame.f_code.co_code[: frame.f_lasti : 2]


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR))


def _runs_fixtures(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in _RUN_FIXTURES or (package == "anyio" and frame.f_code.co_qualname.startswith("TestRunner."))
