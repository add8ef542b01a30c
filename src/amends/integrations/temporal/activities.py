"""The worker's side: running the engine's jobs as activities, and keeping their time limits."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from pydantic_core import to_json
from temporalio import activity
from temporalio.client import AsyncActivityCancelledError, WorkflowHandle, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError

from amends.core import events as ev
from amends.definition.bindings import Bindings, Memory
from amends.definition.compatibility import (
    arguments_incompatibility,
    gates_to_add,
    rules_incompatibility,
    saga_incompatibility,
)
from amends.definition.job import Job
from amends.definition.saga import Saga
from amends.definition.step_job import job_for
from amends.definition.tool import Tool
from amends.engine.requests import Invoke, Reply
from amends.engine.run import Settings
from amends.integrations.temporal import keys, wire
from amends.integrations.temporal.journal import Journal, Snapshot, query, read_blob
from amends.integrations.temporal.reports import report_of
from amends.report.model import Report
from amends.report.subjects import subject_of
from amends.runtime.logs import log
from amends.runtime.pool import Pool
from amends.runtime.registry import Registry
from amends.runtime.threads import call_awaiting

_GRACE = 0.05  # seconds for a cancelled call to end, before it counts as overdue
_MOST_REMEMBERED = 256  # runs; a worker never hears that one has finished
_UNREACHABLE = (RPCError, WorkflowQueryFailedError)
_OBSERVERS = ("policy", "approver", "on_attention", "on_event")


class Activities:
    def __init__(self, registry: Registry, settings: Settings, observers: Mapping[str, Callable[[Any], Any]]) -> None:
        self._registry, self._settings, self._observers = registry, settings, observers
        self._pool = Pool()
        self._memories: OrderedDict[str, Memory] = OrderedDict()  # by nonce

    @activity.defn(name=wire.ADMIT)
    async def admit(self, events: RawValue) -> RawValue:
        state = Journal.parse(_run_id(), events.payload.data).state()
        saga = self._registry.saga_of(state)
        obstacle = saga_incompatibility(state, saga, self._registry.provide)
        gates = [] if obstacle else gates_to_add(state, state.at, saga, {})
        return wire.Terms(
            settings=self._settings,
            has_on_event="on_event" in self._observers,
            obstacle=obstacle,
            gates=cast("list[ev.GatesAdded]", gates),
        ).pack()

    @activity.defn(name=wire.RECALL)
    async def recall(self, given: RawValue, offset: int) -> RawValue:
        snapshot = Snapshot.unpack(given)
        source = activity.client().get_workflow_handle(snapshot.workflow_id, run_id=snapshot.execution)
        return await query(source, "slice", wire.EVENTS, offset)

    @activity.defn(name=wire.CALL)
    async def call(self, given: RawValue) -> RawValue:
        """Outlasts its own cancellation: a worker that shuts down lets its calls end, and says how they did."""
        task, limit = asyncio.create_task(self._answer(given)), activity.info().heartbeat_timeout
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=limit.total_seconds() / 4 if limit else None)
            if task.done():
                return task.result().pack()
            if limit:
                activity.heartbeat()

    async def _answer(self, given: RawValue) -> wire.Answer:
        began, info = time.monotonic(), activity.info()
        try:
            if given.payload.data.startswith(b'{"parcel"'):
                size = wire.Parcel.unpack(given).parcel
                given = wire.raw(await read_blob(_workflow(), int(info.activity_id), size))
            work = wire.Work.unpack(given)
            request, saga = work.request, self._registry.sagas.get((work.saga, work.version))
            if saga is None or not self._fits(saga, work):
                return wire.Answer()
            memory = self._memories.get(work.nonce) or Memory(salt=work.nonce)
            if work.unstored and request.hook not in _OBSERVERS and request.step not in memory.results:
                return wire.Answer(note="forgotten")
            view = _View()
            if request.hook in _OBSERVERS or (not info.is_local and _names_report(saga, request)):
                await view.read(work)
        except _UNREACHABLE:
            return wire.Answer()

        if request.hook == "attempt" and not await _still_wanted():
            await _tell(wire.Answer(reply=Reply("withdrawn", delay=0.0)))
            return wire.Answer()
        bindings = Bindings(_run_id(), saga, memory, work.context, self._registry.provide, self._observers, time.time)
        job = job_for(bindings, request, view)
        reply = await self._run(job)
        if reply.exception is not None and request.hook in _OBSERVERS:
            log(logging.WARNING, f"{request.hook} raised", run_id=_run_id(), error=type(reply.exception).__name__)
        answer = _fitted(reply, work, saga, memory)
        self._remember(work.nonce, memory)

        if request.hook == "idempotency_key" and reply.ending == "succeeded":
            tool = _tool(saga, request).name
            try:
                answer.holder = await keys.claim(
                    activity.client(), info.task_queue, _run_id(), work.nonce, tool, reply.value
                )
            except _UNREACHABLE:
                return wire.Answer()
        limit = info.heartbeat_timeout
        was_slow = limit is not None and time.monotonic() - began > limit.total_seconds() / 2
        # Temporal drops the result of an activity that it has given up, as it may have this one.
        if request.hook == "attempt" and was_slow and not await _tell(answer):
            log(logging.ERROR, "a late outcome may be lost", run_id=_run_id(), step=request.step, outcome=reply.ending)
        return answer

    def _fits(self, saga: Saga, work: wire.Work) -> bool:
        """The worker that admitted the run may have had other code than this one."""
        request = work.request
        if request.hook in _OBSERVERS:
            return request.hook in self._observers
        recorded, today = work.rules, saga.rules.get(request.step)
        if recorded is None or today is None or rules_incompatibility(recorded, today):
            return False
        if recorded != today and recorded != recorded.with_gates_of(today):
            return False
        return request.hook != "attempt" or not arguments_incompatibility(_tool(saga, request), request.arguments)

    def _remember(self, nonce: str, memory: Memory) -> None:
        self._memories.pop(nonce, None)
        if memory.results or memory.errors:
            self._memories[nonce] = memory
            if len(self._memories) > _MOST_REMEMBERED:
                self._memories.popitem(last=False)

    async def _run(self, job: Job) -> Reply:
        task = asyncio.create_task(job.run(partial(call_awaiting, self._pool)))
        is_attempt = job.request.hook == "attempt"
        await asyncio.wait([task], timeout=job.timeout)
        if task.done():
            return task.result()
        timed_out = job.timed_out(still_running=False)
        if job.is_async or not is_attempt:
            task.cancel()
            await asyncio.wait([task], timeout=_GRACE)
        if not (task.done() or is_attempt):
            return timed_out
        overdue = wire.Answer(reply=replace(timed_out, ending="overdue", exception=None))
        while not task.done() and not await _tell(overdue):
            await asyncio.wait([task], timeout=1)
        reply = await task
        return timed_out if reply.ending == "unknown" and isinstance(reply.exception, asyncio.CancelledError) else reply


class _View:
    """The run as it was when the work was handed out. It is read by a query, to keep copies out of the history."""

    async def read(self, work: wire.Work) -> None:
        info, request = activity.info(), work.request
        self._namespace, self._workflow_id = info.namespace, info.workflow_id or ""
        self._journal = Journal.parse(_run_id(), await read_blob(_workflow(), wire.EVENTS, work.size))
        if request.hook == "on_event":
            entries = self._journal.entries()
            request.subject = [entries[index] for index in request.subject]
        elif request.hook == "approver":
            request.subject = ev.ApprovalRequested(**request.subject)

    def report(self) -> Report:
        return report_of(self._journal.state(), time.time(), self._namespace, self._workflow_id)

    def subject(self, request: Invoke) -> Any:
        if request.hook == "on_attention":
            return self.report()
        return subject_of(self._journal.state(), request, self.report)


def _fitted(reply: Reply, work: wire.Work, saga: Saga, memory: Memory) -> wire.Answer:
    """The reply as data alone, within the room that the run has for it."""
    request, reply = work.request, replace(reply, live=None, exception=None)
    if reply.error is not None and work.room == wire.SMALLEST_ROOM:
        reply.error = ev.Fault(message=reply.error.message)
    if len(to_json(reply.value)) <= work.room:
        return wire.Answer(reply=reply)
    why = f"it is over the {work.room:,} bytes that this run has room for on Temporal"
    if request.hook not in ("attempt", "lookup"):
        return wire.Answer(
            reply=Reply("failed", error=ev.Fault(message=f"its answer is refused: {why}")), note="oversize"
        )
    if request.kind == "action":
        memory.results[request.step], reply.unstored = _tool(saga, request).result_codec.load(reply.value), why
    return wire.Answer(reply=replace(reply, value=None))


def _tool(saga: Saga, request: Invoke) -> Tool:
    return saga.tools[request.step].option(request.option)


def _names_report(saga: Saga, request: Invoke) -> bool:
    return "report" in saga.tools[request.step].named_by_hooks | _tool(saga, request).named_by_hooks


def _run_id() -> str:
    return (activity.info().workflow_id or "").removesuffix(wire.UNDO)


def _workflow() -> WorkflowHandle[Any, Any]:
    info = activity.info()
    return activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)


async def _still_wanted() -> bool:
    """A frozen worker's open poll takes a task too. By the time it thaws, another may have made the call."""
    info = activity.info()
    if info.heartbeat_timeout and datetime.now(UTC) - info.scheduled_time > info.heartbeat_timeout / 2:
        try:
            await activity.client().get_async_activity_handle(task_token=info.task_token).heartbeat()
        except (RPCError, AsyncActivityCancelledError):
            return False
    return True


async def _tell(answer: wire.Answer) -> bool:
    try:
        await _workflow().signal("heard", args=[int(activity.info().activity_id), answer.pack()])
    except RPCError:
        return False
    return True
