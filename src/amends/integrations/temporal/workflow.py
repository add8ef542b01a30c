"""The workflow of a run. It drives any saga from the run's events, and needs no definitions."""

import asyncio
from datetime import timedelta
from functools import partial

import msgspec
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from amends import DecisionError
from amends.adapters import driver as engine
from amends.adapters.driver import Admission, Answer, Decision, Journal, ev
from amends.integrations.temporal import messages
from amends.integrations.temporal.driver import Driver
from amends.integrations.temporal.messages import Snapshot, raw, unpack
from amends.integrations.temporal.reports import report_of

_A_MINUTE = timedelta(minutes=1)
_TOO_LARGE = "Its events have outgrown a Temporal history, so it makes no more calls. Settle what stands by hand."


# The engine touches no clock, thread or I/O, and no user code runs here, so a sandbox would only cost time.
@workflow.defn(name=messages.WORKFLOW, sandboxed=False)
class RunWorkflow:
    @workflow.init
    def __init__(self, given: RawValue) -> None:
        self._given, self._start = given, unpack(given, Snapshot)
        self._run_id = workflow.info().workflow_id.removesuffix(messages.UNDO)
        self._incompatibility: str | None = None
        self._loaded, self._idle, self._times_idle = asyncio.Event(), asyncio.Event(), self._start.times_idle
        self._has_caller = self._ending = self._finished = False
        if text := self._start.text:
            self._load(text)

    def _load(self, text: bytes) -> None:
        self._journal = Journal(self._run_id, text)
        self._driver = Driver(self._journal, self._start.announced)
        self._loaded.set()

    @workflow.run
    async def run(self, given: RawValue) -> RawValue:
        driving, cancelled = asyncio.create_task(self._drive_to_the_end()), False
        while True:
            try:
                await asyncio.shield(driving)
                break
            except asyncio.CancelledError:
                if driving.cancelled():  # The worker is only dropping the workflow from its cache.
                    raise
                if self._loaded.is_set() and not driving.done():
                    self._turn_back()
                cancelled = True
        if not self._finished:
            if cancelled:
                self._turn_back()
            workflow.continue_as_new(self._snapshot(messages.LARGE))
        if cancelled and self._journal.status() != "completed":
            raise asyncio.CancelledError
        return self._snapshot(messages.LARGE)

    def _turn_back(self) -> None:
        self._adopt(self._journal.stage(workflow.time(), partial(engine.cut_off, reason="it was cancelled")))

    def _adopt(self, events: list[ev.Event]) -> None:
        if events:
            self._idle.clear()
        self._driver.adopt(events)

    async def _drive_to_the_end(self) -> None:
        """Returns when the run is finished, or must go on in a new execution."""
        if not self._loaded.is_set():
            self._load(await self._recall())
            if workflow.cancellation_reason() is not None:
                self._turn_back()
        driver, run = self._driver, self._driver.run
        while True:
            idle, wake_at = await self._drive_once()
            self._finished = idle and run.is_quiet and engine.status(run.scheduler) in engine.FINAL
            if self._finished or driver.history_is_full():
                break
            if idle:
                self._times_idle += 1
                self._idle.set()
            if idle or driver.stalls > 1:
                await driver.sleep(wake_at)
            self._idle.clear()
        self._ending = True
        self._idle.set()
        while not workflow.all_handlers_finished():
            await asyncio.sleep(0)

    async def _recall(self) -> bytes:
        text = b""
        while len(text) < self._start.size:
            found = await workflow.execute_activity(
                messages.RECALL, args=[self._given, len(text)], result_type=RawValue, start_to_close_timeout=_A_MINUTE
            )
            text += found.payload.data
        return text[: self._start.size] + self._start.tail

    async def _drive_once(self) -> tuple[bool, float | None]:
        """Returns whether nothing more can be done now, and when to drive the run again.

        The worker is asked each time, so that a run that has waited meets today's policy and definitions.
        """
        driver, run = self._driver, self._driver.run
        for_caller, self._has_caller = self._has_caller, False
        if len(self._journal.text) > 2 * messages.BUDGET:
            self._incompatibility = _TOO_LARGE
            return True, None
        seen, admitting = run.changes, partial(workflow.execute_local_activity, start_to_close_timeout=_A_MINUTE)
        admission = unpack(await admitting(messages.ADMIT, raw(self._journal.text), result_type=RawValue), Admission)
        self._incompatibility = incompatibility = admission.incompatibility
        driver.adopt([msgspec.structs.replace(gate, at=workflow.time()) for gate in admission.preconditions])
        if incompatibility is None:
            idle = await driver.drive(admission, engine.resume(run, for_caller=for_caller))
        elif run.changes != seen:  # A decision came while the worker was being asked, and may lift the obstacle.
            idle = False
        else:
            is_due = admission.blocked_from is not None and admission.blocked_from <= workflow.time()
            idle = await driver.drive(admission, engine.block(run, incompatibility) if is_due else engine.notify(run))
        driver.stalls = driver.stalls + 1 if incompatibility or not idle else 0
        now, wake_at = workflow.time(), engine.next_timer(run.scheduler)
        if driver.stalls:
            return idle, now + min(60.0, 0.25 * 2.0 ** min(driver.stalls, 8))
        if run.settings.has_on_attention and engine.unnoticed(run.scheduler):  # It raised, and must be told again.
            return idle, min(wake_at or now + 60, now + 60)
        return idle, wake_at

    def _snapshot(self, most: int) -> RawValue:
        info, reached = workflow.info(), self._journal.status()
        return Snapshot(
            status=reached,
            incompatibility=None if reached in engine.FINAL else self._incompatibility,
            idle=self._finished if self._ending else self._idle.is_set(),
            times_idle=self._times_idle,
            announced=self._driver.announced,
            workflow_id=info.workflow_id,
            execution=info.run_id,
            size=len(self._journal.text),
        ).carrying(self._journal, most)

    @workflow.update(name="resume")
    async def resume(self) -> RawValue:
        """Moves the run as a caller does, and answers once nothing more can be done now."""
        if self._idle.is_set() and not self._ending:
            self._has_caller = True
            self._idle.clear()
            self._driver.run.touch()
        while not self._idle.is_set():
            await self._idle.wait()
        return self._snapshot(messages.SMALL)

    @workflow.update(name="decide")
    async def decide(self, decision: RawValue) -> RawValue:
        await self._loaded.wait()
        self._adopt(self._events_of(decision))
        return self._snapshot(messages.SMALL)

    @decide.validator
    def check_decision(self, decision: RawValue) -> None:
        """A decision that is refused here leaves nothing in the history."""
        if self._loaded.is_set():
            self._events_of(decision)

    def _events_of(self, decision: RawValue) -> list[ev.Event]:
        if self._ending:
            raise ApplicationError("this execution of the workflow is ending; send it again", type="Ending")
        try:
            return unpack(decision, Decision).events(self._journal, workflow.time())
        except msgspec.DecodeError as error:
            raise ApplicationError(f"that is no decision: {error}", type="DecisionError") from None
        except DecisionError as error:
            raise ApplicationError(str(error), type="DecisionError") from None

    @workflow.signal(name="outcome")
    def outcome(self, number: int, answer: RawValue) -> None:
        if self._loaded.is_set() and not self._ending and (reply := unpack(answer, Answer).reply):
            self._driver.hear(number, reply)

    @workflow.query(name="report")
    def report(self) -> RawValue:
        if not self._loaded.is_set():
            raise ApplicationError("the run is still reading its earlier events; ask again")
        info = workflow.info()
        report = report_of(
            self._journal.state(), workflow.time(), info.namespace, info.workflow_id, self._incompatibility
        )
        if len(text := report.model_dump_json().encode()) > messages.LARGE:
            raise ApplicationError("the report is too large for one query; read it with TemporalOrchestrator.areport")
        return raw(text, b"json/plain")

    @workflow.query(name="snapshot")
    def snapshot(self) -> RawValue:
        return self._snapshot(messages.LARGE) if self._loaded.is_set() else self._given

    @workflow.query(name="slice")
    def slice(self, number: int, offset: int) -> RawValue:
        text = self._journal.text if number == messages.EVENTS else self._driver.large_payloads[number]
        return raw(text[offset : offset + messages.LARGE])
