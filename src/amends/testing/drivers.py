"""The real drivers, made to wait in virtual time and to take a parallel saga's branches in a fixed order."""

import asyncio
import itertools
from collections.abc import Coroutine, Generator
from functools import partial
from heapq import heappop, heappush
from types import coroutine
from typing import TYPE_CHECKING, Any, Self

from amends.definition.job import Caller, Job
from amends.engine.requests import Invoke, Reply, Wait
from amends.runtime.driver import AsyncDriver, Driver, SyncDriver
from amends.runtime.live import LiveRun

if TYPE_CHECKING:
    from amends.testing.process import Process


class _Explored(Driver):
    process: "Process"
    writes_here = True

    def perform(self, run: LiveRun, job: Job, caller: Caller) -> Coroutine[Any, Any, Reply]:
        return self.process.perform(job, caller)

    async def _wait(self, run: LiveRun, request: Wait) -> None:
        until = request.until
        if until is None or run.detached:  # a real call is running, and takes real time
            await self.until_change(run, request.seen, until and max(0.0, until - self.clock.now()))
        self.process.check_alive()
        if until is not None and run.changes == request.seen:
            await self.blocking(partial(self.process.timeline.move_to, until))


class ExploredAsync(_Explored, AsyncDriver):
    """Serves an agent's async tool calls."""


class ExploredSync(_Explored, SyncDriver):
    """A branch runs only while its saga waits for it, and gives way before each attempt, so that attempts overlap."""

    moves_runs_together = False
    _in_branch = False

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._branches: list[tuple[float, int, Coroutine[Any, Any, object]]] = []
        self._turns = itertools.count()

    def unattended(self) -> Self:
        return self

    def runs_here(self, job: Job) -> bool:
        return True

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        return self.process.timeline.loops.free()

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        heappush(self._branches, (self.clock.now(), next(self._turns), work))

    async def invoke(self, run: LiveRun, request: Invoke) -> Reply:
        if self._in_branch and request.hook == "attempt":
            await _give_way(self.clock.now())
        return await super().invoke(run, request)

    async def _wait(self, run: LiveRun, request: Wait) -> None:
        if self._in_branch:
            await _give_way(request.until or self.clock.now())
            return
        while self._branches and (run.halt or run.changes == request.seen):
            if not run.halt and request.until is not None and request.until < self._branches[0][0]:
                break
            self._resume_branch()
        await super()._wait(run, request)

    def _resume_branch(self) -> None:
        time, _, branch = heappop(self._branches)
        self.process.timeline.move_to(time)
        self._in_branch = True
        try:
            heappush(self._branches, (branch.send(None), next(self._turns), branch))
        except StopIteration:
            pass
        finally:
            self._in_branch = False


@coroutine
def _give_way(until: float) -> Generator[float, None, None]:
    yield until
