"""Sending updates to a run's workflow, and what Temporal's errors then mean."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowQueryFailedError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import RawValue, WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from amends import DecisionError, LedgerError
from amends.integrations.temporal import executions, messages
from amends.integrations.temporal.executions import Execution, from_snapshot
from amends.integrations.temporal.upgrade import await_hand_over

_LOOK_FOR_A_WORKER = 30.0  # An update that takes this many seconds may have no worker to answer it.
_CLOSED, _CLOSING = RPCStatusCode.NOT_FOUND, RPCStatusCode.RESOURCE_EXHAUSTED


class Updates:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue

    async def start_and_resume(self, workflow_id: str, given: RawValue) -> tuple[bool, Execution | None]:
        """Does both in one request. Returns whether the id was free, and what `send` would."""
        start: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
            messages.WORKFLOW,
            given,
            id=workflow_id,
            task_queue=self._task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.FAIL,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
        )
        try:
            with _unless_too_late(_CLOSED):
                resuming = self._client.execute_update_with_start_workflow(
                    "resume", start_workflow_operation=start, result_type=RawValue
                )
                packed = await self._answer_of(workflow_id, resuming)
                return True, await from_snapshot(self._client, await start.workflow_handle(), packed)
        except WorkflowAlreadyStartedError:
            return False, None
        finally:
            # The SDK puts its error there too, and asyncio would log that as never retrieved.
            with suppress(Exception, asyncio.CancelledError):
                async with asyncio.timeout(0):
                    await start.workflow_handle()
        return True, None

    async def send(self, found: Execution, name: str, *args: RawValue, id: str | None = None) -> Execution | None:
        """Returns None if the run has moved to another execution, as a terminated or an old one is made to here."""
        if found.terminated:
            given = found.snapshot.carrying(found.journal)
            await executions.start(self._client, self._task_queue, found.handle.id, given, again=True)
        elif found.is_old:
            await await_hand_over(self._client, found.handle.id)
        else:
            with _unless_too_late(_CLOSED, _CLOSING):
                updating = found.handle.execute_update(name, args=args, id=id, result_type=RawValue)
                return await from_snapshot(self._client, found.handle, await self._answer_of(found.handle.id, updating))
        return None

    async def _answer_of(self, workflow_id: str, update: Coroutine[Any, Any, RawValue]) -> RawValue:
        """An update may take as long as its calls do, but Temporal would also let it wait for ever for a worker."""
        answering, watching = asyncio.create_task(update), asyncio.create_task(self._watch(workflow_id))
        try:
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
            return (answering if answering.done() else watching).result()
        finally:
            answering.cancel()
            watching.cancel()
            await asyncio.gather(answering, watching, return_exceptions=True)

    async def _watch(self, workflow_id: str) -> RawValue:
        """Never returns, but raises once no worker answers."""
        while True:
            await asyncio.sleep(_LOOK_FOR_A_WORKER)
            try:
                await executions.query(self._client.get_workflow_handle(workflow_id), "snapshot")
            except RPCError as error:
                raise LedgerError(
                    f"no worker of the task queue {self._task_queue!r} answers for {workflow_id!r} ({error});"
                    " the run goes on when one does, so ask again under the same id"
                ) from error


@contextmanager
def _unless_too_late(*statuses: RPCStatusCode) -> Iterator[None]:
    """Passes over an update that came too late for its workflow execution."""
    try:
        yield
    except RPCError as error:
        if error.status not in statuses:
            raise
    except WorkflowUpdateFailedError as error:
        kind = error.cause.type if isinstance(error.cause, ApplicationError) else None
        if isinstance(error.cause, ApplicationError) and kind == "DecisionError":
            raise DecisionError(error.cause.message) from None
        if kind not in ("Ending", "AcceptedUpdateCompletedWorkflow"):
            raise


@contextmanager
def reaching_temporal() -> Iterator[None]:
    try:
        yield
    except (RPCError, WorkflowQueryFailedError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
        if isinstance(error.__cause__, asyncio.CancelledError):
            raise error.__cause__ from None
        raise LedgerError(f"Temporal gave no answer ({error}); check that it and a worker are running") from error
