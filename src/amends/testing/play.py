"""Playing one schedule of faults, from a fresh world until the run is final or needs a person."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

from amends import Approval, DecisionError, MemoryLedger, Report
from amends.adapters import FINAL, signature
from amends.testing.case import Case
from amends.testing.process import LEASE, MOST_TRIES, Process
from amends.testing.schedule import EXPIRY, REFUSAL, REJECTION, UNDO, Faults, Point, Schedule
from amends.testing.timeline import Loops, Timeline

T = TypeVar("T")
RUN_ID = "explored"
_ROUNDING = 0.001  # A report's times are not exact.


class Play:
    """Plays a schedule in its constructor, and keeps the states, the report and the history."""

    def __init__(self, case: Case, faults: Faults, loops: Loops) -> None:
        self.case, self.faults = case, faults
        self.errors: dict[tuple[str, str, str], str] = {}
        self.undone = self.changed = False
        self._ledger, self._timeline, self._schedule = MemoryLedger(), Timeline(loops), Schedule(faults)
        self._answers: dict[str, bool | None] = {}
        self.start = deepcopy(loops.call(case.observe))
        self._process = self._boot()
        try:
            self._survive(self._begin)
            self.report = self._settle()
            if UNDO in faults and self.report.status == "completed":
                with suppress(DecisionError):  # The run is past a pivot.
                    self._process.orchestrator.undo(RUN_ID, by="explore")
                    self.undone, self.report = True, self._settle()
            self._timeline.land_all()
            self.end = self._observe()
            self.history = self._process.orchestrator.history(RUN_ID)
        finally:
            self._process.orchestrator.close()

    @property
    def points(self) -> list[Point]:
        return self._schedule.points

    @property
    def endless(self) -> str | None:
        return self._process.endless

    @property
    def struck(self) -> list[str]:
        return [point.fault(point.struck_by) for point in self.points if point.struck_by] + [UNDO] * self.undone

    @property
    def later_points(self) -> list[Point]:
        """The points that the run passed after the last fault."""
        last = max((number for number, point in enumerate(self.points) if point.struck_by), default=-1)
        return [point for point in self.points[last + 1 :] if not self.undone or point.kind == "compensation"]

    @property
    def detours(self) -> Faults:
        """A refusal or a rejection for each action that a completed run went on without."""
        done = {(step.name, step.tool) for step in self.report.steps.values() if step.status == "succeeded"}
        return tuple(
            point.fault(REJECTION if point.is_approval else REFUSAL)
            for point in self.points
            if (point.step, point.tool) not in done and not point.is_repeat
            if point.struck_by or not point.is_approval
        )

    def _observe(self) -> Any:
        state = deepcopy(self._timeline.loops.call(self.case.observe))
        self.changed |= state != self.start
        return state

    def _boot(self) -> Process:
        return Process(self.case, self._ledger, self._timeline, self._schedule, self._answer, self.errors)

    def _answer(self, approval: Approval) -> bool | None:
        if approval.id not in self._answers:
            what = self._schedule.reach(approval.step, approval.tool, approval.kind, approval=True)
            self._answers[approval.id] = None if what == EXPIRY else what != REJECTION
        return self._answers[approval.id]

    def _begin(self) -> None:
        case, orchestrator = self.case, self._process.orchestrator
        if case.saga is not None:
            orchestrator.run(case.saga, case.input, run_id=RUN_ID, context=case.context, check=False, independent=True)
            return
        assert case.agent is not None
        scope = orchestrator.scope(RUN_ID, context=case.context, independent=True)
        agent = partial(case.agent, scope) if _takes_an_argument(case.agent) else case.agent
        with suppress(Exception), scope:  # The report says what became of it.
            self._timeline.loops.call(agent)

    def _survive(self, work: Callable[[], T]) -> T | None:
        """Does `work`, and starts another process if this one crashes."""
        process, result = self._process, None
        try:
            result = work()
        except BaseException as error:  # An agent's framework may have wrapped the crash.
            if not process.dead or isinstance(error, KeyboardInterrupt):
                raise
        process.await_calls()
        if process.dead and not process.endless:
            process.orchestrator.close()
            self._observe()
            self._timeline.move_to(self._timeline.now() + LEASE + _ROUNDING)
            self._process = self._boot()
        return result

    def _settle(self) -> Report:
        """Recovers the run as a worker would, until it is final, needs a person, or only repeats a silent lookup."""
        before = None
        for _ in range(MOST_TRIES * 10):
            report = self._process.orchestrator.report(RUN_ID)
            asks_in_vain = report.status == "needs_attention" and report.steps == before
            if report.status in FINAL or report.due_at is None or self.endless or asks_in_vain:
                break
            before = report.steps
            self._timeline.move_to(report.due_at.timestamp() + _ROUNDING)
            for moved in self._survive(self._process.orchestrator.recover) or ():
                if any(todo.reason == "definition" for todo in moved.todo):
                    return moved
        return report


def _takes_an_argument(function: Callable[..., Any]) -> bool:
    parameters = signature(function).parameters.values()
    return any(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
