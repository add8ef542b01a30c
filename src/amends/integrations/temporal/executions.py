"""Finding the workflow execution that has a run's latest events, reading them, and starting another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus, WorkflowHandle
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.converter import WorkflowSerializationContext
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from amends import RunMismatch
from amends.adapters.driver import FINAL, Journal, RunState, Scheduler, status
from amends.integrations.temporal import messages
from amends.integrations.temporal.messages import Snapshot
from amends.integrations.temporal.old_history import read_old_execution

Handle = WorkflowHandle[Any, Any]
_ALIVE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)
_UNANSWERED = (RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED)
_EVENTS_BEFORE_FIRST_TASK = 3
_LONGEST_PATIENCE = 20  # A query is given up once it has had this many seconds.


@dataclass
class Execution:
    """One execution of a run's workflow, as it was read."""

    handle: Handle
    snapshot: Snapshot
    journal: Journal
    closed: bool = False
    is_old: bool = False  # It is of format 1, so no worker of this release can drive it.

    @cached_property
    def state(self) -> RunState:
        return self.journal.state()

    @cached_property
    def finished(self) -> bool:
        return status(Scheduler(self.state)) in FINAL

    @property
    def terminated(self) -> bool:
        return self.closed and not self.finished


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


async def locate(client: Client, run_id: str) -> Execution | None:
    """Returns the run's own workflow, or the one that undoes it."""
    found = None
    with unless_gone():  # Its retention may run out as it is read.
        found = await read(client, run_id)
    if found is None or (found.closed and found.finished and not (found.state.stopped or found.state.pivot)):
        undoing = await read(client, run_id + messages.UNDO)
        if undoing is not None and (found is None or found.state.start.at == undoing.state.start.at):
            return undoing
    return found


async def read(client: Client, workflow_id: str) -> Execution | None:
    if (described := await describe(client, workflow_id)) is None:
        return None
    handle = client.get_workflow_handle(workflow_id, run_id=described.run_id, result_type=RawValue)
    closed = described.status not in _ALIVE
    if described.workflow_type == messages.OLD_WORKFLOW:
        return Execution(handle, *await read_old_execution(client, handle), is_old=True)
    if described.workflow_type != messages.WORKFLOW:
        raise RunMismatch(f"{workflow_id!r} is the id of a {described.workflow_type} workflow, not of a run")
    packed = None
    if described.status == WorkflowExecutionStatus.COMPLETED:
        packed = await handle.result()
    elif closed or described.history_length <= _EVENTS_BEFORE_FIRST_TASK:
        packed = await _input_if_never_run(client, handle)
    return await from_snapshot(client, handle, packed or await query(handle, "snapshot"), closed)


async def _input_if_never_run(client: Client, handle: Handle) -> RawValue | None:
    """No query is answered before a workflow's first task, which may never come."""
    payloads: list[Payload] = []
    async for event in handle.fetch_history_events(page_size=10):
        if event.HasField("workflow_task_completed_event_attributes"):
            return None
        payloads += event.workflow_execution_started_event_attributes.input.payloads
    context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=handle.id)
    given: RawValue = (await client.data_converter.with_context(context).decode(payloads, [RawValue]))[0]
    return given


async def from_snapshot(client: Client, handle: Handle, packed: RawValue, closed: bool = False) -> Execution:
    snapshot = messages.unpack(packed, Snapshot)
    text = snapshot.text or await earlier_events(client, snapshot, 0, snapshot.size) + snapshot.tail
    return Execution(handle, snapshot, Journal(handle.id.removesuffix(messages.UNDO), text), closed)


async def earlier_events(client: Client, snapshot: Snapshot, start: int, end: int) -> bytes:
    """Returns those bytes of the events that a snapshot refers to, from the execution that holds them."""
    source = client.get_workflow_handle(snapshot.workflow_id, run_id=snapshot.execution)
    if (await source.describe()).workflow_type == messages.OLD_WORKFLOW:
        return bytes((await read_old_execution(client, source))[1].text[start:end])
    return await slices(source, messages.EVENTS, start, end)


async def slices(handle: Handle, number: int, start: int, end: int) -> bytes:
    parts = [await query(handle, "slice", number, offset) for offset in range(start, end, messages.LARGE)]
    return b"".join(part.payload.data for part in parts)[: end - start]


async def query(handle: Handle, name: str, *args: int, patience: float = 5) -> RawValue:
    """Asks three times, since Temporal hands a query to one worker only, even to one that is frozen."""
    try:
        found: RawValue = await handle.query(
            name, args=args, result_type=RawValue, rpc_timeout=timedelta(seconds=patience)
        )
    except RPCError as error:
        if error.status not in _UNANSWERED or patience >= _LONGEST_PATIENCE:
            raise
        return await query(handle, name, *args, patience=2 * patience)
    return found


async def start(client: Client, task_queue: str, workflow_id: str, given: RawValue, *, again: bool = False) -> bool:
    """Starts a workflow, or with `again` one that was terminated. Returns False if its id is taken."""
    reuse = WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY if again else WorkflowIDReusePolicy.REJECT_DUPLICATE
    try:
        await client.start_workflow(
            messages.WORKFLOW, given, id=workflow_id, task_queue=task_queue, id_reuse_policy=reuse
        )
    except WorkflowAlreadyStartedError:
        return False
    return True
