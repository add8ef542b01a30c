"""Reading a workflow execution of format 1 from its Temporal history, with no worker and without replaying it."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHandle
from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext, DataConverter, WorkflowSerializationContext

from amends.adapters.driver import Answer, Decision, Journal
from amends.integrations.temporal import messages
from amends.integrations.temporal.driver import never_began
from amends.integrations.temporal.messages import Snapshot
from amends.integrations.temporal.old_run import OldRun, upgraded

HANDED_OVER = "amends was upgraded, and the run goes on in a new execution"
_ADMIT, _CALL, _RECALL = "amends.admit", "amends.call", "amends.recall"
_ENDINGS = ("activity_task_completed", "activity_task_failed", "activity_task_timed_out")
_NEWS = (*_ENDINGS, "workflow_execution_signaled", "workflow_execution_cancel_requested")
_LAST_SNAPSHOTS = {"workflow_execution_completed": "result", "workflow_execution_continued_as_new": "input"}
_CLOSINGS = ("completed", "canceled", "terminated", "failed", "timed_out")


async def read_old_execution(client: Client, handle: WorkflowHandle[Any, Any]) -> tuple[Snapshot, Journal, bool]:
    """Returns a snapshot, the run's events, and whether it has closed other than to go on in a new execution."""
    history = [event async for event in handle.fetch_history_events()]
    journal, announced = await OldHistory(client, handle.id, history).read()
    kind, last = _kind(history[-1])
    closed = kind in (f"workflow_execution_{each}" for each in _CLOSINGS) and getattr(last, "reason", "") != HANDED_OVER
    size = len(journal.text)
    return (
        Snapshot(announced=announced, workflow_id=handle.id, execution=handle.run_id or "", size=size),
        journal,
        closed,
    )


def _kind(event: HistoryEvent) -> tuple[str, Any]:
    name = event.WhichOneof("attributes") or "event_id"
    return name.removesuffix("_event_attributes"), getattr(event, name)


