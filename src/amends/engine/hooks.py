"""Builds the requests for a step's hooks, and notices when the run changes while a hook runs."""

from typing import Any

from amends.core.call import CallState
from amends.core.step import Step
from amends.engine.requests import Hook, Invoke, Procedure, Reply
from amends.engine.run import Run

# These hooks may block, so pending events are committed before they are called.
_BLOCKING = ("snapshot", "check", "reread", "guard", "lookup")


class Stale(Exception):
    """The step or its run changed while a hook ran, so the next action must be chosen again."""


def request_for(run: Run, step: Step, call: CallState, hook: Hook, subject: Any = None, key: str = "") -> Invoke:
    action, stopped = step.action, run.state.stopped
    error = call.error or action.error
    if error is None and stopped is not None and stopped.cause is not None:
        error = run.state.steps[stopped.cause].action.error
    return Invoke(
        hook,
        step.name,
        step.declared.tool,
        step.option,
        call.kind,
        key or call.key or "",
        call.attempts,
        call.tries,
        call.started_at,
        step.arguments,
        action.result,
        step.snapshot,
        error,
        bool(call.forced),
        subject,
    )


def ask(run: Run, step: Step, request: Invoke) -> Procedure[Reply]:
    """Calls a hook and returns its reply. Raises `Stale` if the step or its run changed meanwhile."""
    state = run.state
    before = step.revision, state.stopped
    if request.hook in _BLOCKING:
        yield from run.commit()
    run.check()
    if run.state is state:
        reply: Reply = yield request
        run.check()
        if run.state is state and before == (step.revision, state.stopped):
            return reply
    raise Stale
