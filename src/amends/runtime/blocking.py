"""Finding that this process lacks what a run needs, and deciding when the ledger should record the run as blocked."""

import weakref
from datetime import UTC, datetime
from typing import cast

from amends.core.next_action import next_action
from amends.core.scheduler import Scheduler
from amends.core.spec import Kind
from amends.core.state import RunState
from amends.core.status import due, follow_up, unnoticed
from amends.core.step import Step
from amends.define.saga import Saga
from amends.engine.drive import block
from amends.engine.requests import Procedure
from amends.execute.bindings import LocalValues
from amends.execute.sources import Sources
from amends.ledger.protocol import Stored
from amends.report.model import Report
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.manager import RunManager
from amends.runtime.registry import Registry


def call_incompatibility(
    registry: Registry, saga: Saga | None, local_values: LocalValues, state: RunState, step: Step, kind: Kind
) -> str | None:
    """Says why this process cannot take a step's next action: it lacks the tool, or the value of an argument."""
    declared = saga.tools[step.name] if saga else local_values.tools.get(step.declared.tool)
    if declared is None:
        return registry.missing_tool(step)
    if step.arguments is None:
        return None
    passed = local_values.arguments.get(step.name, {})
    sources = Sources(declared, step.option, step.arguments, passed, registry.provide, state.start.nonce)
    has_self = declared.name in local_values.selves or any(tool.owner is not None for tool in (declared, sources.tool))
    reason = sources.incompatibility(kind, attempting=next_action(state, step).what == "attempt", has_self=has_self)
    return reason and f"step {step.name!r} {reason}."


def run_incompatibility(registry: Registry, scheduler: Scheduler, now: float) -> str | None:
    """Says why this process cannot advance the run now. Later actions are checked as `drive` reaches them."""
    state = scheduler.state
    local_values = registry.local_values_of(state)
    if reason := registry.incompatibility(state, local_values):
        return reason
    if scheduler.current().parked:  # Looking ahead makes due steps `ready`, which the caller's report must not show.
        scheduler = Scheduler(state)
    if state.phase == "open" or state.in_flight or follow_up(scheduler.advance_to(now), now):
        return None
    next_actions = scheduler.current().ready.items()
    saga = registry.saga_of(state)
    reasons = (
        call_incompatibility(registry, saga, local_values, state, state.steps[name], planned.kind)
        for name, planned in next_actions
    )
    return next(filter(None, reasons), None)


def claim(manager: RunManager, stored: Stored, state: RunState) -> LiveRun:
    """Takes a run over. `drive` then blocks it, rather than make a call without something that its caller had."""
    run, registry = manager.claim(stored, state), manager.registry
    saga, local_values, ref = run.bindings.saga, run.bindings.local_values, weakref.ref(run)
    run.incompatibility = lambda step, kind: call_incompatibility(
        registry, saga, local_values, cast(LiveRun, ref()).state, step, kind
    )
    return run


def unless_blocked(registry: Registry, run: LiveRun, procedure: Procedure[None]) -> Procedure[None]:
    reason = run_incompatibility(registry, run.scheduler, run.now)
    yield from procedure if reason is None else block(run, reason)


def entry_incompatibility(registry: Registry, state: RunState, local_values: LocalValues) -> str | None:
    """Says why a scope cannot be entered again. Its caller brings unrecorded arguments, but not an earlier default."""
    if reason := registry.incompatibility(state, local_values, entering=True):
        return reason
    for step in state.steps.values():
        tool = local_values.tools.get(step.declared.tool)
        if tool is not None and step.action.verdict is None and step.arguments:
            sources = Sources(tool, step.option, step.arguments, {}, registry.provide, state.start.nonce)
            if reason := sources.changed_default(step.arguments):
                return f"step {step.name!r} {reason}."
    return None


def report_without_blocking(manager: RunManager, scheduler: Scheduler, is_due: bool) -> Report | None:
    """Returns the report of a run that this process cannot advance and should leave alone, or None to claim the run.

    A run is claimed to advance it, or to record that it is blocked. The first worker to find that records it, once.
    """
    state, registry, now = scheduler.state, manager.registry, manager.clock.now()
    if (reason := run_incompatibility(registry, scheduler, now)) is None:
        return None
    get_logger(run_id=state.id).warning("run lacks its definition")
    report = manager.report(scheduler, reason)
    if state.blocked is not None:
        return None if manager.settings.has_on_attention and unnoticed(scheduler) else report
    if not is_due:
        return report
    if now < (until := left_to_others_until(registry, scheduler, manager.settings.lease)):
        return report.model_copy(update={"due_at": datetime.fromtimestamp(until, UTC)})
    return None


def left_to_others_until(registry: Registry, scheduler: Scheduler, lease: float) -> float:
    """Returns the earliest time to block a due run. One whose name this worker lacks may be another worker's."""
    state = scheduler.state
    return (
        max(state.at, due(scheduler) or 0.0) + lease
        if registry.lacks_name(state, registry.local_values_of(state))
        else 0.0
    )
