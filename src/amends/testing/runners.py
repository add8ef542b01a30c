"""The explorer's runners, which wait in virtual time and take a parallel saga's branches in a fixed order."""

import asyncio
import itertools
from collections.abc import Coroutine, Generator
from functools import partial
from heapq import heappop, heappush
from types import coroutine
from typing import Any, Protocol

from amends import Clock
from amends.adapters.runner import Caller, Invocation, LiveRun, Pool, Reply, Runner, Wait, standard_runners
from amends.testing.timeline import Timeline


class FaultyProcess(Protocol):
    """Makes the calls, with their faults, and may die of one."""

    timeline: Timeline

    async def perform(self, invocation: Invocation, caller: Caller) -> Reply: ...

    def check_alive(self) -> None: ...


def explorer_runners(process: FaultyProcess, pool: Pool, clock: Clock) -> tuple[Runner, Runner]:
    sync, aio = standard_runners(pool, clock)
    return _OrderedRunner(process, sync), _VirtualTimeRunner(process, aio)


class _VirtualTimeRunner:
    """Gives calls to the process, and moves the timeline in place of sleeping. The rest is a standard runner's."""

    writes_here = True
    recovers_concurrently = False

    def __init__(self, process: FaultyProcess, standard: Runner) -> None:
        self._process, self._timeline, self._standard = process, process.timeline, standard
        self.start_on_thread, self.blocking = standard.start_on_thread, standard.blocking
        self.waiter, self.until_change, self.shielded = standard.waiter, standard.until_change, standard.shielded

    def runs_here(self, invocation: Invocation, unattended: bool) -> bool:
        return self._standard.runs_here(invocation, unattended)

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        return self._standard.loop_for(run)

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        self._standard.spawn(work)

    async def perform(self, run: LiveRun, invocation: Invocation, caller: Caller) -> Reply:
        return await self._process.perform(invocation, caller)

    async def wait(self, run: LiveRun, request: Wait) -> None:
        until = request.until
        if until is None or run.detached:  # A real call is running, and takes real time.
            await self.until_change(run, request.seen, until and max(0.0, until - self._timeline.now()))
        self._process.check_alive()
        if until is not None and run.changes == request.seen:
            await self.blocking(partial(self._timeline.move_to, until))


class _OrderedRunner(_VirtualTimeRunner):
    """Runs a branch only while its saga waits for it. A branch gives way before each attempt, so attempts overlap."""

    _in_branch = False

    def __init__(self, process: FaultyProcess, standard: Runner) -> None:
        super().__init__(process, standard)
        self._branches: list[tuple[float, int, Coroutine[Any, Any, object]]] = []
        self._turns = itertools.count()

    def runs_here(self, invocation: Invocation, unattended: bool) -> bool:
        return True

    def loop_for(self, run: LiveRun) -> asyncio.AbstractEventLoop:
        return self._timeline.loops.free()

    def spawn(self, work: Coroutine[Any, Any, object]) -> None:
        heappush(self._branches, (self._timeline.now(), next(self._turns), work))

    async def perform(self, run: LiveRun, invocation: Invocation, caller: Caller) -> Reply:
        if self._in_branch and invocation.request.hook == "attempt":
            await _give_way(self._timeline.now())
        return await super().perform(run, invocation, caller)

    async def wait(self, run: LiveRun, request: Wait) -> None:
        if self._in_branch:
            await _give_way(request.until or self._timeline.now())
            return
        while self._branches and (run.halt or run.changes == request.seen):
            if not run.halt and request.until is not None and request.until < self._branches[0][0]:
                break
            self._resume_branch()
        await super().wait(run, request)

    def _resume_branch(self) -> None:
        time, _, branch = heappop(self._branches)
        self._timeline.move_to(time)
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
