"""Finding that this process cannot move a run, and deciding when the ledger should say so."""

import weakref
from datetime import UTC, datetime
from typing import cast

from amends.core.agenda import Agenda
from amends.core.moves import next_move
from amends.core.rules import Kind
from amends.core.state import RunState
from amends.core.step import Step
from amends.core.verdicts import due, follow_up, unnoticed
from amends.definition.bindings import Memory
from amends.definition.saga import Saga
from amends.definition.sources import Sources
from amends.engine.drive import block
from amends.engine.requests import Procedure
from amends.ledger.protocol import Stored
from amends.report.model import Report
from amends.runtime.host import RunManager
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.registry import Registry


def call_obstacle(
    registry: Registry, saga: Saga | None, memory: Memory, state: RunState, step: Step, kind: Kind
) -> str | None:
    """Why this process cannot make that step's next move: it lacks the tool, or the value of an argument."""
    declared = saga.tools[step.name] if saga else memory.tools.get(step.declared.tool)
    if declared is None:
        return registry.missing_tool(step)
    if step.arguments is None:
        return None
    passed = memory.arguments.get(step.name, {})
    sources = Sources(declared, step.option, step.arguments, passed, registry.provide, state.start.nonce)
    has_self = declared.name in memory.selves or any(tool.owner is not None for tool in (declared, sources.tool))
    reason = sources.obstacle(kind, attempting=next_move(state, step).what == "attempt", has_self=has_self)
    return reason and f"step {step.name!r} {reason}."


def run_obstacle(registry: Registry, agenda: Agenda, now: float) -> str | None:
    """Why this process cannot move that run. Moves that only show later are checked as `drive` reaches them."""
    state = agenda.state
    memory = registry.memory_of(state)
    if reason := registry.obstacle(state, memory):
        return reason
    if agenda.current().timed:  # Looking ahead makes due steps `moving`, which the caller's report must not show.
        agenda = Agenda(state)
    if state.phase == "open" or state.in_flight or follow_up(agenda, now):
        return None
    moves = agenda.current().moving.items()
    saga = registry.saga_of(state)
    reasons = (call_obstacle(registry, saga, memory, state, state.steps[name], move.kind) for name, move in moves)
    return next(filter(None, reasons), None)


def claim(manager: RunManager, stored: Stored, state: RunState) -> LiveRun:
    """Takes a run over. `drive` then blocks it, rather than make a move without something that its caller had."""
    run, registry = manager.claim(stored, state), manager.registry
    saga, memory, ref = run.bindings.saga, run.bindings.memory, weakref.ref(run)
    run.obstacle = lambda step, kind: call_obstacle(registry, saga, memory, cast(LiveRun, ref()).state, step, kind)
    return run


def unless_blocked(registry: Registry, run: LiveRun, procedure: Procedure[None]) -> Procedure[None]:
    reason = run_obstacle(registry, run.agenda, run.now)
    yield from procedure if reason is None else block(run, reason)


def entry_obstacle(registry: Registry, state: RunState, memory: Memory) -> str | None:
    """Why a scope cannot be entered again. Its caller brings unrecorded arguments, but not an earlier default."""
    if reason := registry.obstacle(state, memory, entering=True):
        return reason
    for step in state.steps.values():
        tool = memory.tools.get(step.declared.tool)
        if tool is not None and step.action.verdict is None and step.arguments:
            sources = Sources(tool, step.option, step.arguments, {}, registry.provide, state.start.nonce)
            if reason := sources.changed_default(step.arguments):
                return f"step {step.name!r} {reason}."
    return None


def report_without_blocking(manager: RunManager, agenda: Agenda, is_due: bool) -> Report | None:
    """The report of a run that this process cannot move and should leave as it is. None if it should claim the run.

    It claims the run to move it, or to record that it is blocked. That is recorded once, by whichever worker is first.
    """
    state, registry, now = agenda.state, manager.registry, manager.clock.now()
    if (reason := run_obstacle(registry, agenda, now)) is None:
        return None
    get_logger(run_id=state.id).warning("run lacks its definition")
    report = manager.report(agenda, reason)
    if state.blocked is not None:
        return None if manager.settings.has_on_attention and unnoticed(agenda) else report
    if not is_due:
        return report
    if now < (until := left_to_others_until(registry, agenda, manager.settings.lease)):
        return report.model_copy(update={"due_at": datetime.fromtimestamp(until, UTC)})
    return None


def left_to_others_until(registry: Registry, agenda: Agenda, lease: float) -> float:
    """A due run whose name a worker does not know may be another worker's, so it is not blocked before this time."""
    state = agenda.state
    return max(state.at, due(agenda) or 0.0) + lease if registry.lacks_name(state, registry.memory_of(state)) else 0.0
