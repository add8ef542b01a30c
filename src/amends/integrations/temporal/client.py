"""Starting runs on Temporal, reading them, and deciding."""

import time
from bisect import insort
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.common import RawValue

from amends import Approval, DecisionError, DefinitionError, Entry, InvalidInput, Report, RunNotFound, Saga, Todo
from amends.adapters import driver as engine
from amends.adapters.driver import FINAL, UNFINISHED, Decision, Journal, Submission, ev, label, storable
from amends.integrations.temporal import executions, messages
from amends.integrations.temporal.executions import Execution
from amends.integrations.temporal.messages import UNDO, Snapshot
from amends.integrations.temporal.old_run import UnreadableRun
from amends.integrations.temporal.reports import report_of
from amends.integrations.temporal.updates import Updates, reaching_temporal

_SKEW = 300  # A caller's clock may be this many seconds ahead of Temporal's.
_TERMINATED = "Its workflow was terminated. To go on, run it again under the same id, or decide through the client."


class TemporalOrchestrator:
    """The async methods of `Orchestrator`, for sagas that workers with `AmendsPlugin` run on that task queue.

    List in `sagas` what the workers list. Their runs are then served by whatever the workers list under that name, and
    a result that a person gives is checked against its step's type.
    """

    def __init__(self, client: Client, task_queue: str, *, sagas: Iterable[Saga] = ()) -> None:
        if not isinstance(client, Client):
            raise DefinitionError(f"expected the result of `await Client.connect(...)`, not a {type(client).__name__}")
        self._client, self._task_queue = client, label("a task queue", task_queue)
        self._updates, self._registry = Updates(client, self._task_queue), engine.Registry(sagas, (), {})
        self._namespace_id = ""

    async def arun(
        self,
        saga: Saga,
        input: object = None,
        *,
        run_id: str | None = None,
        context: Any = None,
        check: bool = True,
        independent: bool = False,
    ) -> Report:
        """Starts the run, or joins the one with that id, and waits until nothing more can be done now.

        Raises `SagaFailed` unless it is then completed or waiting. Cancelling this call only stops the waiting.
        """
        engine.check_not_nested("arun", independent)
        submission = self._submission(saga, input, run_id, context)
        with reaching_temporal():
            started, found = False, None
            if given := await self._first_input(submission):
                started, found = await self._updates.start_and_resume(submission.run_id, given)
            while found is None or not found.snapshot.idle:
                found = await self._existing(submission)
                if found.closed and (found.finished or started):  # One that was terminated as we waited stays so.
                    break
                # Callers that wait for the same moment share one update, since Temporal allows only ten at a time.
                update_id = f"resume-{found.snapshot.times_idle}"
                started, found = True, await self._updates.send(found, "resume", id=update_id)
        return engine.checked(self._report(found), None) if check else self._report(found)

    async def astart(self, saga: Saga, input: object = None, *, run_id: str | None = None, context: Any = None) -> str:
        """Starts the run without waiting for it, and returns its id."""
        submission = self._submission(saga, input, run_id, context)
        with reaching_temporal():
            given = await self._first_input(submission)
            if not (given and await executions.start(self._client, self._task_queue, submission.run_id, given)):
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
        since: engine.Moment | None = None,
        limit: int | None = None,
    ) -> list[Report]:
        """Returns the runs of this task queue, newest first. Temporal's listing may lag a moment behind."""
        statuses = engine.check_listing(status, limit)
        earliest = 0.0 if since is None else engine.moment(time.time(), "since", since)
        reports: list[Report] = []
        listed = await self._listed(earliest, statuses is not None and set(statuses).isdisjoint(FINAL))
        for run_id, began in listed.items():
            # A run that was undone or continued is older than its latest workflow.
            if limit == 0 or (limit is not None and len(reports) >= limit and reports[-limit].started_at >= began):
                break
            with suppress(RunNotFound):  # Its retention has just run out.
                report = await self._listed_report(run_id, began)
                if report.started_at.timestamp() < earliest:
                    continue
                if saga in (None, report.saga) and (statuses is None or report.status in statuses):
                    insort(reports, report, key=lambda report: report.started_at)
        return reports[::-1][:limit]

    async def aapprovals(self, run_id: str | None = None) -> list[Approval]:
        """Returns those that are pending, of the oldest run first."""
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
            result = engine.store_result(self._registry, (await self._read(run_id)).state, step, decision, result)
        fields = {"step": str(step), "result": result, "revision": revision}
        return await self._decide(run_id, str(decision), by, note, **fields)

    async def aundo(self, run_id: str, *, by: str, note: str = "", revision: int | None = None) -> Report:
        """Turns a run back, even a completed one, while Temporal retains it. Refused past a pivot."""
        return await self._decide(run_id, "undo", by, note, revision=revision)

    def _submission(self, saga: Saga, input: object, run_id: str | None, context: Any) -> Submission:
        if not isinstance(saga, Saga):
            raise DefinitionError(f"expected a Saga, not {saga!r}")
        submission = Submission(saga, input, run_id, context, time.time())
        if submission.run_id.endswith(UNDO):
            raise InvalidInput(f"a run id may not end in {UNDO!r}, which names the workflow that undoes a run")
        return submission

    async def _first_input(self, submission: Submission) -> RawValue | None:
        """Returns the input of a new run's workflow, or None if only an existing run can be meant."""
        run_id, saga = submission.run_id, submission.saga
        if submission.refusal or (submission.may_exist and await executions.describe(self._client, run_id + UNDO)):
            return None  # The workflow that undid a run keeps its id taken, also after the run's own has gone.
        code = self._registry.code_of_saga(saga, run_id)
        start = ev.Started(nonce=await self._nonce(submission), code=code, **submission.start_fields())
        journal = Journal(run_id).extend([start])
        if len(journal.text) > messages.LARGE:
            raise InvalidInput(
                f"saga {saga.name!r}: its input, context and steps take {len(journal.text):,} bytes, and a run on"
                f" Temporal can start with {messages.LARGE:,}; pass ids, not contents, or split the saga"
            )
        self._registry.adopt_saga(journal.state(), engine.LocalValues(), saga)
        return Snapshot().carrying(journal)

    async def _nonce(self, submission: Submission) -> str:
        """Default keys derive from this, so a request that is delivered again sends the same keys.

        Temporal frees an id after the retention period, so the request itself counts too. Otherwise a service would
        answer another request under that id with the reply that it has kept for the first.
        """
        if not self._namespace_id:
            request = DescribeNamespaceRequest(namespace=self._client.namespace)
            described = await self._client.workflow_service.describe_namespace(request, retry=True)
            self._namespace_id = described.namespace_info.id
        given = {name: value for name, value in submission.input.items() if name not in submission.generated}
        request_text = msgspec.json.encode([submission.saga.name, given, submission.context], order="sorted")
        return engine.derive_key(self._namespace_id, submission.run_id, request_text)

    async def _existing(self, submission: Submission) -> Execution:
        try:
            found = await self._read(submission.run_id)
        except RunNotFound as error:
            raise submission.refusal or error from None
        engine.check_same_kind(found.state, submission.saga, submission.context)
        submission.check_same_input(found.state)
        return found

    async def _answer(self, decision: str, id: str, by: str, note: str) -> Report:
        try:
            return await self._decide(engine.run_of_approval(id), decision, by, note, id=id)
        except RunNotFound:
            raise DecisionError(f"there is no approval {id!r}") from None

    async def _decide(self, run_id: str, choice: str, by: str, note: str, **fields: Any) -> Report:
        signer = storable(by) if isinstance(by, str) else None
        fields |= {"decision": choice, "by": signer, "note": storable(str(note or ""))}
        try:
            decision = msgspec.convert(fields, Decision, strict=False)
        except msgspec.ValidationError as error:
            raise DecisionError(f"that is no decision: {error}") from None
        with reaching_temporal():
            while True:
                found = await self._read(run_id)
                if found.closed:
                    events = decision.events(found.journal, time.time())  # Only an undo fits a finished run.
                    if found.finished or decision.is_undo:  # Started without its undo, it would first go forward.
                        if report := await self._undo_closed(found, events):
                            return report
                        continue
                if decided := await self._updates.send(found, "decide", messages.pack(decision)):
                    return self._report(decided)

    async def _undo_closed(self, found: Execution, events: list[ev.Event]) -> Report | None:
        """A finished run is undone only once, so an id of its own keeps two people from both doing it."""
        again = found.terminated
        workflow_id, journal = found.handle.id if again else found.state.id + UNDO, found.journal.extend(events)
        given = msgspec.structs.replace(found.snapshot, idle=False).carrying(journal)
        if await executions.start(self._client, self._task_queue, workflow_id, given, again=again):
            return report_of(journal.state(), time.time(), self._client.namespace, workflow_id)
        if not again:
            raise DecisionError(f"run {journal.run_id!r} has already turned back, in the workflow {workflow_id!r}")
        return None

    async def _read(self, run_id: str) -> Execution:
        found = None
        with suppress(InvalidInput), reaching_temporal():
            found = await executions.locate(self._client, label("a run id", run_id, InvalidInput))
        if found is None:
            raise RunNotFound(f"there is no run {run_id!r} in the Temporal namespace {self._client.namespace!r}")
        return found

    async def _listed(self, earliest: float, only_unfinished: bool) -> dict[str, datetime]:
        """Returns run ids, each with the start of a workflow of its own, latest first."""
        skipped = ("ContinuedAsNew", "Completed", "Canceled") if only_unfinished else ("ContinuedAsNew",)
        query = f"WorkflowType IN ('{messages.WORKFLOW}', '{messages.OLD_WORKFLOW}')"
        query += "".join(f" AND ExecutionStatus != '{each}'" for each in skipped)
        query += f" AND StartTime >= '{datetime.fromtimestamp(max(0.0, earliest - _SKEW), UTC).isoformat()}'"
        with reaching_temporal():
            listed = [each async for each in self._client.list_workflows(query) if each.task_queue == self._task_queue]
        listed.sort(key=lambda each: each.start_time, reverse=True)
        starts: dict[str, datetime] = {}
        for each in listed:
            starts.setdefault(each.id.removesuffix(UNDO), each.start_time)
        return starts

    async def _listed_report(self, run_id: str, began: datetime) -> Report:
        """A run that cannot be read is listed as needing attention, so that it hides no other."""
        try:
            return await self.areport(run_id)
        except UnreadableRun as error:
            todo, times = [Todo(reason="unreadable", text=str(error))], {"started_at": began, "updated_at": began}
            return Report.model_validate(
                {"run_id": run_id, "saga": None, "status": "needs_attention", "revision": 0, "todo": todo, **times}
            )

    def _report(self, found: Execution) -> Report:
        incompatibility = _TERMINATED if found.terminated else found.snapshot.incompatibility
        return report_of(found.state, time.time(), self._client.namespace, found.handle.id, incompatibility)
