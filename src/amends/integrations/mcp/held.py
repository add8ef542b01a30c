"""A scope that stays open between requests."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from amends import Orchestrator, Report, SagaFailed, Scope
from amends.integrations.mcp.unheard import Made

_POLL = 0.25  # seconds between looks for an undo from another process


class HeldScope:
    """It has a task of its own, so that no request's cancellation or context reaches the way in or out."""

    def __init__(self, orchestrator: Orchestrator, scope: Scope, idle: float, leaving: Callable[[Report], None]):
        self.scope = scope
        self.open, self.began = True, False
        self.unheard: list[Made] = []  # calls of requests that are not answered yet, or never will be
        self._orchestrator, self._idle, self._leaving = orchestrator, idle, leaving
        self._calls, self._used_at = 0, time.monotonic()
        self._entered, self._quiet, self._woken = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._quiet.set()
        self._error: Exception | None = None
        self.task = asyncio.create_task(self._hold(), context=Context())

    async def join(self) -> None:
        """Counts a call in. `part` counts it out."""
        self._calls += 1
        self._quiet.clear()
        try:
            await self._entered.wait()
            self.check()
        except BaseException:
            self.part()
            raise

    def part(self) -> None:
        self._calls -= 1
        self._used_at = time.monotonic()
        if not self._calls:
            self._quiet.set()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    async def until_quiet(self) -> None:
        await self._entered.wait()
        await self._quiet.wait()

    def close(self) -> None:
        """Leaves the scope once its calls have ended."""
        self.open = False
        self._woken.set()

    async def _hold(self) -> None:
        try:
            async with self.scope:
                self.began = True
                self._entered.set()
                try:
                    while self.open:
                        await self._watch()
                finally:
                    await self._quiet.wait()
                    self._leaving(self.scope.report)
        except SagaFailed:
            pass  # the report says so
        except Exception as error:
            self._error = error
        finally:
            self.open = False
            self._entered.set()

    async def _watch(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), _POLL)
            return
        undone = any(
            report.run_id == self.scope.run_id for report in await self._orchestrator.aruns(status="compensating")
        )
        if undone or (not self._calls and time.monotonic() - self._used_at >= self._idle):
            self.close()
