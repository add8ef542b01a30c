"""Makes one attempt of a call, and records its intent and its outcome, however late that comes."""

from collections.abc import Container
from functools import partial

from amends.core import events as ev
from amends.core.attempts import Attempt
from amends.core.call import CallState
from amends.core.spec import DEFAULT_SETTLE, REASK_AFTER, Kind, backoff
from amends.core.step import Step
from amends.engine.hooks import ask, request_for
from amends.engine.preconditions import Preconditions, PreconditionUnmet
from amends.engine.requests import Commit, Procedure, Reply
from amends.engine.run import Run

_WITHDRAWN = Reply("withdrawn", delay=0.0)
_INTERRUPTED = ev.ErrorInfo(message="it was interrupted")
_LONGEST_DELAY = DEFAULT_SETTLE / 2  # A call that begins more seconds than this after its intent gets a new deadline.
_MOST_DOUBLINGS = 6  # The wait between lookups of a request that may still land grows to 8 s, so it parks no run.


def attempt(run: Run, step: Step, call: CallState) -> Procedure[None]:
    """Judges the preconditions, makes the intent durable, makes the call, and records how it ended."""
    preconditions = Preconditions(run, step, call)
    try:
        if checks := preconditions.until_approval + preconditions.after_approval:
            yield from preconditions.judge(checks)
    except PreconditionUnmet:
        return
    finally:
        if preconditions.holds_target:
            preconditions.release_target()  # The intent follows at once, and keeps other calls off the target.
    assert run.worker is not None
    intent = ev.Intent(
        at=run.now,
        step=step.name,
        kind=call.kind,
        attempt=step.serial + 1,
        key=preconditions.key,
        worker=run.worker,
        deadline=_deadline(run, call),
        arguments=preconditions.new_arguments,
        snapshot=preconditions.snapshot,
        target=None if preconditions.target == step.target else preconditions.target,
        cost=preconditions.cost,
    )
    run.emit(intent)
    rebases = run.rebases
    request = request_for(run, step, step.call(call.kind), "attempt")
    request.deadline = intent.deadline
    request.late = record = partial(record_outcome, run, intent, step.rules.read_only)
    try:
        yield from run.commit()
        if run.now - intent.at > min(_LONGEST_DELAY, run.settings.lease / 2) and _own_attempt(run, intent):
            # This write also proves that the run was not lost to another worker during the delay.
            request.deadline = deadline = _deadline(run, call)
            delayed = ev.Delayed(at=run.now, step=step.name, kind=call.kind, attempt=intent.attempt, deadline=deadline)
            run.emit(delayed, fact=True)
            yield Commit()
        run.check()
    except BaseException:
        if _own_attempt(run, intent):
            record(_WITHDRAWN)
        raise
    if run.rebases != rebases and not _own_attempt(run, intent):
        return
    try:
        reply: Reply = yield request
    except BaseException:
        if _is_running(run, intent):
            if (intent.step, intent.kind) not in run.detached:
                record(Reply("unknown", error=_INTERRUPTED, delay=0.0))
            elif intent.kind == "action":  # A compensation is shielded, and has until its own deadline.
                record(Reply("overdue", error=_INTERRUPTED))
        raise
    if reply.ending != "overdue" or _is_running(run, intent):
        record(reply)


def _deadline(run: Run, call: CallState) -> float | None:
    timeout = call.rules.timeout
    return None if timeout is None else run.now + run.settings.queueing + timeout


def _is_running(run: Run, intent: ev.Intent) -> bool:
    running = run.state.in_flight.get((intent.step, intent.kind))
    return running is not None and (running.number, running.worker) == (intent.attempt, intent.worker)


def _own_attempt(run: Run, intent: ev.Intent) -> bool:
    """Whether the run still has this intent after any rebase, even if a new owner has recorded the attempt as lost."""
    step = run.state.steps.get(intent.step)
    found = step and step.find_attempt(intent.attempt)
    return bool(found and found[1].worker == intent.worker)


def record_outcome(run: Run, intent: ev.Intent, read_only: bool, reply: Reply) -> None:
    """Emits an attempt's outcome. A read has no effect to be in doubt about, so it fails or is made again."""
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
        after=reply.after,
        error=reply.error,
        retry_at=None if delay is None else run.now + delay,
        deadline=None if reply.time_left is None else run.now + reply.time_left,
    )
    run.emit(outcome, fact=True)


def await_detached(run: Run, step: Step, kind: Kind, running: Attempt) -> Procedure[None]:
    """Waits for an attempt that outlived the procedure that began it, and at its deadline records it as overdue."""
    if running.deadline is None or run.now < running.deadline:
        yield from run.wait(running.deadline)
        return
    error = ev.ErrorInfo(message="it timed out")
    overdue = ev.Outcome(at=run.now, step=step.name, kind=kind, attempt=running.number, outcome="overdue", error=error)
    run.emit(overdue, fact=True)


def give_up_for_lost(run: Run, name: str, kind: Kind, dead: Container[str] = ()) -> Procedure[None]:
    """Records that this process will never learn an attempt's outcome. `dead` are the workers known to have stopped."""
    step, lost = run.state.steps[name], run.state.in_flight[name, kind]
    if step.rules.read_only:
        run.emit(ev.Outcome(at=run.now, step=name, attempt=lost.number, outcome="withdrawn", retry_at=run.now))
        return
    delay = (yield from ask(run, step, request_for(run, step, step.call(kind), "backoff"))).delay
    may_be_alive = lost.worker not in dead and lost.worker != run.worker
    ends_by = max(run.now, lost.deadline or 0.0) if may_be_alive else run.now
    retry_at = None if delay is None else max(run.now + delay, ends_by)
    run.emit(
        ev.OwnerLost(
            at=run.now, step=name, kind=kind, attempt=lost.number, may_be_alive=may_be_alive, retry_at=retry_at
        )
    )


def look_up(run: Run, step: Step, call: CallState) -> Procedure[None]:
    """Asks the service what became of an unknown call. "No trace" counts only once nothing can still land."""
    asked_at, lands_by = run.now, call.lands_by
    request = request_for(run, step, call, "lookup")
    request.tries = sum(each.answer == "none" for each in call.lookups)
    reply = yield from ask(run, step, request)
    looked_up = partial(ev.LookedUp, at=run.now, step=step.name, kind=call.kind)
    if reply.ending == "succeeded":
        if call.kind == "action":
            run.replies[step.name] = reply
        found = {"result": reply.value, "unstored": reply.unstored, "external_id": reply.external_id}
        # A target that is read long after the call, as after a crash, may hold someone else's change by now.
        is_prompt = all(asked_at <= (each.deadline or each.ended) + call.rules.settle for each in call.doubts)
        after = reply.after if is_prompt or reply.after is None else {"error": "it was read too late"}
        run.emit(looked_up(answer="found", after=after, **found))
    elif reply.ending != "absent":
        again_at = None if reply.delay is None or call.unanswered else run.now + reply.delay
        run.emit(looked_up(answer="none", error=reply.error, again_at=again_at))
    elif asked_at >= lands_by:
        run.emit(looked_up(answer="absent" if call.running is None else "early"))
    elif asked_at < call.in_flight_until:
        delay = backoff(request.key, min(len(call.lookups) + 1, _MOST_DOUBLINGS), _MOST_DOUBLINGS + 1) or 0.0
        run.emit(looked_up(answer="early", again_at=min(run.now + delay, lands_by)))
    else:
        run.emit(looked_up(answer="early", again_at=lands_by))
