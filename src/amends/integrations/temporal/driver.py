"""Serving the engine's requests inside a workflow: calls and hooks are activities, and waits are timers.

An event is as durable as the workflow task that emitted it, and so is stored before any activity that follows begins.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, TimeoutError, TimeoutType

from amends.core import events as ev
from amends.core.rules import Kind
from amends.engine.drive import MAX_PARALLEL
from amends.engine.requests import Commit, Invoke, Procedure, Reply, Spawn, Wait
from amends.engine.run import Run
from amends.integrations.temporal import wire
from amends.integrations.temporal.decisions import NO_SETTINGS
from amends.integrations.temporal.journal import Journal

_ONCE = RetryPolicy(maximum_attempts=1)
_FOR_EVER = timedelta(days=3650)  # the worker keeps a call's timeout, and heartbeats show that it is alive
_LOCAL = ("arguments", "backoff")  # pure and quick, so not worth a workflow task of their own
_RECORDED = ("attempt", "lookup", "arguments", "snapshot")
_LONG_HISTORY, _LONGEST_HISTORY = 4_000, 40_000  # Temporal ends a workflow at 51,200 events


class WindDown(Exception):
    """Ends a turn as letting go of a run does: calls in flight end, and no other is made."""


@dataclass
class _Flight:
    request: Invoke
    answered: "asyncio.Future[Reply | None]" = field(default_factory=asyncio.Future)
    heard: Reply | None = None  # by signal, in case the activity is given up
    lost: bool = False


class Driver:
    def __init__(self, journal: Journal, announced: int) -> None:
        self.journal, self.announced = journal, announced
        self.run = Run(journal.state(), NO_SETTINGS, workflow.time())
        # Until a worker says otherwise, it may have the results that could not be stored.
        self._remembered = {name for name, step in self.run.state.steps.items() if step.action.unstored}
        self.run.remembered = self._remembered
        self.has_on_event = False
        self.setbacks = 0  # turns in a row that were wound down with no call made
        self.parcels: dict[int, bytes] = {}
        self._inherited = len(journal.text)
        self._activities = 0
        self._flights: dict[int, _Flight] = {}
        self._lost: set[tuple[str, Kind]] = set()

    async def take_turn(self, procedure: Procedure[None]) -> bool:
        """Drives the run as a new owner would. False if that was wound down."""
        run = self.run
        run.worker, run.halt = f"temporal:{run.state.seq}", None
        run.asked.clear()
        run.asked_for_attention.clear()
        try:
            await self._drive(procedure)
        except WindDown:
            while run.busy:
                await self.wait(None)
            run.detached -= self._lost
            self._lost.clear()
            self.setbacks += 1
            return False
        self.setbacks = 0
        return True

    async def _drive(self, procedure: Procedure[None]) -> None:
        resume: Callable[[Any], Any] = procedure.send
        answer: Any = None
        with closing(procedure):
            while True:
                self.run.now = workflow.time()
                try:
                    request = resume(answer)
                except StopIteration:
                    return
                finally:
                    self._store()
                try:
                    resume, answer = procedure.send, await self._serve(request)
                except WindDown as reason:
                    resume, answer = procedure.throw, reason

    async def _serve(self, request: Commit | Wait | Spawn | Invoke) -> Reply | None:
        if isinstance(request, Invoke):
            return await (self._attempt(request) if request.hook == "attempt" else self._hook(request))
        if isinstance(request, Spawn):
            asyncio.create_task(self._drive(request.procedure))  # noqa: RUF006 (a workflow's loop keeps its tasks)
        elif isinstance(request, Wait):
            self._wind_down_if_full()
            if self.run.changes == request.seen:
                await self.wait(request.until)
        else:
            if self.has_on_event:
                self.run.unannounced += range(self.announced, len(self.journal.events))
            self.announced = len(self.journal.events)
        return None

    def _store(self) -> None:
        if pending := self.run.pending:
            self.journal.events.extend(pending)
            self.run.stored(len(pending))

    def adopt(self, events: list[ev.Event]) -> None:
        """Takes in what was decided outside the turn."""
        if events:
            self.journal.events.extend(events)
            self.run.rebase(self.journal.events)

    async def wait(self, until: float | None) -> None:
        """Until then, or until the run changes."""
        changed = asyncio.Event()
        ring, waiters = changed.set, self.run.waiters
        delay = None if until is None else max(0.001, until - workflow.time())
        timer = None if delay is None else asyncio.get_running_loop().call_later(delay, ring)
        waiters.append(ring)
        try:
            await changed.wait()
        finally:
            if ring in waiters:
                waiters.remove(ring)
        if timer is not None:
            timer.cancel()

    def history_is_full(self) -> bool:
        """A new execution would lose track of an overdue call, so that is waited for as long as can be."""
        info = workflow.info()
        length = info.get_current_history_length()
        if self.run.detached or not info.is_continue_as_new_suggested():
            return length > _LONGEST_HISTORY
        return length > _LONG_HISTORY or info.get_current_history_size() > 2 * self._inherited

    def _wind_down_if_full(self) -> None:
        if self.history_is_full():
            self._wind_down()

    def _wind_down(self) -> WindDown:
        self.run.stop(reason := WindDown())
        return reason

    async def _hook(self, request: Invoke) -> Reply:
        answer = await self._execute(self._next_number(), request, local=request.hook in _LOCAL)
        if answer is not None and answer.note == "oversize" and request.hook in _LOCAL:
            answer = await self._execute(self._next_number(), request, local=False)
        if answer is None or answer.reply is None:
            if request.hook == "on_event":
                self.announced = min(self.announced, *request.subject)
            raise self._wind_down()
        if answer.holder is not None:
            self.run.keys_taken[self.run.state.steps[request.step].rules.tool, answer.reply.value] = answer.holder
        return answer.reply

    async def _attempt(self, request: Invoke) -> Reply:
        number = self._next_number()
        flight = self._flights[number] = _Flight(request)
        asyncio.create_task(self._follow(number, flight))  # noqa: RUF006
        reply = await flight.answered
        if reply is None:  # left in flight, for the next turn to take over
            self._lost.add((request.step, request.kind))
            self.run.detached |= self._lost
            raise self._wind_down()
        self._wind_down_if_full()
        return reply

    async def _follow(self, number: int, flight: _Flight) -> None:
        request = flight.request
        answer = await self._execute(number, request, local=False)
        if answer is None:
            reply = flight.heard
        elif (reply := answer.reply) is None:
            reply = Reply("withdrawn", delay=0.0)
            self._wind_down()
        else:
            self.setbacks = 0
        if reply is None:
            flight.lost = True
        else:
            del self._flights[number]
        if flight.answered.done():
            self.run.detached.discard((request.step, request.kind))
            self._land_late(request, reply)
        else:
            flight.answered.set_result(reply)

    def hear(self, number: int, reply: Reply) -> None:
        """A worker says that an attempt is overdue, or how a slow one ended."""
        if (flight := self._flights.get(number)) is None:
            return
        if reply.ending == "overdue":
            if not flight.answered.done():
                self.run.detached.add((flight.request.step, flight.request.kind))
                flight.answered.set_result(reply)
        elif flight.lost:
            self._land_late(self._flights.pop(number).request, reply)
        else:
            flight.heard = reply

    def _land_late(self, request: Invoke, reply: Reply | None) -> None:
        if reply is not None and request.late is not None:
            self.run.now = workflow.time()
            request.late(reply)
            self._store()
        self.run.touch()

    def _next_number(self) -> int:
        self._activities += 1
        return self._activities

    async def _execute(self, number: int, request: Invoke, local: bool) -> wire.Answer | None:
        """None if nobody can say whether the activity ran."""
        room = self._room(request)
        work = self._work(request, min(room, wire.SMALL) if local else room).pack()
        options: dict[str, Any] = {
            "activity_id": str(number),
            "result_type": RawValue,
            "retry_policy": _ONCE,
            "start_to_close_timeout": _FOR_EVER,
            "summary": _summary(request),
        }
        if local:
            handle = workflow.start_local_activity(wire.CALL, work, **options)
        else:
            if (size := len(work.payload.data)) > wire.SMALL:
                self.parcels[number], work = work.payload.data, wire.Parcel(parcel=size).pack()
            lease, queueing = (
                timedelta(seconds=each) for each in (self.run.settings.lease, self.run.settings.queueing)
            )
            # A call that queues for longer is withdrawn, so that its approval, check and window are judged afresh.
            limit = queueing if request.hook == "attempt" else None
            handle = workflow.start_activity(
                wire.CALL, work, heartbeat_timeout=lease, schedule_to_start_timeout=limit, **options
            )
        try:
            answer = wire.Answer.unpack(await handle)
        except ActivityError as error:
            never_began = isinstance(error.cause, TimeoutError) and error.cause.type == TimeoutType.SCHEDULE_TO_START
            return wire.Answer() if never_began else None
        finally:
            self.parcels.pop(number, None)
        if answer.note == "forgotten":
            self._remembered.discard(request.step)
        elif answer.reply is not None and answer.reply.unstored:
            self._remembered.add(request.step)
        return answer

    def _room(self, request: Invoke) -> int:
        if request.hook not in _RECORDED:
            return wire.LARGE
        state = self.run.state
        at_once = min(MAX_PARALLEL, len(state.steps)) if state.start.parallel else 1
        return min(wire.LARGE, max(wire.SMALLEST_ROOM, (wire.BUDGET - len(self.journal.text)) // at_once))

    def _work(self, request: Invoke, room: int) -> wire.Work:
        start, step = self.run.state.start, self.run.state.steps.get(request.step)
        undoing = step.compensation if step and request.kind == "compensation" and request.hook != "backoff" else None
        return wire.Work(
            saga=start.saga or "",
            version=start.version or 0,
            nonce=start.nonce,
            context=start.context,
            rules=step.declared if step else None,
            unstored=bool(undoing and undoing.rules.needs_result and request.step in self._remembered),
            room=room,
            size=len(self.journal.text),
            request=replace(request, late=None),
        )


def _summary(request: Invoke) -> str:
    """Cut so that it fits Temporal's 400 bytes, whatever the characters."""
    return f"{request.step[:24]} {request.kind if request.hook == 'attempt' else request.hook}".strip()
