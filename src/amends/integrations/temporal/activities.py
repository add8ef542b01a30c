"""The worker's side: the activities that admit a run and make its calls."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError, WorkflowHandle, WorkflowQueryFailedError
from temporalio.common import RawValue
from temporalio.service import RPCError

from amends.adapters.driver import Answer, Journal, Reply, View, Work, Worker, get_logger
from amends.integrations.temporal import executions, keys, messages
from amends.integrations.temporal.messages import Snapshot, pack, raw, unpack
from amends.integrations.temporal.reports import report_of

_UNREACHABLE = (RPCError, WorkflowQueryFailedError)


class Activities:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    @activity.defn(name=messages.ADMIT)
    async def admit(self, events: RawValue) -> RawValue:
        return pack(self._worker.admit(Journal(_run_id(), events.payload.data)))

    @activity.defn(name=messages.RECALL)
    async def recall(self, given: RawValue, offset: int) -> RawValue:
        """Returns one slice of the events that were too large for a workflow's input."""
        snapshot = unpack(given, Snapshot)
        return raw(await executions.earlier_events(activity.client(), snapshot, offset, offset + messages.LARGE))

    @activity.defn(name=messages.CALL)
    async def call(self, given: RawValue) -> RawValue:
        """Outlasts its own cancellation, so that a worker that shuts down lets its calls end and says how they did."""
        task, limit = asyncio.create_task(self._answer(given)), activity.info().heartbeat_timeout
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task], timeout=limit.total_seconds() / 4 if limit else None)
            if task.done():
                return pack(task.result())
            if limit:
                activity.heartbeat()

    async def _answer(self, given: RawValue) -> Answer:
        began, info, run_id, journal = time.monotonic(), activity.info(), _run_id(), None
        try:
            if given.payload.data.isdigit():  # The work was too large to send, and this is its size.
                given = raw(await executions.slices(_workflow(), int(info.activity_id), 0, int(given.payload.data)))
            work = unpack(given, Work)
            if refusal := self._worker.refusal(run_id, work):
                return refusal
            if not info.is_local and self._worker.looks_at_run(
                run_id, work
            ):  # A query keeps copies out of the history.
                journal = Journal(run_id, await executions.slices(_workflow(), messages.EVENTS, 0, work.size))
        except _UNREACHABLE:
            return Answer()
        request = work.request
        if request.hook == "attempt" and not await _still_wanted():
            await _tell(Answer(reply=Reply("withdrawn", delay=0.0)))
            return Answer()
        report = partial(report_of, now=time.time(), namespace=info.namespace, workflow_id=info.workflow_id or "")
        answer = await self._worker.serve(run_id, work, View(journal, report), _tell)
        assert answer.reply is not None
        if request.hook == "idempotency_key" and answer.reply.ending == "succeeded" and work.rules is not None:
            key = work.rules.options[request.option].tool, answer.reply.value
            try:
                answer.holder = await keys.claim(activity.client(), info.task_queue, run_id, work.start.nonce, key)
            except _UNREACHABLE:
                return Answer()
        was_slow = info.heartbeat_timeout and time.monotonic() - began > info.heartbeat_timeout.total_seconds() / 2
        # Temporal drops the result of an activity that it has given up, as it may have this one.
        if request.hook == "attempt" and was_slow and not await _tell(answer):
            get_logger(run_id=run_id).error(
                "a late outcome may be lost", step=request.step, outcome=answer.reply.ending
            )
        return answer


def _run_id() -> str:
    return (activity.info().workflow_id or "").removesuffix(messages.UNDO)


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


async def _tell(answer: Answer) -> bool:
    try:
        await _workflow().signal("outcome", args=[int(activity.info().activity_id), pack(answer)])
    except RPCError:
        return False
    return True
