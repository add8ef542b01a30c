"""The statuses that reports give for a step's action, its compensation, and the step as a whole."""

from typing import Literal

from amends.core.call import CallState
from amends.core.next_action import DONE, NextAction
from amends.core.state import RunState
from amends.core.step import Step

StepStatus = Literal["pending", "waiting", "running", "succeeded", "failed", "unknown", "skipped"]
CompensationStatus = Literal["pending", "waiting", "running", "succeeded", "failed", "unknown", "conflict", "left"]
Standing = Literal["succeeded", "compensated", "corrected", "failed", "unresolved"]


def action_status(step: Step, planned: NextAction, waits: bool) -> StepStatus:
    """Returns the status of the step's action. `waits` says that its next action is due later."""
    action = step.action
    if action.verdict == "failed":
        return "skipped" if step.on_failure == "skip" and planned is DONE else "failed"
    if action.verdict is not None:
        return action.verdict
    if in_progress := _in_progress(action):
        return in_progress
    if planned is DONE:
        return "failed" if action.attempts or step.replaced else "skipped"
    return "waiting" if waits or planned.what == "paused" or (action.approval and not action.attempts) else "pending"


def compensation_status(call: CallState, waits: bool) -> CompensationStatus:
    if call.left:
        return "left"
    if call.verdict is not None:
        return "succeeded" if call.verdict == "succeeded" else "conflict" if call.refusal == "conflict" else "failed"
    return _in_progress(call) or ("waiting" if waits else "pending")


def _in_progress(call: CallState) -> Literal["running", "unknown"] | None:
    if call.running is not None and call.running.state == "running":
        return "running"
    return "unknown" if call.doubts else None


def compensation_in_play(state: RunState, step: Step) -> CallState | None:
    """Returns the step's compensation if it is owed, or has been attempted."""
    action, undoing = step.action, step.compensation
    if undoing is not None:
        return undoing if undoing.attempts or action.may_have_effect else None
    in_case = action.in_doubt and action.running is None and step.rules.on_unknown == "compensate"
    is_owed = state.goes_back(step) and step.rules.compensation and (action.effect or in_case) and not action.left
    return step.call("compensation") if is_owed else None


def standing(state: RunState, step: Step, status: StepStatus) -> Standing | None:
    """Returns what the step has left in the world, given its action's status, or None if nothing was done."""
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
    return "failed" if action.verdict == "failed" or status == "failed" else None
