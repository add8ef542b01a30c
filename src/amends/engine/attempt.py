"""One attempt: its intent, its call, and its outcome, however late that comes."""

from collections.abc import Container
from functools import partial

from amends.core import events as ev
from amends.core.call import CallState
from amends.core.rules import REASK_AFTER, Kind
from amends.core.step import Step
from amends.engine.gates import Gates, Shut
from amends.engine.hooks import ask, invocation
from amends.engine.requests import Commit, Procedure, Reply
from amends.engine.run import Run

_WITHDRAWN = Reply("withdrawn", delay=0.0)
_INTERRUPTED = ev.Fault(message="it was interrupted")


def attempt(run: Run, step: Step, call: CallState) -> Procedure[None]:
    gates = Gates(run, step, call)
    try:
        yield from gates.until_approval()
        if call.rules.hooks or run.settings.has_policy:
            yield from gates.after_approval()
    except Shut:
        return
    assert run.worker is not None
    timeout = call.rules.timeout
    intent = ev.Intent(
        at=run.now,
        step=step.name,
        kind=call.kind,
        attempt=step.serial + 1,
        key=gates.key,
        worker=run.worker,
        deadline=None if timeout is None else run.now + run.settings.queueing + timeout,
        arguments=gates.new_arguments,
        snapshot=gates.snapshot,
        cost=gates.cost,
    )
    run.emit(intent)
    rebases = run.rebases
    request = invocation(run, step, call, "attempt")
    request.late = land = partial(_land, run, intent, call.rules.settle, step.rules.read_only)
    try:
        yield from run.commit()
        if run.now - intent.at > run.settings.lease / 2:
            yield Commit(verify=True)  # we were held up, perhaps for long enough to lose the run
        run.check()
    except BaseException:
        if run.rebases == rebases or _is_durable(run, intent):
            land(_WITHDRAWN)
        raise
    if run.rebases != rebases and not _is_durable(run, intent):
        return
    try:
        reply: Reply = yield request
    except BaseException:
        if _is_running(run, intent):
            if (intent.step, intent.kind) not in run.detached:
                land(Reply("unknown", error=_INTERRUPTED, delay=0.0))
            elif intent.kind == "action":  # a compensation is shielded, and has until its own deadline
                land(Reply("overdue", error=_INTERRUPTED))
        raise
    if reply.ending != "overdue" or _is_running(run, intent):
        land(reply)


def _is_running(run: Run, intent: ev.Intent) -> bool:
    step = run.state.steps.get(intent.step)
    return step is not None and step.call(intent.kind).running == intent


def _is_durable(run: Run, intent: ev.Intent) -> bool:
    """After a rebase: the store has this intent, whether or not a new owner has given it up for lost."""
    step = run.state.steps.get(intent.step)
    return step is not None and step.call(intent.kind).intents.get(intent.attempt) == intent.worker


def _land(run: Run, intent: ev.Intent, settle: float, read_only: bool, reply: Reply) -> None:
    ending, delay = reply.ending, reply.delay
    assert ending != "absent"
    if read_only:
        if not _is_running(run, intent):
            return
        if ending in ("unknown", "overdue"):
            ending, delay = ("withdrawn", 0.0) if reply.error is _INTERRUPTED else ("failed", None)
    if ending == "paused":
        delay = 0.0 if intent.kind == "action" else REASK_AFTER
    if intent.kind == "action":
        run.replies[intent.step] = reply
    outcome = ev.Outcome(
        at=run.now,
        step=intent.step,
        kind=intent.kind,
        attempt=intent.attempt,
        outcome=ending,
        result=reply.value,
        unstored=reply.unstored,
        external_id=reply.external_id,
        error=reply.error,
        retry_at=None if delay is None else run.now + delay,
        settles_at=run.now + settle if ending in ("unknown", "overdue") else None,
    )
    run.emit(outcome, fact=True)


def await_detached(run: Run, step: Step, call: CallState) -> Procedure[None]:
    """Waits for an attempt that outlived the procedure that began it."""
    intent = call.running
    assert intent is not None
    if intent.deadline is None or run.now < intent.deadline:
        yield from run.wait(intent.deadline)
    else:
        _land(run, intent, call.rules.settle, False, Reply("overdue", error=ev.Fault(message="it timed out")))


def give_up_for_lost(run: Run, name: str, kind: Kind, dead: Container[str] = ()) -> Procedure[None]:
    """Records that nobody here will hear how an attempt ended. `dead` are the workers known to have stopped."""
    step = run.state.steps[name]
    call = step.call(kind)
    intent = call.running
    assert intent is not None
    if step.rules.read_only:
        _land(run, intent, 0, True, _WITHDRAWN)
        return
    delay = (yield from ask(run, step, invocation(run, step, call, "backoff"))).delay
    may_be_alive = intent.worker not in dead and intent.worker != run.worker
    ends_by = max(run.now, intent.deadline or 0.0) if may_be_alive else run.now
    run.emit(
        ev.Outcome(
            at=run.now,
            step=name,
            kind=kind,
            attempt=intent.attempt,
            outcome="unknown",
            error=ev.Fault(message="its process stopped before the outcome was recorded"),
            retry_at=None if delay is None else max(run.now + delay, ends_by),
            settles_at=ends_by + call.rules.settle,
        )
    )


def look_up(run: Run, step: Step, call: CallState) -> Procedure[None]:
    """Asks the service what became of an unknown call. "No trace" counts only once nothing can still land."""
    counts = run.now >= call.settles_at and call.running is None
    request = invocation(run, step, call, "lookup")
    request.tries = call.lookups
    reply = yield from ask(run, step, request)
    looked_up = partial(ev.LookedUp, at=run.now, step=step.name, kind=call.kind)
    if reply.ending == "succeeded":
        if call.kind == "action":
            run.replies[step.name] = reply
        run.emit(looked_up(answer="found", result=reply.value, unstored=reply.unstored, external_id=reply.external_id))
    elif reply.ending != "absent":
        again_at = None if reply.delay is None or call.unanswered else run.now + reply.delay
        run.emit(looked_up(answer="none", error=reply.error, again_at=again_at))
    elif counts:
        run.emit(looked_up(answer="absent"))
    else:
        outlasted = call.running is not None and run.now >= call.settles_at
        run.emit(looked_up(answer="early", again_at=None if outlasted else call.settles_at))
