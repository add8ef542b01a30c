"""Drives a run until nothing more can be done now."""

from collections.abc import Callable
from contextlib import suppress
from inspect import GEN_CREATED, getgeneratorstate

from amends.core import events as ev
from amends.core.next_action import NOT_ITS_TURN, NextAction, event_without_call, next_action
from amends.core.scheduler import Level, Scheduler
from amends.core.spec import DEFAULT_SETTLE, PATIENCE
from amends.core.status import (
    deadline_in_force,
    events_when_cut_off,
    follow_up,
    pending_approvals,
    unanswered_lookups,
    unnoticed,
)
from amends.core.step import Step
from amends.engine.attempt import attempt, await_detached, give_up_for_lost, look_up
from amends.engine.hooks import Stale, ask, request_for
from amends.engine.requests import Commit, Invoke, Procedure, Reply, Spawn
from amends.engine.run import Run

MAX_PARALLEL = 64
_MOST_INLINE_APPROVALS = 5  # Without a limit, a fee that rises at each estimate would be asked about for ever.


def drive(run: Run, patience: float = PATIENCE, *, ask_again: bool = False) -> Procedure[None]:
    """Carries out each next action that is due within `patience` seconds.

    It ends with every event stored, and with the lease released unless a call is still running.
    """
    unblock(run)
    if ask_again:
        yield from _ask_lookups_again(run, before=float("inf"))
    while True:
        run.check()
        step, planned = _first_worth_waiting_for(run)
        nothing_comes_first = (
            planned.what == "attempt" and run.state.deadline is None and run.state.phase == "committed"
        )
        if not nothing_comes_first and (event := follow_up(run.scheduler, run.now)):
            run.emit(event)
            continue
        if step is not None and (not planned.at or _is_near(planned, run.now, patience)):
            if run.incompatibility is not None and (reason := run.incompatibility(step, planned.kind)):
                if not run.busy:
                    return (yield from block(run, reason))
                yield from run.wait()
                continue
            if not run.state.start.parallel:
                yield from carry_out(run, step, planned)
                continue
            level = run.scheduler.level(step.name)
            if len(run.busy) < MAX_PARALLEL and all(level <= other for other in run.busy.values()):
                yield from _spawn(run, step.name, planned, level)
                continue
        if run.busy:
            yield from run.wait(_future(deadline_in_force(run.scheduler), run.now))
            continue
        changes = run.changes
        if run.scheduler.parked or run.scheduler.stuck:
            yield from _ask_lookups_again(run, before=run.now)
            for request in pending_approvals(run.scheduler):
                yield from ask_approver(run, request)
        if run.changes == changes:
            yield from notify(run)
            changes, rebases = run.changes, run.rebases
            yield from run.commit(Commit(verify=True, release=not run.detached, seen=changes))
            if run.rebases != rebases:
                run.check()
            if run.changes == changes or run.released:
                return


def _first_worth_waiting_for(run: Run) -> tuple[Step | None, NextAction]:
    """Returns the next step and its action. A cancelled caller leaves a request that may still land to recovery."""
    scheduler, passed_over = run.scheduler.advance_to(run.now), {**run.busy}
    while (step := scheduler.first(passed_over)) and (planned := scheduler.ready[step.name]).in_flight_until:
        if not _outlasts_caller(run, planned):
            break
        passed_over[step.name] = scheduler.level(step.name)
    if len(passed_over) > len(run.busy):
        for name in passed_over:
            scheduler.offer(name)
    return step, planned if step else NOT_ITS_TURN


def _outlasts_caller(run: Run, planned: NextAction) -> bool:
    return bool(planned.in_flight_until) and planned.at > max(run.now, run.caller_leaves_at)


def _is_near(planned: NextAction, now: float, patience: float) -> bool:
    """Whether a next action is due soon enough to wait for. Unless `patience` is 0, time in flight does not count."""
    return planned.at - (max(now, planned.in_flight_until) if patience else now) <= patience


def carry_out(run: Run, step: Step, planned: NextAction) -> Procedure[None]:
    """Carries out a step's next action, or waits until it is due."""
    call = step.call(planned.kind)
    try:
        if planned.at > run.now and planned.what != "approval":
            deadline = _future(deadline_in_force(run.scheduler), run.now) if run.state.deadline else None
            yield from run.wait(min(planned.at, deadline or planned.at))
        elif planned.what == "attempt":
            yield from attempt(run, step, call)
            if run.settings.has_approver and (request := step.call(planned.kind).approval):
                yield from ask_approver(run, request)
        elif planned.what == "lookup":
            yield from look_up(run, step, call)
        elif planned.what == "choose":
            reply = yield from ask(run, step, request_for(run, step, call, "on_failure"))
            # If the hook fails, a person is asked.
            run.emit(ev.Chose(at=run.now, step=step.name, choice=reply.value or "ask"))
        elif event := event_without_call(step, planned, run.now):
            run.emit(event)
        elif call.running is None or (step.name, planned.kind) not in run.detached:
            yield from give_up_for_lost(run, step.name, planned.kind)
        elif planned.what == "running":
            yield from await_detached(run, step, planned.kind, call.running)
        elif run.now < (settled_at := call.running.ended + call.rules.settle):
            yield from run.wait(settled_at)
        else:
            run.emit(ev.StoppedWaiting(at=run.now, step=step.name, kind=planned.kind))
    except Stale:
        return


