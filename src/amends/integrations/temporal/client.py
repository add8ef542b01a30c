"""Starting runs on Temporal, reading them, and deciding."""

import asyncio
import os
import time
from collections.abc import Collection, Iterable, Iterator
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

from amends.core import events as ev
from amends.core.decisions import run_of_approval
from amends.core.verdicts import FINAL, UNFINISHED
from amends.definition.faults import storable
from amends.definition.options import label
from amends.definition.saga import Saga
from amends.errors import DecisionError, DefinitionError, InvalidInput, LedgerError, RunNotFound
from amends.integrations.temporal import wire
from amends.integrations.temporal.decisions import Decision
from amends.integrations.temporal.executions import Reading, locate, reading_of
from amends.integrations.temporal.journal import Journal, Snapshot
from amends.integrations.temporal.reports import report_of
from amends.report.model import Approval, Entry, Report
from amends.runtime import desk
from amends.runtime.registry import Registry
from amends.runtime.sagas import Submission, check_same_kind, checked

_ORPHANED = "Its workflow was terminated. To go on, run it again under the same id, or decide through the client."


class TemporalOrchestrator:
    """The async methods of `Orchestrator`, for sagas that workers with `AmendsPlugin` run on that task queue.

    With `sagas`, a result that a person gives is checked against its step's type.
    """

    def __init__(self, client: Client, task_queue: str, *, sagas: Iterable[Saga] = ()) -> None:
        self._client, self._task_queue = client, label("a task queue", task_queue)
        self._registry = Registry(sagas, (), {})

    async def arun(
        self, saga: Saga, input: object = None, *, run_id: str | None = None, context: Any = None, check: bool = True
    ) -> Report:
        """Starts the run, or joins the one with that id, and waits until nothing more can be done now.

        Raises `SagaFailed` unless it is then completed or waiting. Cancelling this call only stops the waiting.
        """
        submission = self._submission(saga, input, run_id, context)
        with _reaching_temporal():
            found = await self._start_and_wait(submission) if submission.refusal is None else None
            while found is None or not found.snapshot.resting:
                found = await self._resume(await self._existing(submission))
        return checked(self._report(found), None) if check else self._report(found)

    async def astart(self, saga: Saga, input: object = None, *, run_id: str | None = None, context: Any = None) -> str:
        """Starts the run without waiting for it, and returns its id."""
        submission = self._submission(saga, input, run_id, context)
        with _reaching_temporal():
            if submission.refusal or not await self._start(submission.run_id, _first_snapshot(submission)):
                await self._existing(submission)
        return submission.run_id

    async def areport(self, run_id: str) -> Report:
        return self._report(await self._read(run_id))

    async def ahistory(self, run_id: str) -> list[Entry]:
        return (await self._read(run_id)).journal.entries()

    async def aruns(
        self,
        *,
        status: str | Collection[str] | None = None,
        saga: str | None = None,
        since: desk.Moment | None = None,
        limit: int | None = None,
    ) -> list[Report]:
        """The runs of this task queue, newest first. Temporal's listing may lag a moment behind."""
        statuses = desk.check_listing(status, limit)
        earliest = 0.0 if since is None else desk.moment(time.time(), "since", since)
        reports: list[Report] = []
        for run_id in await self._run_ids(only_unfinished=statuses is not None and set(statuses).isdisjoint(FINAL)):
            if len(reports) == limit:
                break
            with suppress(RunNotFound):  # its retention has just run out
                report = await self.areport(run_id)
                if report.started_at.timestamp() < earliest:
                    continue
                if saga in (None, report.saga) and (statuses is None or report.status in statuses):
                    reports.append(report)
        return sorted(reports, key=lambda report: report.started_at, reverse=True)

    async def aapprovals(self, run_id: str | None = None) -> list[Approval]:
        """Those that are pending, of the oldest run first."""
        reports = await self.aruns(status=UNFINISHED) if run_id is None else [await self.areport(run_id)]
        return [todo.approval for report in reversed(reports) for todo in report.todo if todo.approval]

    async def aapprove(self, id: str, *, by: str, note: str = "") -> Report:
        """Like every decision, it returns once it is recorded; `arun` waits for what follows. The first one stands."""
        return await self._answer("approve", str(id), by, note)

    async def areject(self, id: str, *, by: str, note: str = "") -> Report:
        return await self._answer("reject", str(id), by, note)

    async def aresolve(
        self,
        run_id: str,
        step: str,
        decision: ev.Decision | str,
        *,
        by: str,
        result: Any = None,
        note: str = "",
        revision: int | None = None,
    ) -> Report:
        if result is not None:
            result = desk.store_result(self._registry, (await self._read(run_id)).state, step, result)
        fields = {"step": str(step), "result": result, "revision": revision}
        return await self._decide(run_id, str(decision), by, note, **fields)

    async def aundo(self, run_id: str, *, by: str, note: str = "", revision: int | None = None) -> Report:
        """Turns a run back, even a completed one, while Temporal retains it. Refused past a pivot."""
        return await self._decide(run_id, "undo", by, note, revision=revision)

    def _submission(self, saga: Saga, input: object, run_id: str | None, context: Any) -> Submission:
        if not isinstance(saga, Saga):
            raise DefinitionError(f"expected a Saga, not {saga!r}")
        submission = Submission(saga, input, run_id, context, time.time())
        if submission.run_id.endswith(wire.UNDO):
            raise InvalidInput(f"a run id may not end in {wire.UNDO!r}, which names the workflow that undoes a run")
        self._registry.sagas[saga.name, saga.version] = saga
        return submission

    async def _start(self, workflow_id: str, given: RawValue, again: bool = False) -> bool:
        """False if the id is taken. With `again`, a terminated workflow does not count."""
        policies = WorkflowIDReusePolicy
        try:
            await self._client.start_workflow(
                wire.WORKFLOW,
                given,
                id=workflow_id,
                task_queue=self._task_queue,
                id_reuse_policy=policies.ALLOW_DUPLICATE_FAILED_ONLY if again else policies.REJECT_DUPLICATE,
            )
        except WorkflowAlreadyStartedError:
            return False
        return True

    async def _start_and_wait(self, submission: Submission) -> Reading | None:
        start: WithStartWorkflowOperation[Any, Any] = WithStartWorkflowOperation(
            wire.WORKFLOW,
            _first_snapshot(submission),
            id=submission.run_id,
            task_queue=self._task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.FAIL,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
        )
        with suppress(WorkflowAlreadyStartedError), _unless_overtaken():
            try:
                packed = await self._client.execute_update_with_start_workflow(
                    "resume", start_workflow_operation=start, result_type=RawValue
                )
            finally:
                with suppress(Exception, asyncio.CancelledError):  # else asyncio logs the same error as never retrieved
                    await start.workflow_handle()
            return await reading_of(self._client, await start.workflow_handle(), packed, closed=False)
        return None

    async def _existing(self, submission: Submission) -> Reading:
        try:
            found = await self._read(submission.run_id)
        except RunNotFound as error:
            raise submission.refusal or error from None
        check_same_kind(found.state, submission.saga, submission.context)
        submission.check_same_input(found.state)
        return found

    async def _resume(self, found: Reading) -> Reading | None:
        if found.closed and found.finished:
            found.snapshot.resting = True
            return found
        # Callers that wait for the same rest share one update, since Temporal allows only ten at a time.
        return await self._update(found, "resume", id=f"resume-{found.snapshot.rests}")

    async def _update(self, found: Reading, name: str, *args: RawValue, id: str | None = None) -> Reading | None:
        """None if the run has moved to another execution, where it must be looked for again."""
        if found.orphaned:
            await self._start(found.handle.id, found.journal.pack(found.snapshot, wire.LARGE), again=True)
            return None
        with _unless_overtaken():
            packed = await found.handle.execute_update(name, args=args, id=id, result_type=RawValue)
            return await reading_of(self._client, found.handle, packed, closed=False)
        return None

    async def _answer(self, decision: str, id: str, by: str, note: str) -> Report:
        try:
            return await self._decide(run_of_approval(id), decision, by, note, id=id)
        except RunNotFound:
            raise DecisionError(f"there is no approval {id!r}") from None

    async def _decide(self, run_id: str, choice: str, by: str, note: str, **fields: Any) -> Report:
        decision = Decision(
            decision=choice, by=by if isinstance(by, str) else None, note=storable(str(note or "")), **fields
        )
        with _reaching_temporal():
            while True:
                found = await self._read(run_id)
                if found.closed:
                    events = decision.events(found.journal, time.time())  # an undo is all that fits a finished run
                    if found.finished:
                        return await self._undo_closed(found, decision, events)
                if decided := await self._update(found, "decide", decision.pack()):
                    return self._report(decided)

    async def _undo_closed(self, found: Reading, decision: Decision, events: list[ev.Event]) -> Report:
        """A run is undone only once, so an id of its own keeps two people from both doing it."""
        journal, workflow_id = found.journal, found.state.id + wire.UNDO
        found.snapshot.undo = decision.model_dump()
        if not await self._start(workflow_id, journal.pack(found.snapshot, wire.LARGE)):
            raise DecisionError(f"run {journal.run_id!r} has already turned back, in the workflow {workflow_id!r}")
        journal.events.extend(events)
        return report_of(journal.state(), time.time(), self._client.namespace, workflow_id)

    async def _read(self, run_id: str) -> Reading:
        found = None
        with suppress(InvalidInput), _reaching_temporal():
            found = await locate(self._client, label("a run id", run_id, InvalidInput))
        if found is None:
            raise RunNotFound(f"there is no run {run_id!r} in the Temporal namespace {self._client.namespace!r}")
        return found

    async def _run_ids(self, only_unfinished: bool) -> list[str]:
        skipped = ("ContinuedAsNew", "Completed", "Canceled") if only_unfinished else ("ContinuedAsNew",)
        query = f"WorkflowType = '{wire.WORKFLOW}'" + "".join(f" AND ExecutionStatus != '{each}'" for each in skipped)
        with _reaching_temporal():
            listed = [each async for each in self._client.list_workflows(query) if each.task_queue == self._task_queue]
        listed.sort(key=lambda each: each.start_time, reverse=True)
        return list(dict.fromkeys(each.id.removesuffix(wire.UNDO) for each in listed))

    def _report(self, found: Reading) -> Report:
        obstacle = _ORPHANED if found.orphaned else found.snapshot.obstacle
        return report_of(found.state, time.time(), self._client.namespace, found.handle.id, obstacle)


