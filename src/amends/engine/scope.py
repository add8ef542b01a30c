"""The procedures of a scope: entering it, making its tool calls, and leaving it."""

from collections.abc import Callable, Container
from contextlib import suppress

from amends.core import events as ev
from amends.core.matching import Match, ScopeEntry, ToolCall, match
from amends.core.next_action import NextAction, next_action
from amends.core.scope import names_same_call
from amends.core.spec import MAX_STEPS
from amends.core.state import RunState
from amends.core.status import exit_events, past_deadline
from amends.core.step import Step
from amends.engine.drive import ask_approver, carry_out, drive, is_due_soon, notify
from amends.engine.hooks import Stale
from amends.engine.preconditions import Preconditions, PreconditionUnmet
from amends.engine.requests import Commit, Hook, Invoke, Procedure, Reply
from amends.engine.resume import take_over
from amends.engine.run import Run
from amends.errors import InvalidInput, RunClosed


def begin(run: Run) -> Procedure[None]:
    yield from run.commit()
    run.check()


def come_back(run: Run, dead: Container[str], deadline: float | None) -> Procedure[None]:
    """Enters a scope again, unless it has waited past its deadline."""
    yield from take_over(run, dead)
    if run.state.phase == "waiting" and (ending := past_deadline(run.scheduler, run.now)):
        run.emit(ending, fact=True)
    run.emit(ev.Entered(at=run.now, deadline=deadline), fact=True)
    yield from begin(run)


def call_tool(run: Run, entry: ScopeEntry, call: ToolCall, matched: Callable[[Step], None]) -> Procedure[Match]:
    """Takes one call as far as it can go now. Whatever became of it is durable on return."""
    if entry.over:
        raise _closed(call, f"the scope of run {run.id!r} has ended")
    entry.calls += 1
    owed: str | None = None
    try:
        found = yield from _find_or_add(run, entry, call)
        name, works = found.step.name, not (found.ambiguous or found.step.deferred or run.released)
        if not found.ambiguous:
            matched(found.step)
            if call.call_id is not None and not call.proposal:
                entry.last_with_id[call.call_id] = found.step.index
            if entry.take_up(call.fingerprint, name) or (works and _needs_work(run, name)):
                owed = name
        # A decision or a late outcome can arrive during any commit, and leave more to do or to store.
        while True:
            if works and name not in run.busy and _needs_work(run, name):
                yield from _work_on(run, call, name)
            seen = run.state.steps[name].revision
            yield from run.commit()
            run.check()
            step = run.state.steps[name]
            if step.revision == seen and (call.proposal or not works or name in run.busy or not _can_act(run, name)):
                break
        if (step.action.retry_at or 0.0) > run.now:
            entry.postponed.add(name)
        if not (found.ambiguous or call.proposal):
            entry.counted[call.fingerprint] += 1
            if step.action.verdict is not None:
                entry.told.add(name)
                entry.take_up(call.fingerprint, name)
                owed = None
        return Match(step, found.ambiguous)
    finally:
        if owed is not None:
            entry.owed.setdefault(call.fingerprint, {})[owed] = None
        entry.calls -= 1
        run.touch()


def _closed(call: ToolCall, why: str) -> RunClosed:
    return RunClosed(f"{call.rules.tool} was not called: {why}. Do not retry; tell the user.").stating_outcome()


def closed_because(run: Run) -> str | None:
    state = run.state
    if state.stopped is not None:
        return f"has stopped, because {state.stopped.reason}"
    if state.phase != "open":
        return "has ended"
    return "is past its deadline" if state.deadline is not None and run.now >= state.deadline else None


def _describe(call: ToolCall, hook: Hook) -> Procedure[str]:
    """Asks a hook for the key or the target of a call that is not yet a step."""
    tool = call.rules.tool
    reply: Reply = yield Invoke(hook, tool, tool, arguments=call.arguments)
    if reply.ending != "succeeded":
        cause = reply.error.message if reply.error else ""
        raise InvalidInput(f"{tool} was not called: its {hook} failed: {cause}") from reply.exception
    return str(reply.value)


