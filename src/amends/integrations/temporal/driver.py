"""The driver contract inside a workflow: calls and hooks are activities, and waits are timers.

An event is as durable as the workflow task that emitted it, and so is stored before any activity that follows begins.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, cast

import msgspec
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType

from amends.adapters import driver as engine
from amends.adapters.driver import Admission, Answer, Invoke, Journal, Procedure, Reply, ev
from amends.integrations.temporal import messages

_ONCE = RetryPolicy(maximum_attempts=1)
_FOR_EVER = timedelta(days=3650)  # The worker keeps a call's timeout, and heartbeats show that it is alive.
_RECORDED = ("attempt", "lookup", "arguments", "snapshot")  # The answers of these stay in the run's events.
_LONG_HISTORY, _LONGEST_HISTORY = 4_000, 40_000  # Temporal ends a workflow at 51,200 events.


class _Stopped(Exception):
    """Lets go of the run: calls that are running end, and no other is made until it is driven again."""


@dataclass
class _Attempt:
    request: Invoke
    reply: "asyncio.Future[Reply | None]" = field(default_factory=asyncio.Future)
    signalled: Reply | None = None  # Its worker sent this, in case Temporal has given the activity up.
    lost: bool = False


class Driver:
    def __init__(self, journal: Journal, announced: int) -> None:
        self.journal, self._queued = journal, announced
        self.run = engine.Run(journal.state(), engine.NO_SETTINGS, workflow.time())
        # Until a worker says otherwise, it may have the results that could not be stored.
        self._remembered = {name for name, step in self.run.state.steps.items() if step.action.unstored}
        self.run.remembered = self._remembered
        self.stalls = 0  # The run was stopped this many times in a row with no call made.
        self.large_payloads: dict[int, bytes] = {}  # Workers read these by query, by the number of their activity.
        self._has_on_event, self._inherited_size, self._last_number = False, len(journal.text), 0
        self._attempts: dict[int, _Attempt] = {}

    @property
    def announced(self) -> int:
        """The number of events that `on_event` has had. A run that is stopped can leave later ones in its queue."""
        return min([self._queued, *cast("list[int]", self.run.unannounced)])

    async def drive(self, admission: Admission, procedure: Procedure[None]) -> bool:
        """Drives the run as a new owner would. Returns False if it had to be stopped before the procedure's end."""
        run, self._has_on_event = self.run, admission.has_on_event
        run.restart(f"temporal:{run.state.seq}", admission.settings)
        try:
            await self._serve_all(procedure)
        except _Stopped:
            while run.busy:
                await self.sleep(None)
            for lost in (attempt for attempt in self._attempts.values() if attempt.lost):
                run.deliver(lost.request, None, workflow.time())
            return False
        return True

    async def _serve_all(self, procedure: Procedure[None]) -> None:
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
                except _Stopped as reason:
                    resume, answer = procedure.throw, reason

    async def _serve(self, request: engine.Request) -> Reply | None:
        if isinstance(request, Invoke):
            return await (self._attempt(request) if request.hook == "attempt" else self._hook(request))
        if isinstance(request, engine.Spawn):
            asyncio.create_task(self._serve_all(request.procedure))  # noqa: RUF006 (a workflow's loop keeps its tasks)
        elif isinstance(request, engine.Wait):
            self._stop_if_history_is_full()
            await self.sleep(request.until, request.seen)
        else:
            self.run.announce(range(self._queued, len(self.journal.events)) if self._has_on_event else ())
            self._queued = len(self.journal.events)
        return None

    def _store(self) -> None:
        self.journal.extend(self.run.pending)
        self.run.stored(len(self.run.pending))

    def adopt(self, events: list[ev.Event]) -> None:
        """Takes in events that no procedure emitted, such as a person's decision."""
        if events:
            self.run.rebase(self.journal.extend(events).events)

    async def sleep(self, until: float | None, seen: int | None = None) -> None:
        """Waits until that time, or until the run changes."""
        woken = asyncio.Event()
        if self.run.watch(self.run.changes if seen is None else seen, woken.set):
            delay = None if until is None else max(0.001, until - workflow.time())
            timer = None if delay is None else asyncio.get_running_loop().call_later(delay, woken.set)
            await woken.wait()
            self.run.unwatch(woken.set)
            if timer is not None:
                timer.cancel()

    def history_is_full(self) -> bool:
        """A new execution would lose track of an overdue call, so that is waited for as long as can be."""
        info = workflow.info()
        length = info.get_current_history_length()
        if self.run.detached or not info.is_continue_as_new_suggested():
            return length > _LONGEST_HISTORY
        return length > _LONG_HISTORY or info.get_current_history_size() > 2 * self._inherited_size

    def _stop_if_history_is_full(self) -> None:
        if self.history_is_full():
            self._stop()

    def _stop(self) -> _Stopped:
        self.run.stop(reason := _Stopped())
        return reason

    async def _hook(self, request: Invoke) -> Reply:
        step = self.run.state.steps.get(request.step)
        is_default_target = step and request.hook == "target" and "target" not in step.rules.action.hooks
        local = request.hook in ("arguments", "backoff") or bool(is_default_target)  # These are pure and quick.
        answer = await self._execute(self._next_number(), request, local)
        if local and answer is not None and answer.note == "oversize":
            answer = await self._execute(self._next_number(), request, local=False)
        if answer is None or answer.reply is None:
            if request.hook == "on_event":
                self._queued = min(self._queued, *request.subject)
            raise self._stop()
        if step and answer.holder is not None:
            self.run.refuse_key((step.rules.tool, answer.reply.value), answer.holder)
        return answer.reply

    async def _attempt(self, request: Invoke) -> Reply:
        number = self._next_number()
        attempt = self._attempts[number] = _Attempt(request)
        asyncio.create_task(self._follow(number, attempt))  # noqa: RUF006
        if (reply := await attempt.reply) is None:  # It stays in flight, and is taken over by the next `drive`.
            self.run.detach(request)
            raise self._stop()
        self._stop_if_history_is_full()
        return reply

    async def _follow(self, number: int, attempt: _Attempt) -> None:
        """Waits for an attempt's activity, also after its procedure has been told that it is overdue."""
        answer = await self._execute(number, attempt.request, local=False)
        if answer is None:
            reply = attempt.signalled
        elif (reply := answer.reply) is None:
            reply = Reply("withdrawn", delay=0.0)
            self._stop()
        else:
            self.stalls = 0
        attempt.lost = reply is None
        if not attempt.lost:
            del self._attempts[number]
        if attempt.reply.done():
            self._deliver(attempt.request, reply)
        else:
            attempt.reply.set_result(reply)

    def hear(self, number: int, reply: Reply) -> None:
        """Takes a worker's word that an attempt is overdue, or of how a slow one ended."""
        if (attempt := self._attempts.get(number)) is None:
            return
        if reply.ending == "overdue":
            if not attempt.reply.done():
                self.run.detach(attempt.request)
                attempt.reply.set_result(reply)
        elif attempt.lost:
            self._deliver(self._attempts.pop(number).request, reply)
        else:
            attempt.signalled = reply

    def _deliver(self, request: Invoke, reply: Reply | None) -> None:
        self.run.deliver(request, reply, workflow.time())
        self._store()

    def _next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    async def _execute(self, number: int, request: Invoke, local: bool) -> Answer | None:
        """Runs one activity. Returns None if nobody can say whether it ran."""
        work, settings = messages.pack(self._work(request, local)), self.run.settings
        options: dict[str, Any] = {
            "activity_id": str(number),
            "result_type": RawValue,
            "retry_policy": _ONCE,
            "start_to_close_timeout": _FOR_EVER,
            # The name is cut so that the summary fits Temporal's 400 bytes, whatever its characters.
            "summary": f"{request.step[:24]} {request.kind if request.hook == 'attempt' else request.hook}".strip(),
        }
        if not local:
            if (size := len(work.payload.data)) > messages.SMALL:
                self.large_payloads[number], work = work.payload.data, messages.pack(size)
            options["heartbeat_timeout"] = timedelta(seconds=settings.lease)
            if request.hook == "attempt":  # One that queues for longer is withdrawn, and its preconditions judged anew.
                options["schedule_to_start_timeout"] = timedelta(seconds=settings.queueing)
        execute = workflow.execute_local_activity if local else workflow.execute_activity
        try:
            answer = messages.unpack(await execute(messages.CALL, work, **options), Answer)
        except ActivityError as error:
            return Answer() if never_began(error.cause) else None
        finally:
            self.large_payloads.pop(number, None)
        if answer.note == "forgotten":
            self._remembered.discard(request.step)
        elif answer.reply is not None and answer.reply.unstored:
            self._remembered.add(request.step)
        return answer

    def _work(self, request: Invoke, local: bool) -> engine.Work:
        state, size = self.run.state, len(self.journal.text)
        step, room = state.steps.get(request.step), messages.SMALL if local else messages.LARGE
        if request.hook in _RECORDED:
            at_once = min(engine.MAX_PARALLEL, len(state.steps)) if state.start.parallel else 1
            room = min(room, max(engine.SMALLEST_ROOM, (messages.BUDGET - size) // at_once))
        undoing = step.compensation if step and request.kind == "compensation" and request.hook != "backoff" else None
        return engine.Work(
            request=replace(request, late=None),
            start=msgspec.structs.replace(state.start, steps=None, input=None),
            rules=step.declared if step else None,
            needs_memory=bool(undoing and undoing.rules.needs_result and request.step in self._remembered),
            room=room,
            size=size,
        )


def never_began(cause: BaseException | None) -> bool:
    """Tells whether an activity failed because no worker took it, or because one of another release did."""
    if isinstance(cause, TimeoutError):
        return cause.type == TimeoutType.SCHEDULE_TO_START
    return isinstance(cause, ApplicationError) and cause.type == "NotFoundError" and "not registered" in cause.message
