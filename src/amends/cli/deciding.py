"""The commands that record a person's decision: approve, reject, resolve and undo."""

import getpass
import json
import time
from collections.abc import Iterable
from typing import Any, get_args

import click

from amends import DecisionError, InvalidInput, Orchestrator, Report, RunNotFound
from amends.adapters import UNFINISHED, printable
from amends.adapters.commands import Decision, describe_worker, run_of_approval
from amends.cli import options
from amends.cli.options import by_option, ledger_command, matching_runs, parse_keyword
from amends.cli.reading import approval_details
from amends.cli.terminal import counted, print_error, print_table, print_text, progress
from amends.cli.working import is_due, recover_command

_DECISIONS = ", ".join(get_args(Decision))
_WATCH = 1.0  # seconds; a worker looks at the ledger five times in that while
_note_option = click.option("--note", default="", help="why, for the audit trail")


def decider(by: str | None, if_empty: str = "is empty; a decision says who is making it") -> str:
    """Return the name that `--by` gave, or else the user's login name."""
    if by is not None and not by.strip():
        raise InvalidInput(f"--by {if_empty}")
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):
        raise InvalidInput("this user has no login name; say who decides with --by") from None


def _decision(text: str) -> str:
    if parse_keyword(text) not in get_args(Decision):
        raise click.BadParameter(f"{text!r} is none of {_DECISIONS}")
    return parse_keyword(text)


def _json(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"not JSON ({error}); text needs its quotes, as in '\"abc\"'") from None
    return value


@click.argument("id", metavar="APPROVAL")
@by_option
@_note_option
def _answer(orchestrator: Orchestrator, id: str, by: str | None, note: str) -> None:
    approved = click.get_current_context().info_name == "approve"
    try:
        pending = {each.id: each for each in orchestrator.approvals(run_of_approval(id))}
    except RunNotFound:
        raise DecisionError(f"there is no approval {id!r}; `amends approvals` lists those that wait") from None
    by = decider(by)
    report = (orchestrator.approve if approved else orchestrator.reject)(id, by=by, note=note)
    if id in pending:
        print_text(approval_details(pending[id]))
    _print_outcome(orchestrator, f"{'Approved' if approved else 'Rejected'} by {by}.", [report])


_ID = "APPROVAL is its id, from `amends approvals` or the run's report."
approve = ledger_command(name="approve", help=f"Let a waiting call be made. {_ID}")(_answer)
reject = ledger_command(name="reject", help=f"Refuse a waiting call. {_ID}")(_answer)


@ledger_command()
@options.run_argument
@by_option
@_note_option
def undo(orchestrator: Orchestrator, run_id: str, by: str | None, note: str) -> None:
    """Turn a run back, even a completed one."""
    by = decider(by)
    _print_outcome(orchestrator, f"Turned back by {by}.", [orchestrator.undo(run_id, by=by, note=note)])


@ledger_command(epilog=f"DECISION is one of: {_DECISIONS}.")
@click.argument("run_ids", metavar="[RUN]...", nargs=-1)
@click.argument("step")
@click.argument("decision", type=_decision)
@click.option("--result", metavar="JSON", type=_json, help="what the call returned, with `happened`")
@click.option("--all", "every", is_flag=True, help="instead of RUN: every run in which the decision fits")
@options.saga_option
@options.since_option
@click.option("--dry-run", is_flag=True, help="list the runs, and change nothing")
@by_option
@_note_option
def resolve(orchestrator: Orchestrator, run_ids: tuple[str, ...], step: str, decision: str, **given: Any) -> int:
    """Answer what a step is stuck on, in one run or many."""
    every, saga, since, result, dry_run = (given[name] for name in ("every", "saga", "since", "result", "dry_run"))
    if every == bool(run_ids):
        raise InvalidInput("give either RUN STEP DECISION, or --all STEP DECISION")
    if not every and (saga or since):
        raise InvalidInput("--saga and --since go with --all")
    if result is not None and (len(run_ids) != 1 or dry_run):
        raise InvalidInput("--result is for one run, and without --dry-run")
    by, what = decider(given["by"]), f"{decision} for {step}"

    def decide(run_id: str) -> Report:
        return orchestrator.resolve(run_id, step, decision, result=result, by=by, note=given["note"])

    if len(run_ids) == 1 and not dry_run:
        _print_outcome(orchestrator, f"{by} chose {what}.", [decide(run_ids[0])])
        return 0

    reports = matching_runs(orchestrator, UNFINISHED, saga, since) if every else map(orchestrator.report, run_ids)
    questions = _questions(reports, step, decision, skip_others=every)
    if dry_run:
        print_table(["RUN", "STUCK ON"], questions.items())
        print_text(printable(f"Would choose {what} in {counted(len(questions))}. Nothing was changed."))
        return 0
    decided = []
    with progress("Resolving") as done:
        for count, run_id in enumerate(questions, 1):
            try:
                decided.append(decide(run_id))
            except DecisionError as error:  # someone else has just decided
                print_error(error)
            done(count)
    _print_outcome(orchestrator, f"{by} chose {what} in {counted(len(decided))}.", decided)
    return int(len(decided) < len(questions))


def _questions(reports: Iterable[Report], step: str, decision: str, skip_others: bool) -> dict[str, str]:
    """Return what each run asks about the step. Every named run is checked before any is changed."""
    questions = {}
    with progress("Reading") as done:
        for count, report in enumerate(reports, 1):
            offered = {choice: todo for todo in report.todo if todo.step == step for choice in todo.commands}
            if decision in offered:
                questions[report.run_id] = offered[decision].text
            elif not skip_others:
                choices = f"choose from: {', '.join(offered)}" if offered else "it is not waiting for a decision"
                raise DecisionError(f"{decision!r} does not fit step {step!r} of run {report.run_id!r}; {choices}")
            done(count)
    if not questions:
        raise DecisionError(f"no run has a step {step!r} that {decision!r} fits")
    return questions


def _print_outcome(orchestrator: Orchestrator, decision: str, reports: list[Report]) -> None:
    """Print what came of a decision, and who is to carry it out."""
    print_text(printable(decision))
    due = [report for report in reports if is_due(report)]
    unmoved = bool(due) and not _soon_moves(orchestrator, due[0])
    if len(reports) == 1:
        print_text(str(orchestrator.report(reports[0].run_id)))
    elif reports:
        print_table(["RUN", "STATUS"], ([each.run_id, orchestrator.report(each.run_id).status] for each in reports))
    if unmoved:
        stored = orchestrator.ledger.read(due[0].run_id)
        if stored and stored.summary.owner:
            why = f"The decision is waiting for {describe_worker(stored.summary.owner)}. If that has stopped, run:"
        else:
            why = "The decision is waiting for a worker, and none seems to be running. To carry it out:"
        print_text(f"{printable(why)}\n  {recover_command()}")


def _soon_moves(orchestrator: Orchestrator, report: Report) -> bool:
    give_up_at, moved = time.monotonic() + _WATCH, False
    while time.monotonic() < give_up_at:
        stored = orchestrator.ledger.read(report.run_id)
        moved = stored is None or stored.summary.seq > report.revision
        if stored is None or (moved and stored.summary.owner is None):
            break
        time.sleep(0.05)
    return moved