class OldHistory:
    def __init__(self, client: Client, workflow_id: str, history: Sequence[HistoryEvent]) -> None:
        self._client, self._id, self._history = client, workflow_id, history
        self._run_id = workflow_id.removesuffix(messages.UNDO)
        self._started = history[0].workflow_execution_started_event_attributes

    async def read(self) -> tuple[Journal, int]:
        """Returns the run's events, and how many of them `on_event` has had."""
        kind, last = _kind(self._history[-1])
        if kind in _LAST_SNAPSHOTS and "events" in (end := await self._json(getattr(last, _LAST_SNAPSHOTS[kind]))):
            return upgraded(self._run_id, end["events"]), end["announced"]
        start = await self._json(self._started.input)
        self._old = old = OldRun(await self._first_events(start), start["announced"])
        old.run.now = task_began = self._history[0].event_time.ToNanoseconds() / 1e9
        if "undo" in start:
            old.decide(msgspec.convert(start["undo"], Decision))
        news: list[HistoryEvent] = []  # The workflow took these in at its next task, and gave them that task's time.
        for event in self._history:
            kind = _kind(event)[0]
            if kind in _NEWS:
                news.append(event)
            elif kind == "workflow_task_started":
                task_began = event.event_time.ToNanoseconds() / 1e9
            elif kind == "workflow_task_completed":
                await self._begin_task(task_began, news)
            else:
                await self._take_command(event)
        await self._begin_task(self._history[-1].event_time.ToNanoseconds() / 1e9, news)
        old.withdraw_unscheduled()
        count = len(old.journal.events)
        return old.journal, min(old.announced, count) if old.has_on_event else count

    async def _first_events(self, start: dict[str, Any]) -> Journal:
        """Events too large for the input were recalled from an earlier execution, or were still to be."""
        if "events" in start:
            return upgraded(self._run_id, start["events"])
        text = b""
        for kind, ended in map(_kind, self._history):
            if (
                kind == "activity_task_completed"
                and (scheduled := self._scheduled(ended)).activity_type.name == _RECALL
            ):
                text += await self._data(ended.result.payloads[0], self._converter(scheduled.activity_id, _RECALL))
        if len(text) >= start["size"]:
            return upgraded(self._run_id, json.loads(b"[%b]" % text[: start["size"]]))
        source = self._client.get_workflow_handle(start["workflow_id"], run_id=start["execution"])
        return (await read_old_execution(self._client, source))[1]

    async def _begin_task(self, now: float, news: list[HistoryEvent]) -> None:
        old = self._old
        old.catch_up()
        old.run.now = max(old.run.now, now)
        while news:
            kind, fields = _kind(news.pop(0))
            if kind == "workflow_execution_cancel_requested":
                old.cancel()
            elif kind == "workflow_execution_signaled":
                if fields.signal_name == "heard":
                    number, answer = await self._converter().decode(fields.input.payloads, [int, RawValue])
                    if reply := messages.unpack(answer, Answer).reply:
                        old.hear(str(number), reply)
            elif (scheduled := self._scheduled(fields)).activity_type.name == _CALL:
                converter = self._converter(scheduled.activity_id, _CALL)
                if kind == "activity_task_completed":
                    answer = msgspec.json.decode(await self._data(fields.result.payloads[0], converter), type=Answer)
                else:
                    answer = Answer() if never_began(await converter.decode_failure(fields.failure)) else None
                old.end(scheduled.activity_id, answer)

    async def _take_command(self, event: HistoryEvent) -> None:
        old, (kind, fields) = self._old, _kind(event)
        if kind == "activity_task_scheduled" and fields.activity_type.name == _CALL:
            converter = self._converter(fields.activity_id, _CALL)
            summary, work = (
                json.loads(await self._data(event.user_metadata.summary, converter)),
                await self._json(fields.input, converter),
            )
            old.schedule(fields.activity_id, summary, work.get("request", {}))
        elif kind == "marker_recorded" and fields.marker_name == "core_local_activity" and "result" in fields.details:
            marker = json.loads(fields.details["data"].payloads[0].data)
            converter = self._converter(marker["activity_id"], marker["activity_type"], is_local=True)
            result = await self._json(fields.details["result"], converter)
            if marker["activity_type"] == _ADMIT:
                old.admit(result)
            elif result.get("note") != "oversize":  # An answer too large for a marker was asked for again.
                old.schedule(
                    marker["activity_id"], json.loads(await self._data(event.user_metadata.summary, converter)), {}
                )
                old.end(marker["activity_id"], msgspec.convert(result, Answer))
        elif kind == "workflow_execution_update_accepted":
            if (update := fields.accepted_request.input).name == "resume":
                old.resume()
            elif not self._was_refused(fields):
                old.decide(msgspec.convert(await self._json(update.args), Decision, strict=False))
        elif kind == "workflow_execution_update_completed" and fields.outcome.HasField("success"):
            snapshot = await self._json(fields.outcome.success)
            if snapshot["resting"] and "events" in snapshot:
                old.take_exact(snapshot["events"])

    def _was_refused(self, accepted: Any) -> bool:
        """A decision that came while the workflow was still recalling its events was checked only afterwards."""
        ended = (event.workflow_execution_update_completed_event_attributes for event in self._history)
        update_id = accepted.accepted_request.meta.update_id
        return any(each.meta.update_id == update_id and each.outcome.HasField("failure") for each in ended)

    def _scheduled(self, ending: Any) -> Any:
        return self._history[ending.scheduled_event_id - 1].activity_task_scheduled_event_attributes

    def _converter(self, activity_id: str = "", activity_type: str = "", is_local: bool = False) -> DataConverter:
        """A payload codec may pick its key by the workflow or the activity that a payload belongs to."""
        namespace, converter = self._client.namespace, self._client.data_converter
        if not activity_id:
            return converter.with_context(WorkflowSerializationContext(namespace=namespace, workflow_id=self._id))
        context = ActivitySerializationContext(
            namespace=namespace,
            activity_id=activity_id,
            activity_type=activity_type,
            activity_task_queue=self._started.task_queue.name,
            workflow_id=self._id,
            workflow_type=messages.OLD_WORKFLOW,
            is_local=is_local,
        )
        return converter.with_context(context)

    async def _data(self, payload: Payload, converter: DataConverter) -> bytes:
        value: RawValue = (await converter.decode([payload], [RawValue]))[0]
        return value.payload.data

    async def _json(self, values: Any, converter: DataConverter | None = None) -> Any:
        return json.loads(await self._data(values.payloads[0], converter or self._converter()))
