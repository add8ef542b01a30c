"""The decorator `@compensable`, which makes a function a tool."""

import asyncio
from collections.abc import Callable
from functools import wraps
from inspect import isawaitable
from typing import Any, TypeVar, Unpack, cast

from amends.define.context import CallHandler, call_handler
from amends.define.options import StepOptions, label
from amends.define.tool import Tool, tool_of
from amends.errors import DefinitionError, NoActiveRun

F = TypeVar("F", bound=Callable[..., Any])


def compensable(*misuse: None, name: str | None = None, **options: Unpack[StepOptions]) -> Callable[[F], F]:
    """Makes a function a tool: in a scope each call is a step, and a saga takes these options with it."""
    if misuse:
        raise DefinitionError("@compensable needs its options, such as @compensable(compensate=cancel)")

    def decorate(fn: F) -> F:
        tool_name = label("a tool's name", getattr(fn, "__name__", None) if name is None else name)
        if "#" in tool_name:
            raise DefinitionError(f"tool {tool_name!r}: '#' numbers a tool's calls, so its name cannot hold one")
        if tool_of(fn):
            raise DefinitionError(f"tool {tool_name!r} is already decorated; give all its options at once")
        tool = Tool(tool_name, f"tool {tool_name!r}", fn, options)
        function = tool.action.function

        def here() -> CallHandler:
            if (found := call_handler.get()) is None:
                raise NoActiveRun(
                    f"{tool_name} was not called: outside a run nothing would undo it. Call it inside"
                    " `with orchestrator.scope():`; for work on another thread, even a generator's, use"
                    " scope.bind(), and in a unit test amends.testing.bare()."
                )
            return found

        def call(*args: Any, **kwargs: Any) -> Any:
            # A plain function may stand for an async one, whose caller on an event loop will await the result.
            if function.wraps_async and asyncio._get_running_loop():
                return here().acall(tool, args, kwargs)
            result = here().call(tool, args, kwargs)
            if function.returned_awaitable and asyncio._get_running_loop() and not isawaitable(result):
                return asyncio.sleep(0, result)
            return result

        async def acall(*args: Any, **kwargs: Any) -> Any:
            return await here().acall(tool, args, kwargs)

        tool.wrapper = wrapper = wraps(fn)(acall if function.is_async else call)
        wrapper.__dict__["__amends__"] = tool
        return cast(F, wrapper)

    return decorate
