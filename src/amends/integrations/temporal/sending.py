"""Starting a run's workflow and sending it updates, and what Temporal's errors then mean."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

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

from amends.errors import DecisionError, LedgerError
from amends.integrations.temporal import wire
from amends.integrations.temporal.executions import Reading, reading_of
from amends.integrations.temporal.journal import query

_LOOK_FOR_A_WORKER = 30.0  # seconds
_ONCE = WorkflowIDReusePolicy.REJECT_DUPLICATE
_CLOSED, _CLOSING = RPCStatusCode.NOT_FOUND, RPCStatusCode.RESOURCE_EXHAUSTED


class Sender:
    def __init__(self, client: Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue

    async def start(self, workflow_id: str, given: RawValue, policy: WorkflowIDReusePolicy = _ONCE) -> bool:
        """False if the id is taken."""
        try:
            await self._client.start_workflow(
                wire.WORKFLOW, given, id=workflow_id, task_queue=self._task_queue, id_reuse_policy=policy
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

    async def revive(self, found: Reading) -> bool:
        """Starts a terminated workflow again. False if someone else has."""
        given = found.journal.pack(found.snapshot, wire.LARGE)
        return await self.start(found.handle.id, given, WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY)

    async def start_and_wait(self, workflow_id: str, given: RawValue) -> tuple[bool, Reading | None]:
        """One request. Returns whether the id was free, and what `update` would."""
        start: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
            wire.WORKFLOW,
            given,
            id=workflow_id,
            task_queue=self._task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.FAIL,
            id_reuse_policy=_ONCE,
        )
        try:
            with _unless_overtaken(_CLOSED):
                resuming = self._client.execute_update_with_start_workflow(
                    "resume", start_workflow_operation=start, result_type=RawValue
                )
                packed = await self._answer_of(workflow_id, resuming)
                return True, await reading_of(self._client, await start.workflow_handle(), packed, closed=False)
        except WorkflowAlreadyStartedError:
            return False, None
        finally:
            # The SDK puts its error there too, and asyncio would log that as never retrieved.
            with suppress(Exception, asyncio.CancelledError):
                async with asyncio.timeout(0):
                    await start.workflow_handle()
        return True, None

    async def update(self, found: Reading, name: str, *args: RawValue, id: str | None = None) -> Reading | None:
        """None if the run has moved to another execution, where it must be looked for. A terminated one is revived."""
        if found.orphaned:
            await self.revive(found)
            return None
        with _unless_overtaken(_CLOSED, _CLOSING):
            updating = found.handle.execute_update(name, args=args, id=id, result_type=RawValue)
            packed = await self._answer_of(found.handle.id, updating)
            return await reading_of(self._client, found.handle, packed, closed=False)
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

    async def _watch(self, workflow_id: str) -> NoReturn:
        while True:
            await asyncio.sleep(_LOOK_FOR_A_WORKER)
            try:
                await query(self._client.get_workflow_handle(workflow_id), "snapshot")
            except RPCError as error:
                raise LedgerError(
                    f"no worker of the task queue {self._task_queue!r} answers for {workflow_id!r} ({error});"
                    " the run goes on when one does, so ask again under the same id"
                ) from error


@contextmanager
def _unless_overtaken(*statuses: RPCStatusCode) -> Iterator[None]:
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
