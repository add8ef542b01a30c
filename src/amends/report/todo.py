"""What a person must do about a run, with the command for each choice."""

import shlex
from collections.abc import Callable, Iterator
from copy import deepcopy
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict

from amends.core import events as ev
from amends.core.attempts import Attempt
from amends.core.call import CallState
from amends.core.decisions import fitting, has_correctable_result, why_no_undo
from amends.core.next_action import NextAction
from amends.core.scheduler import Scheduler
from amends.core.spec import Compensability, StepSpec
from amends.core.state import RunState
from amends.core.status import due, problems
from amends.core.step import Step
from amends.core.values import plain
from amends.report.model import Approval, Todo
from amends.report.text import when


def command(ledger: str | None, verb: str, *words: str) -> str:
    options = ["--ledger", ledger] if ledger else []
    end_of_options = ["--"] if any(word.startswith("-") for word in words) else []
    return " ".join(map(_quote, ["amends", verb, *options, *end_of_options, *words]))


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # Control characters are spelled out, so that the line is safe to print and can be pasted into bash or zsh.
    spelled = (
        c if c.isprintable() and c not in "'\\!" else "".join(f"\\x{byte:02x}" for byte in c.encode()) for c in word
    )
    return f"$'{''.join(spelled)}'"


def approval_of(state: RunState, request: ev.ApprovalRequested) -> Approval:
    return _approval(state.id, state.start.context, request, state.steps[request.step].rules)


def _approval(run_id: str, context: Any, request: ev.ApprovalRequested, rules: StepSpec) -> Approval:
    return Approval.model_validate(
        {
            **asdict(request),
            "run_id": run_id,
            "tool": rules.tool,
            "arguments": plain(request.arguments),
            "context": plain(context),
            "irreversible": request.kind == "action" and rules.compensability is Compensability.IRREVERSIBLE,
        }
    )


def todos(
    scheduler: Scheduler, now: float, ledger: str | None, rules_of: Callable[[str], StepSpec]
) -> Callable[[], list[Todo]]:
    """Returns a function that lists what there is to do now, however the run has changed by the time it is called."""
    state = scheduler.current().state
    run_id, context, requests = state.id, state.start.context, list(scheduler.approvals.values())
    stuck = []
    for name, planned in problems(scheduler).items():
        commands = {str(choice): command(ledger, "resolve", run_id, name, choice) for choice in fitting(state, planned)}
        text = _problem_text(state, state.steps[name], planned)
        stuck.append(Todo(step=name, reason=str(planned.problem), text=text, commands=commands))
    overdue, to_continue = list(_overdue(state, now)), [] if stuck else list(_ways_to_continue(scheduler, ledger))

    def to_approve(request: ev.ApprovalRequested) -> Todo:
        approval = _approval(run_id, context, request, rules_of(request.step))
        commands = {verb: command(ledger, verb, request.id) for verb in ("approve", "reject")}
        text = str(approval)
        return Todo(step=request.step, reason="approval", text=text, commands=commands, approval=approval)

    def listed() -> list[Todo]:
        found = [
            Todo._lazily(partial(to_approve, request), {"step": request.step, "reason": "approval"})
            for request in sorted(requests, key=attrgetter("at"))
            if request.expires_at > now
        ]
        found += deepcopy(stuck)
        named = {todo.step for todo in found}
        found += deepcopy([todo for todo in overdue if todo.step not in named])
        return found or deepcopy(to_continue)

    return listed


def _problem_text(state: RunState, step: Step, planned: NextAction) -> str:
    name, call = step.name, step.call(planned.kind)
    cause = " ".join(call.error.message[:300].split()) if call.error else "no error was recorded"
    undoing = "correcting" if step.rules.corrects else "undoing"
    correct = _ways_to_correct(state, step)
    match planned.problem:
        case "unknown":
            result = "" if step.rules.returns_nothing else " If it did, add --result with its result as JSON."
            hint = "Its lookup gave no answer" if "lookup" in call.rules.hooks else _ways_to_settle(call)
            return (
                f"Check with the service whether {name} happened, under the key {call.key} ({cause}).{result} {hint}."
            )
        case "failed":
            return f"{name} failed ({cause}). Try it again, do it by hand, or go on without it.{correct}"
        case "pivot":
            reason = state.stopped.reason if state.stopped else ""
            return (
                f"The run stopped ({reason}) after {name}, from which it only goes forward. Carry it on, or close it."
            )
        case "compensation" if call.in_doubt:
            return f"Check with the service whether {undoing} {name} worked, under the key {call.key} ({cause})."
        case "compensation":
            return f"{name} still stands: {undoing} it failed ({cause}).{correct}"
        case "blocked":
            return f"{name} still stands: {cause}. Go ahead anyway, settle it by hand, or leave it."
        case "surplus":
            what = name if planned.kind == "action" else f"{undoing} {name}"
            how = "twice, or after a call that should have followed it" if _was_overtaken(call) else "twice"
            return f"A late outcome shows that {what} may have taken effect {how}. Check, and remove any extra by hand."
    assert call.running is not None
    return _still_running(name, call.running)


def _was_overtaken(call: CallState) -> bool:
    return any(attempt.overtaken for attempt in call.history)


def _ways_to_settle(call: CallState) -> str:
    """Returns a hint on options that settle an unknown call. `fails_on` helps only if the call raised an exception."""
    hint = "Giving lookup= would settle this automatically"
    was_raised = call.error is not None and call.error.traceback is not None
    return f"{hint}, as would Failed or fails_on= if that error proves that nothing happened" if was_raised else hint


def _ways_to_correct(state: RunState, step: Step) -> str:
    used = (state.steps[name] for name in (step.name, *(step.declared.uses or ())))
    return "".join(
        f" If the result of {each.name} is missing or wrong, first resolve {each.name} as happened, with --result."
        for each in used
        if has_correctable_result(each)
    )


def describe_worker(worker: str) -> str:
    host, _, rest = worker.partition(" ")
    return f"process {rest.partition(' ')[0]} on {host}" if rest else worker


def _still_running(name: str, attempt: Attempt) -> str:
    return (
        f"{name} is overdue, and may still be running in {describe_worker(attempt.worker)}."
        " Wait for its outcome, or stop that process and recover the run."
    )


def _overdue(state: RunState, now: float) -> Iterator[Todo]:
    for (name, _), attempt in state.in_flight.items():
        if attempt.deadline is not None and attempt.deadline < now:
            yield Todo(step=name, reason="running", text=_still_running(name, attempt))


def _ways_to_continue(scheduler: Scheduler, ledger: str | None) -> Iterator[Todo]:
    """Yields what would continue a run that waits for its caller or a worker, rather than for a decision."""
    state = scheduler.state
    undo = {} if why_no_undo(state) else {"undo": command(ledger, "undo", state.id)}
    if state.phase == "open" or scheduler.ready:
        return
    if state.phase == "waiting" or scheduler.paused:
        way = "Enter its scope" if state.is_scope else "Run it"
        yield Todo(reason="caller", text=f"{way} again under the same id to go on.", commands=undo)
    elif (time := due(scheduler)) is not None:
        moment = when(datetime.fromtimestamp(max(time, state.at), UTC))
        yield Todo(reason="worker", text=f"It goes on at {moment}, if recover() or work() runs then.", commands=undo)
