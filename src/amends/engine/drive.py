"""Driving a run until nothing more can be done now."""

from collections.abc import Callable
from contextlib import suppress
from inspect import GEN_CREATED, getgeneratorstate

from amends.core import events as ev
from amends.core.agenda import Agenda, Level
from amends.core.moves import HELD, Move, event_without_call, next_move
from amends.core.rules import DEFAULT_SETTLE, PATIENCE
from amends.core.step import Step
from amends.core.verdicts import (
    deadline_in_force,
    events_when_cut_off,
    follow_up,
    pending_approvals,
    unanswered_lookups,
    unnoticed,
)
from amends.engine.attempt import attempt, await_detached, give_up_for_lost, look_up
from amends.engine.hooks import Stale, ask, invocation
from amends.engine.requests import Commit, Invoke, Procedure, Reply, Spawn
from amends.engine.run import Run

MAX_PARALLEL = 64
_MOST_INLINE_APPROVALS = 5  # a fee that rises with every look would otherwise be asked about for ever


def drive(run: Run, patience: float = PATIENCE, *, ask_again: bool = False) -> Procedure[None]:
    """Ends with everything stored, and the lease released unless a call is still running."""
    unblock(run)
    if ask_again:
        yield from _ask_lookups_again(run, before=float("inf"))
    while True:
        run.check()
        step, move = _first_worth_waiting_for(run)
        nothing_comes_first = move.what == "attempt" and run.state.deadline is None and run.state.phase == "committed"
        if not nothing_comes_first and (event := follow_up(run.agenda, run.now)):
            run.emit(event)
            continue
        if step is not None and (not move.at or _is_near(move, run.now, patience)):
            if run.obstacle is not None and (reason := run.obstacle(step, move.kind)):
                if not run.busy:
                    return (yield from block(run, reason))
                yield from run.wait()
                continue
            if not run.state.start.parallel:
                yield from make_move(run, step, move)
                continue
            level = run.agenda.level(step.name)
            if len(run.busy) < MAX_PARALLEL and all(level <= other for other in run.busy.values()):
                yield from _spawn(run, step.name, move, level)
                continue
        if run.busy:
            yield from run.wait(_future(deadline_in_force(run.agenda), run.now))
            continue
        changes = run.changes
        if run.agenda.timed or run.agenda.stuck:
            yield from _ask_lookups_again(run, before=run.now)
            for request in pending_approvals(run.agenda):
                yield from ask_approver(run, request)
        if run.changes == changes:
            yield from notify(run)
            changes, rebases = run.changes, run.rebases
            yield from run.commit(Commit(verify=True, release=not run.detached, seen=changes))
            if run.rebases != rebases:
                run.check()
            if run.changes == changes or run.released:
                return


def _first_worth_waiting_for(run: Run) -> tuple[Step | None, Move]:
    """Returns the step to move next. A cancelled caller leaves a request that may still land to recovery."""
    agenda, passed_over = run.agenda.current(), {**run.busy}
    while (step := agenda.first(run.now, passed_over)) and (move := agenda.moving[step.name]).in_flight_until:
        if not _outlasts_caller(run, move):
            break
        passed_over[step.name] = agenda.level(step.name)
    if len(passed_over) > len(run.busy):
        for name in passed_over:
            agenda.offer(name)
    return step, move if step else HELD


def _outlasts_caller(run: Run, move: Move) -> bool:
    return bool(move.in_flight_until) and move.at > max(run.now, run.caller_leaves_at)


def _is_near(move: Move, now: float, patience: float) -> bool:
    """Whether a move is worth waiting for. With any patience, waiting for a request to land is."""
    return move.at - (max(now, move.in_flight_until) if patience else now) <= patience


