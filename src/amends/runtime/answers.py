"""What a tool's caller gets: its result, or an error that tells a model what to do next."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from amends.core.matching import Match
from amends.core.next_action import next_action
from amends.core.step import Step
from amends.core.values import plain
from amends.define.tool import Tool
from amends.engine.requests import Reply
from amends.errors import (
    AmbiguousCall,
    ApprovalRequired,
    Failed,
    KeyReused,
    OutcomeUnknown,
    Paused,
    RunClosed,
    Transient,
)
from amends.report import advice
from amends.report.model import Deferred
from amends.report.todo import approval_of
from amends.runtime.live import LiveRun
from amends.values.codec import Unstorable


def answer(run: LiveRun, tool: Tool, found: Match, proposal: bool) -> Callable[[], Any]:
    """Returns a function that gives the tool's result or raises its error.

    The state is read now, under the run's lock. Rebuilding a result may run user code, so the function does that later.
    """
    step, state = found.step, run.state
    action, name = step.action, step.name
    planned = next_action(state, step)
    if planned.what == "approval" and action.approval is not None and not (step.deferred or action.doubts):
        approval = approval_of(state, action.approval)
        return partial(_raise, ApprovalRequired(advice.needs_approval(name, approval), approval))
    if proposal:
        return lambda: None
    result = partial(Deferred, name) if step.deferred else partial(stored_result, run, tool, step)
    if found.ambiguous:
        return partial(_ambiguous, step, result)
    if step.deferred:
        return result
    reply = run.replies.get(name)
    if action.verdict == "succeeded":
        run.replies.pop(name, None)
        return (lambda: reply.live) if reply and reply.ending == "succeeded" and _has_result(reply, step) else result
    own = reply.exception if reply and isinstance(reply.exception, Exception) else None
    cause = action.error.message if action.error else "no reply"
    error: Exception
    if action.in_doubt:
        error = OutcomeUnknown(advice.unknown(name, cause))
    elif action.verdict == "failed":
        tools_own = action.refusal in (None, "conflict", "check") and reply and reply.ending != "overdue"
        if own and (tools_own or isinstance(own, KeyReused)):
            return partial(_raise, own)
        forbidden = action.refusal in ("denied", "rejected")
        error = Failed(advice.did_not_happen(name, cause, forbidden=forbidden)).stating_outcome()
    elif action.paused:
        return partial(_raise, own or Paused(f"{name} is paused"))
    elif planned.what == "attempt":
        error = Transient(
            advice.will_be_retried(name, cause), retry_after=max(0.0, planned.at - run.now)
        ).stating_outcome()
    else:
        error = RunClosed(advice.not_called(name, f"run {run.id!r} has stopped")).stating_outcome()
    error.__cause__ = own
    return partial(_raise, error)


def _has_result(reply: Reply, step: Step) -> bool:
    """Tells whether the reply has the step's result. A lookup may only say "it happened", or lose to a late outcome."""
    if (reply.value, reply.unstored) != (step.action.result, step.action.unstored):
        return False
    return not (reply.live is True and step.rules.returns_nothing) and not (reply.live is None and reply.unstored)


def stored_result(run: LiveRun, tool: Tool, step: Step) -> Any:
    action, remembered = step.action, run.bindings.local_values.results
    if step.name in remembered:
        return remembered[step.name]
    if action.unstored:
        raise AmbiguousCall(advice.result_not_stored(step.name))
    try:
        return tool.option(step.option).result_codec.load(action.result)
    except Unstorable:
        return plain(action.result)


def _ambiguous(step: Step, result: Callable[[], Any]) -> NoReturn:
    if step.deferred:
        raise AmbiguousCall(advice.already_queued(step.name), result())
    raise AmbiguousCall(advice.already_happened(step.name, plain(step.action.result)), result())


def _raise(error: BaseException) -> NoReturn:
    raise error
