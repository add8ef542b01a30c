"""Asking a step's hooks."""

from typing import Any

from amends.core.call import CallState
from amends.core.step import Step
from amends.engine.requests import Hook, Invoke, Procedure, Reply
from amends.engine.run import Run

# These may block, so what is already known is stored first.
_BLOCKING = ("snapshot", "check", "reread", "guard", "lookup")


class Stale(Exception):
    """The step or its run changed while a hook ran, so the move must be chosen again."""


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
