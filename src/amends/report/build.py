"""From a run's state to its report."""

from typing import Any

from amends.core.agenda import Agenda
from amends.core.call import CallState
from amends.core.decisions import correctable_results, why_no_undo
from amends.core.moves import DONE, Move
from amends.core.state import RunState
from amends.core.step import Step
from amends.core.values import plain
from amends.core.verdicts import FINAL, due, status
from amends.report.model import CompensationStatus, Report, StepStatus, Todo
from amends.report.todo import todos


def build_report(agenda: Agenda, now: float, ledger: str | None = None, obstacle: str | None = None) -> Report:
    """`ledger` goes into the commands. An `obstacle` is why this process cannot move the run."""
    state, reached = agenda.state, status(agenda)
    moves = agenda.current().moves
    lists: dict[str, list[str]] = {}
    steps = {}
    for name, step in state.steps.items():
        steps[name] = fields = _step(state, step, moves[name], waits=name in agenda.timed)
        if heading := _heading(state, step, fields):
            lists.setdefault(heading, []).append(name)
    for name in correctable_results(agenda):
        steps[name]["correctable"] = True
    if "corrected" in lists:
        lists["incidents"] = [f"{name} could not be undone, and was corrected" for name in lists["corrected"]]
    unfinished = reached not in FINAL
    todo = todos(agenda, now, ledger) if unfinished else []
    if obstacle := obstacle or (state.blocked.reason if state.blocked else None):
        todo.insert(0, Todo(reason="definition", text=obstacle))
    due_at = due(agenda) if unfinished else None
    return Report.model_validate(
        {
            "run_id": state.id,
            "saga": state.start.saga,
            "version": state.start.version,
            "status": reached,
            "reason": state.stopped and state.stopped.reason,
            "started_at": state.start.at,
            "updated_at": state.at,
            "due_at": None if due_at is None else max(due_at, state.at),
            "undoable": why_no_undo(state) is None,
            "revision": state.seq,
            "context": plain(state.start.context),
            "steps": steps,
            "todo": todo,
            **lists,
        }
    )


def _step(state: RunState, step: Step, move: Move, waits: bool) -> dict[str, Any]:
    action, undoing = step.action, _compensation_in_play(state, step)
    fields: dict[str, Any] = {
        "name": step.name,
        "tool": step.rules.tool,
        "compensability": step.rules.compensability,
        "status": _action_status(state, step, move, waits),
        "arguments": plain(step.arguments),
        "result": plain(action.result),
        "unstored": action.unstored,
        "key": action.key,
        "external_id": step.external_id,
        "started_at": action.started_at,
        "finished_at": action.finished_at,
        "attempts": action.attempts,
        "approver": action.approver,
        "made_good_by": step.made_good_by,
    }
    error = action.error
    if undoing is not None:
        error = error or undoing.error
        fields |= {
            "compensation": _compensation_status(undoing, waits),
            "compensation_key": undoing.key,
            "compensation_error": undoing.error and undoing.error.message,
            "compensation_attempts": undoing.attempts,
            "compensation_started_at": undoing.started_at,
            "compensated_at": undoing.finished_at if undoing.verdict == "succeeded" else None,
            "approver": undoing.approver or action.approver,
            "cost": undoing.cost,
            "diff": undoing.conflict.diff if undoing.conflict and undoing.refusal == "conflict" else None,
        }
    if error is not None:
        fields["error"] = f"{error.message}\n\n{error.traceback}" if error.traceback else error.message
        fields["message"] = error.message
    return fields


def _compensation_in_play(state: RunState, step: Step) -> CallState | None:
    """Returns the step's compensation if it is owed, or has been attempted."""
    action, undoing = step.action, step.compensation
    if undoing is not None:
        return undoing if undoing.attempts or action.may_have_effect else None
    in_case = action.in_doubt and action.running is None and step.rules.on_unknown == "compensate"
    is_owed = state.goes_back(step) and step.rules.compensation and (action.effect or in_case) and not action.left
    return step.call("compensation") if is_owed else None


def _action_status(state: RunState, step: Step, move: Move, waits: bool) -> StepStatus:
    action = step.action
    if action.verdict == "failed":
        return "skipped" if step.on_failure == "skip" and move is DONE else "failed"
    if action.verdict is not None:
        return action.verdict
    if action.running is not None and action.running.state == "running":
        return "running"
    if action.doubts:
        return "unknown"
    if move is DONE:
        return "failed" if action.attempts or step.replaced else "skipped"
    return "waiting" if waits or move.what == "paused" or (action.approval and not action.attempts) else "pending"


def _compensation_status(call: CallState, waits: bool) -> CompensationStatus:
    if call.left:
        return "left"
    if call.verdict is not None:
        return "succeeded" if call.verdict == "succeeded" else "conflict" if call.refusal == "conflict" else "failed"
    if call.running is not None and call.running.state == "running":
        return "running"
    return "unknown" if call.doubts else "waiting" if waits else "pending"


def _heading(state: RunState, step: Step, fields: dict[str, Any]) -> str | None:
    action, undoing = step.action, step.compensation
    if step.possible_duplicate():
        return "unresolved"
    if undoing is not None and undoing.verdict == "succeeded":
        return "corrected" if step.rules.corrects else "compensated"
    if action.verdict == "succeeded":
        if undoing is not None and undoing.in_doubt:
            return "unresolved"
        owed = (step.turned_back or (state.stopped and not state.pivot)) and step.rules.compensation and not action.left
        return "unresolved" if owed and not (undoing and undoing.left) else "succeeded"
    if action.in_doubt:
        return "unresolved"
    return "failed" if action.verdict == "failed" or fields["status"] == "failed" else None
