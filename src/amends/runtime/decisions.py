"""Recording what a person decides about a run, from any process and without definitions."""

from collections.abc import Callable
from typing import Any

from amends.core import decisions
from amends.core import events as ev
from amends.core.scheduler import Scheduler
from amends.core.state import RunState
from amends.engine.drive import decide
from amends.errors import DecisionError, RunNotFound
from amends.execute.bindings import LocalValues
from amends.execute.error_info import storable
from amends.report.model import Report
from amends.runtime.driver import Driver
from amends.runtime.live import LiveRun
from amends.runtime.manager import RunManager
from amends.runtime.registry import Registry
from amends.values.codec import Unstorable, untyped
from amends.values.shapes import shape_mismatch

# A decider turns the run, the time, who decides and their note into the events that record the decision.
Decider = Callable[[Scheduler, float, str, str], list[ev.Event]]


async def answer(manager: RunManager, driver: Driver, id: str, approved: bool, by: str, note: str) -> Report:
    def decider(scheduler: Scheduler, now: float, by: str, note: str) -> list[ev.Event]:
        return decisions.answer_approval(scheduler, now, id, approved, by, note)

    try:
        return await record(manager, driver, decisions.run_of_approval(str(id)), decider, by, note, None)
    except RunNotFound:
        raise DecisionError(f"there is no approval {id!r}") from None


async def resolve(
    manager: RunManager,
    driver: Driver,
    run_id: str,
    step: str,
    choice: str,
    by: str,
    result: Any,
    note: str,
    revision: int | None,
) -> Report:
    def decider(scheduler: Scheduler, now: float, by: str, note: str) -> list[ev.Event]:
        return decisions.resolve(scheduler, now, step, str(choice).strip().lower(), by, note, stored)

    def store() -> Any:
        return store_result(manager.registry, manager.state_of(manager.read(run_id)), step, choice, result)

    stored = None if result is None else await driver.runner.blocking(store)
    return await record(manager, driver, run_id, decider, by, note, revision)


def store_result(registry: Registry, state: RunState, name: str, decision: str, result: Any) -> Any:
    """Returns a person's result in stored form, checked against the step's type or, lacking that, its outline."""
    step, saga = state.steps.get(name), registry.saga_of(state)
    tool = step and (saga.tools.get(name) if saga else registry.local_values_of(state).tools.get(step.declared.tool))
    try:
        stored = untyped().store(result)
        if str(decision).strip().lower() not in ("happened", "retry"):
            return stored  # No other decision takes a result, and the error that says so is the more useful one.
        if step and tool and step.option <= len(tool.alternatives):
            codec = tool.option(step.option).result_codec
            stored = codec.restore(stored, codec.load(stored))
        elif step and (mismatch := shape_mismatch(step.rules, result)):
            raise Unstorable(mismatch)
    except Unstorable as error:
        raise DecisionError(f"that result does not fit step {name!r} of run {state.id!r}: {error}") from None
    return stored


def signed(decider: Decider, by: str, note: str, revision: int | None) -> Callable[[Scheduler, float], list[ev.Event]]:
    """Binds a decider to who decides and their note. It refuses a run that has changed since `revision`."""
    if not isinstance(by, str) or not by.strip():
        raise DecisionError("a decision needs `by`: who is making it")

    def events(scheduler: Scheduler, now: float) -> list[ev.Event]:
        if revision is not None and scheduler.state.seq != revision:
            raise DecisionError(f"run {scheduler.state.id!r} has changed since it was read; look at it again")
        return decider(scheduler, now, storable(by.strip(), 255), storable(str(note or "")))

    return events


async def record(
    manager: RunManager, driver: Driver, run_id: str, decider: Decider, by: str, note: str, revision: int | None
) -> Report:
    def read() -> LiveRun:
        stored, scheduler = manager.load(run_id)
        run = manager.open(scheduler.state, stored, None, None, LocalValues())
        run.reuse(scheduler)
        return run

    events = signed(decider, by, note, revision)
    run = await driver.runner.blocking(read)
    await driver.drive(run, decide(run, events))
    manager.wake_workers()
    manager.recent.keep(run)
    return run.report()


async def undo(manager: RunManager, driver: Driver, run_id: str, by: str, note: str, revision: int | None) -> Report:
    return await record(manager, driver, run_id, decisions.undo, by, note, revision)
