"""Results of a user's function that has not done its work yet. That work is waited for, or the result is refused."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from amends.define.frames import is_unstarted
from amends.errors import DefinitionError

_NEVER_LAZY = frozenset({type(None), bool, int, float, str, bytes, dict, list, tuple})


class LazyResult(DefinitionError):
    """A function returned an iterator, so its work may be left undone. With `never_ran`, none of it was begun."""

    never_ran = False


def completed(value: Any, fn: Callable[..., Any], where: str) -> Any:
    """Returns the final result of `fn`, which returned `value`, or else a coroutine that gives it."""
    if type(value) in _NEVER_LAZY:
        return value
    if inspect.isawaitable(value):
        return _awaited(value, fn, where)
    if isinstance(value, Future):
        return completed(value.result(), fn, where)
    return _unless_lazy(value, fn, where)


async def _awaited(value: Any, fn: Callable[..., Any], where: str) -> Any:
    while type(value) not in _NEVER_LAZY:
        if isinstance(value, Future):
            value = asyncio.wrap_future(value)
        elif not inspect.isawaitable(value):
            return _unless_lazy(value, fn, where)
        awaitable, value = value, await value
        if value is awaitable:  # Some ORMs' rows give themselves when they are awaited.
            break
    return value


def _unless_lazy(value: Any, fn: Callable[..., Any], where: str) -> Any:
    if isinstance(value, Iterator | AsyncIterator):
        if hasattr(value, "fetchone") or hasattr(value, "read"):
            return value  # A database cursor or a file iterates over what was already done.
        code = getattr(value, "gi_code", None) or getattr(value, "ag_code", None)
        never_ran = code is not None and code is getattr(inspect.unwrap(fn), "__code__", None) and is_unstarted(value)
    elif isinstance(value, AbstractContextManager | AbstractAsyncContextManager) and is_generator(inspect.unwrap(fn)):
        never_ran = is_unstarted(getattr(value, "gen", None))  # `@contextmanager` hides a generator function too.
    else:
        return value
    error = LazyResult(
        f"{where} returned a lazy {type(value).__name__}, so its work {'was not' if never_ran else 'may not be'} done;"
        " do the work before returning, and return a list"
    )
    error.never_ran = never_ran
    raise error


def is_generator(fn: object) -> bool:
    return inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn)
