"""A context variable that stays right while a generator holds a scope open across `yield`.

A generator has no context of its own: what it sets leaks to its consumer, and is lost if the consumer advances it
from another context. So its scope is filed under its frame, and a call belongs to the nearest such frame on the stack.
A task is given its creator's value when it is created. A thread has only the context that it inherited, so it gets
the generator's scope if no other could be meant, and otherwise none.
"""

import asyncio
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass
from functools import partial
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, Generic, TypeVar

from amends.define.frames import is_advancing

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class _Entry(Generic[T]):
    value: T | None
    set_in: "_Entry[T] | None" = None  # This is the scope of the generator whose code set this entry.
    outer: "_Entry[T] | None" = None  # This is the entry that this one hides, if a thread could mean either.
    thread: int = 0
    generator: FrameType | None = None  # This generator holds the scope, while it is open.
    leaks: bool = False  # A generator set it, so the generator's consumer sees it too.


class GeneratorAwareVar(Generic[T]):
    """Has the methods of a `ContextVar`, and reads the stack only while some generator holds a scope."""

    def __init__(self, name: str) -> None:
        self._var: ContextVar[_Entry[T] | None] = ContextVar(name, default=None)
        self._held: dict[FrameType, _Entry[T]] = {}

    def get(self) -> T | None:
        entry = self._var.get()
        if self._held and (held := self._nearest_held()):
            return entry.value if entry and entry.set_in is held and not entry.leaks else held.value
        if entry is None:
            return None
        return _inherited(entry) if entry.leaks or entry.outer else entry.value

    def set(self, value: T | None) -> Token[Any]:
        return self._var.set(_Entry(value, self._nearest_held() if self._held else None))

    def reset(self, token: Token[Any]) -> None:
        try:  # noqa: SIM105 - `suppress` costs three calls, and this runs for every call of a user's function
            self._var.reset(token)
        except ValueError:  # A fixture or a dropped coroutine may end in another context than it began in.
            pass

    def enter(self, scope: T, generator: FrameType | None) -> Callable[[], None]:
        """Makes `scope` the value, for `generator` alone if one holds it. Returns the function that ends this."""
        outer, held = _without_ended(self._var.get()), self._nearest_held() if self._held else None
        entry = _Entry(scope, held, outer, threading.get_ident(), generator, leaks=generator is not None)
        if generator is None:
            entry.outer = outer if outer and outer.leaks and not held else None
            return partial(self.reset, self._var.set(entry))
        self._var.set(entry)
        hidden, self._held[generator] = self._held.get(generator), entry
        factory = _TaskFactory.install(self._pinned)

        def leave() -> None:
            entry.generator = None
            if hidden and hidden.generator:
                self._held[generator] = hidden
            else:
                self._held.pop(generator, None)
            self._var.set(_without_ended(self._var.get()))
            if factory:
                factory.release()

        return leave

    def run(self, value: T, work: Callable[[], Any]) -> Any:
        """Calls `work` with the variable set. A coroutine or generator that it returns has it set whenever it runs."""
        token = self.set(value)
        try:
            result = work()
        finally:
            self.reset(token)
        if isinstance(result, CoroutineType):
            return self._awaiting(value, result)
        if isinstance(result, GeneratorType):
            return self._iterating(value, result)
        return self._aiterating(value, result) if isinstance(result, AsyncGeneratorType) else result

    async def _awaiting(self, value: T, coroutine: Coroutine[Any, Any, Any]) -> Any:
        token = self.set(value)
        try:
            return await coroutine
        finally:
            self.reset(token)

    def _iterating(self, value: T, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        advance = partial(generator.send, None)
        while True:
            token = self.set(value)
            try:
                item = advance()
            except StopIteration as stop:
                return stop.value
            finally:
                self.reset(token)
            try:
                advance = partial(generator.send, (yield item))
            except BaseException as error:
                advance = partial(generator.throw, error)

    async def _aiterating(self, value: T, generator: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        advance = generator.asend(None)
        while True:
            try:
                item = await self._awaiting(value, advance)
            except StopAsyncIteration:
                return
            try:
                advance = generator.asend((yield item))
            except BaseException as error:
                advance = generator.athrow(error)

    def _nearest_held(self) -> _Entry[T] | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if held := self._held.get(frame):
                return held
            frame = frame.f_back
        return None

    @contextmanager
    def _pinned(self, options: dict[str, Any]) -> Iterator[None]:
        """Gives the task that is being created with these options its creator's value, wherever that came from."""
        value, context = self.get(), options.get("context")
        if context is not None and context.get(self._var) is self._var.get():
            with suppress(RuntimeError):  # The context is the running one, which the task is to share as it is.
                context.run(self.set, value)
        token = self.set(value)
        try:
            yield
        finally:
            self.reset(token)


def _without_ended(entry: _Entry[T] | None) -> _Entry[T] | None:
    while entry and entry.leaks and not entry.generator:
        entry = entry.outer
    return entry


def _inherited(top: _Entry[T]) -> T | None:
    """Returns the value for code whose context has a generator's scope, and whose stack has no such generator."""
    entries = [top]
    while outer := entries[-1].outer:
        entries.append(outer)
    in_callback = asyncio._get_running_loop() is not None and asyncio.current_task() is None
    if top.thread == threading.get_ident() and not in_callback:  # This is the generator's consumer.
        return next((entry.value for entry in entries if not entry.leaks), None)
    advancing = any(entry.generator and is_advancing(entry.generator) for entry in entries)
    if top.leaks:
        return top.value if advancing and len(entries) == 1 else None
    return None if advancing else top.value


class _TaskFactory:
    """Wraps a loop's task factory while a generator on that loop holds a scope.

    Only at a task's creation can one tell whether the generator or its consumer is creating it.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, around: Callable[[dict[str, Any]], Any]) -> None:
        self._wrapped: Any = loop.get_task_factory()
        self._loop, self._around, self._users = loop, around, 0

    @classmethod
    def install(cls, around: Callable[[dict[str, Any]], Any]) -> "_TaskFactory | None":
        if (loop := asyncio._get_running_loop()) is None:
            return None
        found: object = loop.get_task_factory()
        factory = found if isinstance(found, cls) else cls(loop, around)
        factory._users += 1
        loop.set_task_factory(factory)
        return factory

    def release(self) -> None:
        self._users -= 1
        if not self._users and self._loop.get_task_factory() is self:
            self._loop.set_task_factory(self._wrapped)

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        with self._around(options):
            if self._wrapped is None:
                return asyncio.Task(coroutine, loop=loop, **options)
            return self._wrapped(loop, coroutine, **options)

    def __getattr__(self, name: str) -> Any:
        """Forwards attributes, since anyio recognises an eager factory by them and must not have its tasks be eager."""
        return getattr(self._wrapped, name)
