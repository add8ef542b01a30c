"""A scope that stays open between requests."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context

from amends import Orchestrator, Report, SagaFailed, Scope
from amends.integrations.mcp.abandoned import AbandonedCall

_POLL = 0.25  # seconds between reads of this run, since no ledger announces another process's undo


class OpenScope:
    """Keeps a scope open in a task of its own, where no request's cancellation or context can reach it."""

    def __init__(self, orchestrator: Orchestrator, scope: Scope, idle: float, leaving: Callable[[Report], None]):
        self.scope = scope
        self.open, self.began = True, False
        self.abandoned: list[AbandonedCall] = []  # calls of requests that are not answered yet, or never will be
        self._orchestrator, self._idle, self._leaving = orchestrator, idle, leaving
        self._calls, self._used_at = 0, time.monotonic()
        self._entered, self._no_calls, self._woken = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._no_calls.set()
        self._error: Exception | None = None
        self.task = asyncio.create_task(self._keep_open(), context=Context())

    async def acquire(self) -> None:
        """Waits until the scope is entered, and keeps it open for one call, until `release`."""
        self._calls += 1
        self._no_calls.clear()
        try:
            await self._entered.wait()
            self.check()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self._calls -= 1
        self._used_at = time.monotonic()
        if not self._calls:
            self._no_calls.set()

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    async def until_no_calls(self) -> None:
        await self._entered.wait()
        await self._no_calls.wait()

    def close(self) -> None:
        """Leaves the scope once its calls have ended."""
        self.open = False
        self._woken.set()

    async def _keep_open(self) -> None:
        try:
            async with self.scope:
                self.began = True
                self._entered.set()
                try:
                    while self.open:
                        await self._watch()
                finally:
                    await self._no_calls.wait()
                    self._leaving(self.scope.report)
        except SagaFailed:
            pass  # the report says so
        except Exception as error:
            self._error = error
        finally:
            self.open = False
            self._entered.set()

    async def _watch(self) -> None:
        """Closes the scope once it is idle, or once a person has undone its run from another process."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._woken.wait(), _POLL)
            return
        stored = await asyncio.to_thread(self._orchestrator.ledger.read, self.scope.run_id)
        undone = stored is not None and stored.summary.status == "compensating"
        if undone or (not self._calls and time.monotonic() - self._used_at >= self._idle):
            self.close()
