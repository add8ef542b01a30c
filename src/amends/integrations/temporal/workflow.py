"""The one workflow: it drives any saga's run from its events, and needs no definitions."""

import asyncio
from dataclasses import replace
from datetime import timedelta

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from amends.core import events as ev
from amends.core.agenda import Agenda
from amends.core.verdicts import FINAL, next_timer, status, unnoticed
from amends.definition.values import describe_invalid
from amends.engine.drive import cut_off, drive, take_over
from amends.engine.requests import Procedure
from amends.engine.run import Run
from amends.errors import DecisionError
from amends.integrations.temporal import wire
from amends.integrations.temporal.decisions import Decision, staged
from amends.integrations.temporal.driver import Driver
from amends.integrations.temporal.journal import Journal, Snapshot
from amends.integrations.temporal.reports import report_of
from amends.runtime.sagas import resume

_A_MINUTE = timedelta(minutes=1)
_TOO_LARGE = "Its events have outgrown a Temporal history, so it makes no more calls. Settle what stands by hand."


# The engine touches no clock, thread or I/O, and no user code runs here, so a sandbox would only cost time.
@workflow.defn(name=wire.WORKFLOW, sandboxed=False)
class SagaWorkflow:
    @workflow.init
    def __init__(self, given: RawValue) -> None:
        self._given, self._start = given, Snapshot.unpack(given)
        self._run_id = workflow.info().workflow_id.removesuffix(wire.UNDO)
        self._obstacle: str | None = None
        self._loaded, self._resting = asyncio.Event(), asyncio.Event()
        self._rests = self._start.rests
        self._called = self._ending = self._finished = False
        if self._start.events is not None:
            self._load(Journal(self._run_id, self._start.events))

    def _load(self, journal: Journal) -> None:
        if self._start.undo is not None:
            journal.events.extend(Decision(**self._start.undo).events(journal, workflow.time()))
        self._journal, self._driver = journal, Driver(journal, self._start.announced)
        self._loaded.set()

    @workflow.run
    async def run(self, given: RawValue) -> RawValue:
        life, cancelled = asyncio.create_task(self._live()), False
        while True:
            try:
                await asyncio.shield(life)
                break
            except asyncio.CancelledError:
                if life.cancelled():  # the worker is only dropping it from its cache
                    raise
                if self._loaded.is_set() and not life.done():
                    self._turn_back()
                cancelled = True
        if not self._finished:
            if cancelled:
                self._turn_back()
            workflow.continue_as_new(self._snapshot(wire.LARGE))
        if cancelled and status(self._driver.run.agenda) != "completed":
            raise asyncio.CancelledError
        return self._snapshot(wire.LARGE)

    def _turn_back(self) -> None:
        self._adopt(staged(self._journal, workflow.time(), lambda run: cut_off(run, "it was cancelled")))

    def _adopt(self, events: list[ev.Event]) -> None:
        if events:
            self._resting.clear()
        self._driver.adopt(events)

    async def _live(self) -> None:
        """Until the run is finished, or must go on in a new execution."""
        if not self._loaded.is_set():
            self._load(await self._recall())
            if workflow.cancellation_reason() is not None:
                self._turn_back()
        driver, run = self._driver, self._driver.run
        while True:
            called, self._called = self._called, False
            await self._admit()
            rests = self._obstacle is not None or await driver.take_turn(resume(run, set()) if called else _go_on(run))
            self._finished = rests and not run.detached and status(run.agenda) in FINAL
            if self._finished or driver.history_is_full():
                break
            if rests:
                self._rests += 1
                self._resting.set()
            if rests or driver.setbacks > 1:
                await driver.wait(self._next_turn(rests))
            self._resting.clear()
        self._ending = True
        self._resting.set()
        while not workflow.all_handlers_finished():
            await asyncio.sleep(0)

    async def _recall(self) -> Journal:
        text = b""
        while len(text) < self._start.size:
            found = await workflow.execute_activity(
                wire.RECALL, args=[self._given, len(text)], result_type=RawValue, start_to_close_timeout=_A_MINUTE
            )
            text += found.payload.data
        return Journal.parse(self._run_id, text[: self._start.size])

    async def _admit(self) -> None:
        """Asked before each turn, so that a run that has waited meets today's policy and definitions."""
        driver, text = self._driver, bytes(self._journal.text)
        terms = wire.Terms.unpack(
            await workflow.execute_local_activity(
                wire.ADMIT, wire.raw(text, b"binary/plain"), result_type=RawValue, start_to_close_timeout=_A_MINUTE
            )
        )
        driver.run.settings, driver.has_on_event = terms.settings, terms.has_on_event
        self._obstacle = _TOO_LARGE if len(text) > 2 * wire.BUDGET else terms.obstacle
        driver.adopt([replace(gate, at=workflow.time()) for gate in terms.gates])
        driver.setbacks += self._obstacle is not None

    def _next_turn(self, rests: bool) -> float | None:
        run, now = self._driver.run, workflow.time()
        if self._obstacle is _TOO_LARGE:
            return None
        if self._obstacle is not None or not rests:
            return now + min(60.0, 0.25 * 2.0 ** min(self._driver.setbacks, 8))
        time = next_timer(run.agenda)
        if run.settings.has_on_attention and unnoticed(run.agenda):  # it raised, and must be told again
            return min(time or now + 60, now + 60)
        return time

    def _snapshot(self, most: int) -> RawValue:
        info, reached = workflow.info(), status(Agenda(self._journal.state()))
        snapshot = Snapshot(
            status=reached,
            obstacle=None if reached in FINAL else self._obstacle,
            resting=self._finished if self._ending else self._resting.is_set(),
            rests=self._rests,
            announced=self._driver.announced,
            workflow_id=info.workflow_id,
            execution=info.run_id,
            size=len(self._journal.text),
        )
        return self._journal.pack(snapshot, most)

    @workflow.update(name="resume")
    async def resume(self) -> RawValue:
        """Moves the run as a caller does, and answers once nothing more can be done now."""
        if self._resting.is_set() and not self._ending:
            self._called = True
            self._resting.clear()
            self._driver.run.touch()
        while not self._resting.is_set():
            await self._resting.wait()
        return self._snapshot(wire.SMALL)

    @workflow.update(name="decide")
    async def decide(self, decision: RawValue) -> RawValue:
        await self._loaded.wait()
        self._adopt(self._events_of(decision))
        return self._snapshot(wire.SMALL)

    @decide.validator
    def check_decision(self, decision: RawValue) -> None:
        """A decision that is refused here leaves nothing in the history."""
        if self._loaded.is_set():
            self._events_of(decision)

    def _events_of(self, decision: RawValue) -> list[ev.Event]:
        if self._ending:
            raise ApplicationError("this execution of the workflow is ending; send it again", type="Ending")
        try:
            return Decision.unpack(decision).events(self._journal, workflow.time())
        except ValidationError as error:
            raise ApplicationError(f"that is no decision: {describe_invalid(error)}", type="DecisionError") from None
        except DecisionError as error:
            raise ApplicationError(str(error), type="DecisionError") from None

    @workflow.signal(name="heard")
    def heard(self, number: int, answer: RawValue) -> None:
        if self._loaded.is_set() and not self._ending and (reply := wire.Answer.unpack(answer).reply):
            self._driver.hear(number, reply)

    @workflow.query(name="report")
    def report(self) -> RawValue:
        if not self._loaded.is_set():
            raise ApplicationError("the run is still reading its earlier events; ask again")
        info = workflow.info()
        report = report_of(self._journal.state(), workflow.time(), info.namespace, info.workflow_id, self._obstacle)
        if len(text := report.model_dump_json().encode()) > wire.LARGE:
            raise ApplicationError("the report is too large for one query; read it with TemporalOrchestrator.areport")
        return wire.raw(text)

    @workflow.query(name="snapshot")
    def snapshot(self) -> RawValue:
        return self._snapshot(wire.LARGE) if self._loaded.is_set() else self._given

    @workflow.query(name="slice")
    def slice(self, blob: int, offset: int) -> RawValue:
        text = self._journal.text if blob == wire.EVENTS else self._driver.parcels[blob]
        return wire.raw(bytes(text[offset : offset + wire.LARGE]), b"binary/plain")


def _go_on(run: Run) -> Procedure[None]:
    yield from take_over(run, ())
    yield from drive(run)
