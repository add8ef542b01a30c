"""Starting runs on Temporal, reading them, and deciding."""

import os
import time
from bisect import insort
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError
from temporalio.client import Client
from temporalio.common import RawValue

from amends.core import events as ev
from amends.core.decisions import run_of_approval
from amends.core.verdicts import FINAL, UNFINISHED
from amends.definition.faults import storable
from amends.definition.options import label
from amends.definition.saga import Saga
from amends.definition.values import describe_invalid
from amends.errors import DecisionError, DefinitionError, InvalidInput, RunNotFound
from amends.integrations.temporal import wire
from amends.integrations.temporal.decisions import Decision
from amends.integrations.temporal.executions import Reading, locate
from amends.integrations.temporal.journal import Journal, Snapshot
from amends.integrations.temporal.reports import report_of
from amends.integrations.temporal.sending import Sender, reaching_temporal
from amends.report.model import Approval, Entry, Report
from amends.runtime import desk
from amends.runtime.registry import Registry
from amends.runtime.sagas import Submission, check_same_kind, checked

_SKEW = 300  # seconds by which a caller's clock may be ahead of Temporal's
_ORPHANED = "Its workflow was terminated. To go on, run it again under the same id, or decide through the client."


class TemporalOrchestrator:
    """The async methods of `Orchestrator`, for sagas that workers with `AmendsPlugin` run on that task queue.

    With `sagas`, a result that a person gives is checked against its step's type.
    """

    def __init__(self, client: Client, task_queue: str, *, sagas: Iterable[Saga] = ()) -> None:
        if not isinstance(client, Client):
            raise DefinitionError(f"expected the result of `await Client.connect(...)`, not a {type(client).__name__}")
        self._client, self._task_queue = client, label("a task queue", task_queue)
        self._sender, self._registry = Sender(client, self._task_queue), Registry(sagas, (), {})

    async def arun(
        self, saga: Saga, input: object = None, *, run_id: str | None = None, context: Any = None, check: bool = True
    ) -> Report:
        """Starts the run, or joins the one with that id, and waits until nothing more can be done now.

        Raises `SagaFailed` unless it is then completed or waiting. Cancelling this call only stops the waiting.
        """
        submission = self._submission(saga, input, run_id, context)
        with reaching_temporal():
            started, found = False, None
            if submission.refusal is None:
                started, found = await self._sender.start_and_wait(submission.run_id, _first_snapshot(submission))
            while found is None or not found.snapshot.resting:
                found = await self._existing(submission)
                if found.closed and (found.finished or started):  # it was terminated as we waited, and stays so
                    break
                # Callers that wait for the same rest share one update, since Temporal allows only ten at a time.
                started, found = True, await self._sender.update(found, "resume", id=f"resume-{found.snapshot.rests}")
        return checked(self._report(found), None) if check else self._report(found)

    async def astart(self, saga: Saga, input: object = None, *, run_id: str | None = None, context: Any = None) -> str:
        """Starts the run without waiting for it, and returns its id."""
        submission = self._submission(saga, input, run_id, context)
        with reaching_temporal():
            if submission.refusal or not await self._sender.start(submission.run_id, _first_snapshot(submission)):
                await self._existing(submission)
        return submission.run_id

    async def areport(self, run_id: str) -> Report:
        return self._report(await self._read(run_id))

    async def ahistory(self, run_id: str) -> list[Entry]:
        return (await self._read(run_id)).latest.entries()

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
        listed = await self._listed(earliest, statuses is not None and set(statuses).isdisjoint(FINAL))
        for run_id, began in listed.items():
            # A run that was undone or continued is older than its latest workflow.
            if limit == 0 or (limit is not None and len(reports) >= limit and reports[-limit].started_at >= began):
                break
            with suppress(RunNotFound):  # its retention has just run out
                report = await self.areport(run_id)
                if report.started_at.timestamp() < earliest:
                    continue
                if saga in (None, report.saga) and (statuses is None or report.status in statuses):
                    insort(reports, report, key=lambda report: report.started_at)
        return reports[::-1][:limit]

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
            result = desk.store_result(self._registry, (await self._read(run_id)).state, step, decision, result)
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

    async def _existing(self, submission: Submission) -> Reading:
        try:
            found = await self._read(submission.run_id)
        except RunNotFound as error:
            raise submission.refusal or error from None
        check_same_kind(found.state, submission.saga, submission.context)
        submission.check_same_input(found.state)
        return found

    async def _answer(self, decision: str, id: str, by: str, note: str) -> Report:
        try:
            return await self._decide(run_of_approval(id), decision, by, note, id=id)
        except RunNotFound:
            raise DecisionError(f"there is no approval {id!r}") from None

    async def _decide(self, run_id: str, choice: str, by: str, note: str, **fields: Any) -> Report:
        signer = storable(by) if isinstance(by, str) else None
        try:
            decision = Decision(decision=choice, by=signer, note=storable(str(note or "")), **fields)
        except ValidationError as error:
            raise DecisionError(f"that is no decision: {describe_invalid(error)}") from None
        with reaching_temporal():
            while True:
                found = await self._read(run_id)
                if found.closed:
                    events = decision.events(found.journal, time.time())  # an undo is all that fits a finished run
                    if found.finished or decision.is_undo:  # revived without its undo, a run would first go forward
                        if report := await self._undo_closed(found, decision, events):
                            return report
                        continue
                if decided := await self._sender.update(found, "decide", decision.pack()):
                    return self._report(decided)

    async def _undo_closed(self, found: Reading, decision: Decision, events: list[ev.Event]) -> Report | None:
        """A finished run is undone only once, so an id of its own keeps two people from both doing it."""
        journal, orphaned = found.journal, found.orphaned
        workflow_id = found.handle.id if orphaned else found.state.id + wire.UNDO
        found.snapshot.undo = decision.model_dump()
        if orphaned:
            if not await self._sender.revive(found):
                return None
        elif not await self._sender.start(workflow_id, journal.pack(found.snapshot, wire.LARGE)):
            raise DecisionError(f"run {journal.run_id!r} has already turned back, in the workflow {workflow_id!r}")
        journal.events.extend(events)
        return report_of(journal.state(), time.time(), self._client.namespace, workflow_id)

    async def _read(self, run_id: str) -> Reading:
        found = None
        with suppress(InvalidInput), reaching_temporal():
            found = await locate(self._client, label("a run id", run_id, InvalidInput))
        if found is None:
            raise RunNotFound(f"there is no run {run_id!r} in the Temporal namespace {self._client.namespace!r}")
        return found

    async def _listed(self, earliest: float, only_unfinished: bool) -> dict[str, datetime]:
        """Run ids, each with the start of a workflow of its own, latest first."""
        skipped = ("ContinuedAsNew", "Completed", "Canceled") if only_unfinished else ("ContinuedAsNew",)
        query = f"WorkflowType = '{wire.WORKFLOW}'" + "".join(f" AND ExecutionStatus != '{each}'" for each in skipped)
        query += f" AND StartTime >= '{datetime.fromtimestamp(max(0.0, earliest - _SKEW), UTC).isoformat()}'"
        with reaching_temporal():
            listed = [each async for each in self._client.list_workflows(query) if each.task_queue == self._task_queue]
        listed.sort(key=lambda each: each.start_time, reverse=True)
        starts: dict[str, datetime] = {}
        for each in listed:
            starts.setdefault(each.id.removesuffix(wire.UNDO), each.start_time)
        return starts

    def _report(self, found: Reading) -> Report:
        obstacle = _ORPHANED if found.orphaned else found.snapshot.obstacle
        return report_of(found.state, time.time(), self._client.namespace, found.handle.id, obstacle)


def _first_snapshot(submission: Submission) -> RawValue:
    start = ev.Started(nonce=os.urandom(16).hex(), **submission.start_fields())
    journal = Journal(submission.run_id, [start])
    if len(journal.text) > wire.LARGE:
        raise InvalidInput(
            f"saga {submission.saga.name!r}: its input, context and steps take {len(journal.text):,} bytes, and a run"
            f" on Temporal can start with {wire.LARGE:,}; pass ids, not contents, or split the saga"
        )
    return journal.pack(Snapshot(), wire.LARGE)
