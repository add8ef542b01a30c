"""Calling tools in a unit test, with no ledger."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from amends.adapters import Current, Tool, call_handler


class _Bare(Current):
    """Runs tools with no ledger. It is a `Current`, so a test can call a compensation or a hook directly too."""

    @contextmanager
    def _inside(self, tool: Tool) -> Iterator[None]:
        token = call_handler.set(Current(self.run_id, tool.name, self.key, 1, context=self.context))
        try:
            yield
        finally:
            call_handler.reset(token)

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._inside(tool):
            return tool.action.function.fn(*args, **kwargs)

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._inside(tool):
            return await tool.action.function.fn(*args, **kwargs)


@contextmanager
def bare(*, key: str | None = None, context: Any = None) -> Iterator[None]:
    """Lets tools run unrecorded, with `current()` working."""
    token = call_handler.set(_Bare("bare", "bare", key or str(uuid.uuid4()), 1, context=context))
    try:
        yield
    finally:
        call_handler.reset(token)