def _find_or_add(run: Run, entry: ScopeEntry, call: ToolCall) -> Procedure[Match]:
    tool = call.rules.tool
    run.check()
    key = (yield from _describe(call, "idempotency_key")) if "idempotency_key" in call.rules.action.hooks else None
    target = None if call.rules.read_only else (yield from _describe(call, "target"))
    while (found := match(run.state, entry, call, key, run.busy)) and found.step.name in run.busy:
        yield from run.wait()
    state = run.state
    reason = closed_because(run)
    if reason and (found is None or found.ambiguous or state.stopped):
        if state.phase == "open" and (ending := past_deadline(run.scheduler, run.now)):
            run.emit(ending, fact=True)
        raise _closed(call, f"run {run.id!r} {reason}")
    if found is not None:
        action = found.step.action
        lost_caller = action.verdict is None and action.refusal == "cancelled"
        new_id = call.call_id is not None and call.call_id not in found.step.call_ids
        if not (found.ambiguous or run.released) and (new_id or action.paused or lost_caller):
            run.emit(ev.Rejoined(at=run.now, step=found.step.name, call_id=call.call_id), fact=True)
        return found
    if len(state.steps) >= MAX_STEPS:
        raise InvalidInput(f"{tool} was not called: run {run.id!r} has reached the limit of {MAX_STEPS:,} steps")
    earlier = state.scope.calls_of.get(tool, 0)
    added = ev.StepAdded(
        at=run.now,
        step=f"{tool}#{earlier + 1}" if earlier else tool,
        tool=tool,
        rules=None if state.tools.get(tool) == call.rules else call.rules,
        arguments=call.arguments,
        fingerprint=call.fingerprint,
        call_id=call.call_id,
        key=key,
        target=target,
        deferred=call.deferred,
        code=call.code,
        captured=call.captured,
        subject=call.subject,
        replaces=None if key else state.scope.unconfirmed_failure(call.fingerprint),
    )
    run.emit(added, fact=True)
    return Match(state.steps[added.step])


def _work_on(run: Run, call: ToolCall, name: str) -> Procedure[None]:
    action = run.state.steps[name].action
    run.busy[name] = (0, 0)
    try:
        if action.awaits_approval or action.in_doubt:
            yield from run.commit(Commit(verify=True))  # A person may have answered from another process.
            if action.approval is not None:
                yield from ask_approver(run, action.approval)
        while is_due_soon(planned := _next_action_of(run, name), run.now) and planned.kind == "action":
            run.check()
            step = run.state.steps[name]
            if planned.what == "attempt" and step.rules.pivot and _others_in_flight(run, step):
                yield from run.wait()
            elif planned.what == "attempt" and call.proposal:
                if (yield from _propose(run, step)):
                    break
            else:
                yield from carry_out(run, step, planned)
        if planned.what in ("approval", "stuck"):
            yield from notify(run)
    except BaseException:
        action = run.state.steps[name].action if name in run.state.steps else action
        if run.halt is None and action.verdict is None and not action.awaits_approval:
            run.emit(ev.CallerLeft(at=run.now, step=name), fact=True)
        raise
    finally:
        del run.busy[name]


def _next_action_of(run: Run, name: str) -> NextAction:
    run.check()
    return next_action(run.state, run.state.steps[name])


def _needs_work(run: Run, name: str) -> bool:
    return run.state.steps[name].action.verdict is None or _can_act(run, name)


def _can_act(run: Run, name: str) -> bool:
    planned = _next_action_of(run, name)
    return planned.kind == "action" and is_due_soon(planned, run.now)


def _propose(run: Run, step: Step) -> Procedure[bool]:
    """Returns whether the call could be made now, with no approval or with the one that it has."""
    with suppress(PreconditionUnmet, Stale):
        preconditions = Preconditions(run, step, step.action)
        yield from preconditions.judge(preconditions.until_approval)
        return True
    if step.action.approval is not None:
        yield from ask_approver(run, step.action.approval)
    return False


def _others_in_flight(run: Run, pivot: Step) -> bool:
    """Whether the pivot must wait for another call in flight. Of two pivots, the earlier goes first."""
    others = (run.state.steps[name] for name in run.busy if name != pivot.name)
    return any(other.action.running or not (other.rules.pivot and other.index > pivot.index) for other in others)


def refusals(state: RunState, now: float, call_id: str, reason: str) -> list[ev.Event]:
    """Returns events that refuse a call which paused or needed approval, and which its framework will never repeat."""
    return [
        ev.Refused(at=now, step=step.name, reason="rejected", error=ev.ErrorInfo(message=reason))
        for step in state.scope.unfinished_calls()
        if any(names_same_call(call_id, id) for id in step.call_ids)
        and (step.action.paused or (step.action.approval and not step.action.attempts))
    ]


def await_calls(run: Run, entry: ScopeEntry) -> Procedure[None]:
    entry.over = True
    while entry.calls:
        yield from run.wait()


def leave(run: Run, entry: ScopeEntry, error: str | None) -> Procedure[None]:
    yield from await_calls(run, entry)
    run.check()
    if run.state.phase == "open":
        ttl = run.settings.approval_ttl
        if run.state.scope.unfinished:
            yield from run.commit(Commit(verify=True))  # Another process may have rejected an approval.
            run.check()
        for event in exit_events(run.state, run.now, ttl, suspended=entry.suspended, error=error):
            run.emit(event, fact=True)
    if not run.released:
        yield from drive(run)
