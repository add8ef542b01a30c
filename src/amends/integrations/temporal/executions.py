"""Finding the workflow execution that has a run's latest events, and reading them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus, WorkflowHandle
from temporalio.common import RawValue
from temporalio.converter import WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode

from amends.core.state import RunState
from amends.core.verdicts import FINAL
from amends.errors import RunMismatch
from amends.integrations.temporal import wire
from amends.integrations.temporal.decisions import Decision
from amends.integrations.temporal.journal import Journal, Snapshot, query, read_blob

_ALIVE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
_BEFORE_FIRST_TASK = 3  # events


@dataclass
class Reading:
    handle: WorkflowHandle[Any, Any]
    snapshot: Snapshot
    journal: Journal
    closed: bool = False
    latest: Journal = field(init=False)  # with an undo that its workflow has yet to record
    state: RunState = field(init=False)

    def __post_init__(self) -> None:
        self.latest = self.journal
        if self.snapshot.undo is not None:
            undoing = Decision(**self.snapshot.undo).events(self.journal, time.time())
            self.latest = Journal(self.journal.run_id, [*self.journal.events, *undoing])
        self.state = self.latest.state()

    @property
    def finished(self) -> bool:
        return self.snapshot.status in FINAL and self.snapshot.undo is None

    @property
    def orphaned(self) -> bool:
        """Its workflow was terminated."""
        return self.closed and not self.finished


async def reading_of(client: Client, handle: WorkflowHandle[Any, Any], packed: RawValue, closed: bool) -> Reading:
    snapshot, run_id = Snapshot.unpack(packed), handle.id.removesuffix(wire.UNDO)
    if snapshot.events is not None:
        return Reading(handle, snapshot, Journal(run_id, snapshot.events), closed)
    source = client.get_workflow_handle(snapshot.workflow_id, run_id=snapshot.execution)
    return Reading(handle, snapshot, Journal.parse(run_id, await read_blob(source, wire.EVENTS, snapshot.size)), closed)


async def locate(client: Client, run_id: str) -> Reading | None:
    found = None
    with unless_gone():  # its retention may run out as it is read
        found = await _read(client, run_id)
    if found is None or (found.closed and found.finished and not (found.state.stopped or found.state.pivot)):
        sequel = await _read(client, run_id + wire.UNDO)
        if sequel is not None and (found is None or found.state.start.nonce == sequel.state.start.nonce):
            return sequel
    return found


@contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def describe(client: Client, workflow_id: str) -> WorkflowExecutionDescription | None:
    with unless_gone():
        return await client.get_workflow_handle(workflow_id).describe()
    return None


async def _read(client: Client, workflow_id: str) -> Reading | None:
    if (described := await describe(client, workflow_id)) is None:
        return None
    if described.workflow_type != wire.WORKFLOW:
        raise RunMismatch(f"{workflow_id!r} is the id of a {described.workflow_type} workflow, not of a run")
    handle = client.get_workflow_handle(workflow_id, run_id=described.run_id, result_type=RawValue)
    closed = described.status not in _ALIVE
    if described.status == WorkflowExecutionStatus.COMPLETED:
        packed = await handle.result()
    elif (closed or described.history_length <= _BEFORE_FIRST_TASK) and (
        given := await _input_if_never_run(client, handle)
    ):
        packed = given
    else:
        packed = await query(handle, "snapshot")
    return await reading_of(client, handle, packed, closed)


async def _input_if_never_run(client: Client, handle: WorkflowHandle[Any, Any]) -> RawValue | None:
    """No query is answered before a workflow's first task, which may never come."""
    payloads: list[Payload] = []
    async for event in handle.fetch_history_events(page_size=10):
        if event.HasField("workflow_task_completed_event_attributes"):
            return None
        payloads += event.workflow_execution_started_event_attributes.input.payloads
    context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=handle.id)
    given: RawValue = (await client.data_converter.with_context(context).decode(payloads, [RawValue]))[0]
    return given