def _first_snapshot(submission: Submission) -> RawValue:
    start = ev.Started(
        type="started", format=ev.FORMAT_VERSION, nonce=os.urandom(16).hex(), **submission.start_fields()
    )
    journal = Journal(submission.run_id, [start])
    if len(journal.text) > wire.LARGE:
        raise InvalidInput(
            f"saga {submission.saga.name!r}: its input, context and steps take {len(journal.text):,} bytes, and a run"
            f" on Temporal can start with {wire.LARGE:,}; pass ids, not contents, or split the saga"
        )
    return journal.pack(Snapshot(), wire.LARGE)


@contextmanager
def _unless_overtaken() -> Iterator[None]:
    """Passes over an update that came too late for its workflow execution."""
    try:
        yield
    except RPCError as error:
        if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.RESOURCE_EXHAUSTED):  # closed, or closing
            raise
    except WorkflowUpdateFailedError as error:
        kind = error.cause.type if isinstance(error.cause, ApplicationError) else None
        if isinstance(error.cause, ApplicationError) and kind == "DecisionError":
            raise DecisionError(error.cause.message) from None
        if kind not in ("Ending", "AcceptedUpdateCompletedWorkflow"):
            raise


@contextmanager
def _reaching_temporal() -> Iterator[None]:
    try:
        yield
    except (RPCError, WorkflowQueryFailedError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
        if isinstance(error.__cause__, asyncio.CancelledError):
            raise error.__cause__ from None
        raise LedgerError(f"Temporal gave no answer ({error}); check that it and a worker are running") from error