def make_move(run: Run, step: Step, move: Move) -> Procedure[None]:
    call = step.call(move.kind)
    try:
        if move.at > run.now and move.what != "approval":
            deadline = _future(deadline_in_force(run.agenda), run.now) if run.state.deadline else None
            yield from run.wait(min(move.at, deadline or move.at))
        elif move.what == "attempt":
            yield from attempt(run, step, call)
            if run.settings.has_approver and (request := step.call(move.kind).approval):
                yield from ask_approver(run, request)
        elif move.what == "lookup":
            yield from look_up(run, step, call)
        elif move.what == "choose":
            reply = yield from ask(run, step, invocation(run, step, call, "on_failure"))
            run.emit(ev.Chose(at=run.now, step=step.name, choice=reply.value or "ask"))  # a broken hook asks a person
        elif event := event_without_call(step, move, run.now):
            run.emit(event)
        elif call.running is None or (step.name, move.kind) not in run.detached:
            yield from give_up_for_lost(run, step.name, move.kind)
        elif move.what == "running":
            yield from await_detached(run, step, move.kind, call.running)
        elif run.now < (settled_at := call.running.ended + call.rules.settle):
            yield from run.wait(settled_at)
        else:
            run.emit(ev.StoppedWaiting(at=run.now, step=step.name, kind=move.kind))
    except Stale:
        return


def can_move_soon(move: Move, now: float) -> bool:
    if move.what == "approval":
        return move.at <= now
    return move.what not in ("done", "held", "paused", "stuck") and _is_near(move, now, PATIENCE)


def _spawn(run: Run, name: str, move: Move, level: Level) -> Procedure[None]:
    beside = _work_beside(run, name, move, run.rebases)
    try:
        run.busy[name] = level
        yield Spawn(beside)
    except BaseException:
        if getgeneratorstate(beside) == GEN_CREATED:  # nothing else would ever free the step
            beside.close()
            run.busy.pop(name, None)
            run.agenda.current().offer(name)
        raise


def _work_beside(run: Run, name: str, first: Move, rebases: int) -> Procedure[None]:
    """Moves one step beside the others. A rebase can take back what gave the step its turn, so it ends this."""
    try:
        while can_move_soon(move := next_move(run.state, run.state.steps[name]), run.now) and move.kind == first.kind:
            run.check()
            if run.rebases != rebases or name not in run.agenda.current().moving or _outlasts_caller(run, move):
                break
            yield from make_move(run, run.state.steps[name], move)
    except BaseException as error:
        run.stop(error)
    finally:
        del run.busy[name]
        run.agenda.current().offer(name)
        run.touch()


def _future(time: float | None, now: float) -> float | None:
    return time if time is not None and time > now else None


def _ask_lookups_again(run: Run, before: float) -> Procedure[None]:
    with suppress(Stale):
        for step, move in unanswered_lookups(run.agenda):
            if move.at <= before:
                yield from look_up(run, step, step.call(move.kind))


def ask_approver(run: Run, request: ev.ApprovalRequested) -> Procedure[None]:
    def pending() -> bool:
        move = next_move(run.state, run.state.steps[request.step])
        call = run.state.steps[request.step].call(request.kind)
        return move.what == "approval" and call.approval == request and run.now < request.expires_at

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
    """Tells `on_attention` first and records that afterwards, so a crash can only repeat the telling."""
    if not run.settings.has_on_attention or set(unnoticed(run.agenda)) <= run.asked_for_attention:
        return
    yield from run.commit()
    run.check()
    if needs := unnoticed(run.agenda):
        run.asked_for_attention.update(needs)
        reply: Reply = yield Invoke("on_attention")
        if reply.ending == "succeeded":
            run.emit(ev.Noticed(at=run.now, needs=tuple(needs)), fact=True)


def block(run: Run, reason: str) -> Procedure[None]:
    """Records that no definition here can move the run, tells `on_attention`, and releases the lease."""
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


def decide(run: Run, decision: Callable[[Agenda, float], list[ev.Event]]) -> Procedure[None]:
    """Records a person's decision and what follows from it without a call. Whoever writes first wins."""
    while True:
        rebases = run.rebases
        for event in decision(run.agenda, run.now):
            run.emit(event)
        run.emit_follow_ups()
        yield from run.commit()
        if run.rebases == rebases:
            return
