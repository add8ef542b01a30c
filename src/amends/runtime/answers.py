"""What a tool's caller gets: its result, or an error that tells a model what to do next."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from amends.core.matching import Match
from amends.core.moves import next_move
from amends.core.step import Step
from amends.definition.tool import Tool
from amends.definition.values import Unstorable, untyped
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
from amends.report.model import Deferred
from amends.report.text import shown
from amends.report.todo import approval_of
from amends.runtime.live import LiveRun


def answer(run: LiveRun, tool: Tool, found: Match, proposal: bool) -> Callable[[], Any]:
    """Reads the state now, under the run's lock. Rebuilding a result may run user code, so that is left for later."""
    step, state = found.step, run.state
    action, name = step.action, step.name
    move = next_move(state, step)
    if move.what == "approval" and action.approval is not None and not (step.deferred or action.doubts):
        approval = approval_of(state, action.approval)
        warning = " It cannot be undone." if approval.irreversible else ""
        message = (
            f"{name} has not happened: a person must approve it first (approval {approval.id}).{warning}"
            " Do not retry or work around it; tell the user that it is waiting."
        )
        return partial(_raise, ApprovalRequired(message, approval))
    if proposal:
        return lambda: None
    result = partial(Deferred, name) if step.deferred else partial(_stored_result, run, tool, step)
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
        error = OutcomeUnknown(
            f"The outcome of {name} is unknown ({cause}): it may or may not have happened."
            " Do not call it again or try another way; tell the user that it must be checked."
        )
    elif action.verdict == "failed":
        tools_own = action.refusal in (None, "conflict", "check") and reply and reply.ending != "overdue"
        if own and (tools_own or isinstance(own, KeyReused)):
            return partial(_raise, own)
        advice = " Do not try it again or work around it." if action.refusal in ("denied", "rejected") else ""
        error = Failed(f"{name} did not happen: {cause}.{advice}").stating_outcome()
    elif action.paused:
        return partial(_raise, own or Paused(f"{name} is paused"))
    elif move.what == "attempt":
        message = (
            f"{name} has not happened yet ({cause}). It will be tried again later; tell the user that it is waiting."
        )
        error = Transient(message, retry_after=max(0.0, move.at - run.now)).stating_outcome()
    else:
        message = f"{name} was not made: run {run.id!r} has stopped. Do not retry; tell the user."
        error = RunClosed(message).stating_outcome()
    error.__cause__ = own
    return partial(_raise, error)


def _has_result(reply: Reply, step: Step) -> bool:
    """A lookup may have said no more than that the call happened, or lost the race to a late outcome."""
    if (reply.value, reply.unstored) != (step.action.result, step.action.unstored):
        return False
    return not (reply.live is True and step.rules.returns_nothing) and not (reply.live is None and reply.unstored)


def _stored_result(run: LiveRun, tool: Tool, step: Step) -> Any:
    action, remembered = step.action, run.bindings.memory.results
    if step.name in remembered:
        return remembered[step.name]
    if action.unstored:
        raise AmbiguousCall(f"{step.name} already happened, but its result is not stored. Do not call it again.")
    try:
        return tool.option(step.option).result_codec.load(action.result)
    except Unstorable:
        return untyped().load(action.result)


def _ambiguous(step: Step, result: Callable[[], Any]) -> NoReturn:
    done = (
        "is already queued"
        if step.deferred
        else f"already happened, with the result {shown(step.action.result, 2_000)}"
    )
    raise AmbiguousCall(
        f"This call was not made: an equal call, {step.name}, {done}. Use that, and do not repeat it.", result()
    )


def _raise(error: BaseException) -> NoReturn:
    raise error