def is_due_soon(planned: NextAction, now: float) -> bool:
    if planned.what == "approval":
        return planned.at <= now
    return planned.what not in ("done", "not_its_turn", "paused", "stuck") and _is_near(planned, now, PATIENCE)


def _spawn(run: Run, name: str, planned: NextAction, level: Level) -> Procedure[None]:
    beside = _advance_in_parallel(run, name, planned, run.rebases)
    try:
        run.busy[name] = level
        yield Spawn(beside)
    except BaseException:
        if getgeneratorstate(beside) == GEN_CREATED:  # Nothing else would ever free the step.
            beside.close()
            run.busy.pop(name, None)
            run.scheduler.current().offer(name)
        raise


def _advance_in_parallel(run: Run, name: str, first: NextAction, rebases: int) -> Procedure[None]:
    """Advances one step in parallel with others. It stops after a rebase, which can take the step's turn away."""
    try:
        while (
            is_due_soon(planned := next_action(run.state, run.state.steps[name]), run.now)
            and planned.kind == first.kind
        ):
            run.check()
            if run.rebases != rebases or name not in run.scheduler.current().ready or _outlasts_caller(run, planned):
                break
            yield from carry_out(run, run.state.steps[name], planned)
    except BaseException as error:
        run.stop(error)
    finally:
        del run.busy[name]
        run.scheduler.current().offer(name)
        run.touch()


def _future(time: float | None, now: float) -> float | None:
    return time if time is not None and time > now else None


def _ask_lookups_again(run: Run, before: float) -> Procedure[None]:
    with suppress(Stale):
        for step, planned in unanswered_lookups(run.scheduler):
            if planned.at <= before:
                yield from look_up(run, step, step.call(planned.kind))


def ask_approver(run: Run, request: ev.ApprovalRequested) -> Procedure[None]:
    def pending() -> bool:
        planned = next_action(run.state, run.state.steps[request.step])
        call = run.state.steps[request.step].call(request.kind)
        return planned.what == "approval" and call.approval == request and run.now < request.expires_at

    if not run.settings.has_approver or request.id in run.asked:
        return
    yield from run.commit()
    run.check()
    if pending() and run.state.steps[request.step].call(request.kind).approvals <= _MOST_INLINE_APPROVALS:
        run.asked.add(request.id)
        reply: Reply = yield Invoke("approver", request.step, kind=request.kind, subject=request)
        if reply.value is not None and pending():
            run.emit(
                ev.ApprovalDecided(
                    at=run.now,
                    step=request.step,
                    kind=request.kind,
                    id=request.id,
                    verdict="approved" if reply.value else "rejected",
                    by="approver",
                )
            )


def notify(run: Run) -> Procedure[None]:
    """Calls `on_attention` and records that afterwards, so a crash can repeat a notice but never lose one."""
    if not run.settings.has_on_attention or set(unnoticed(run.scheduler)) <= run.asked_for_attention:
        return
    yield from run.commit()
    run.check()
    if needs := unnoticed(run.scheduler):
        run.asked_for_attention.update(needs)
        reply: Reply = yield Invoke("on_attention")
        if reply.ending == "succeeded":
            run.emit(ev.Noticed(at=run.now, needs=tuple(needs)), fact=True)


def block(run: Run, reason: str) -> Procedure[None]:
    """Records that no definition here can continue the run, tells `on_attention`, and releases the lease."""
    if run.state.blocked is None:
        run.emit(ev.Blocked(at=run.now, reason=reason))
    yield from notify(run)
    yield from run.commit(Commit(release=True))


def unblock(run: Run) -> None:
    if run.state.blocked is not None:
        run.emit(ev.Unblocked(at=run.now), fact=True)


def cancel(run: Run, reason: str) -> None:
    """Turns a run back for a caller that was cancelled, who waits only a little for requests that may still land."""
    run.caller_leaves_at = run.now + DEFAULT_SETTLE
    cut_off(run, reason)


def cut_off(run: Run, reason: str) -> None:
    """Records that the run's caller was cancelled, or has died."""
    for event in events_when_cut_off(run.state, run.now, run.settings.approval_ttl, reason):
        run.emit(event, fact=True)


def decide(run: Run, decision: Callable[[Scheduler, float], list[ev.Event]]) -> Procedure[None]:
    """Records a person's decision and what follows from it without a call. Of two decisions, the first stored wins."""
    while True:
        rebases = run.rebases
        for event in decision(run.scheduler, run.now):
            run.emit(event)
        run.emit_follow_ups()
        yield from run.commit()
        if run.rebases == rebases:
            return
