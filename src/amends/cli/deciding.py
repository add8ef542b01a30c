"""Commands that record a person's decision: approve, reject, resolve and undo."""

import argparse
import getpass
import json
import time
from argparse import Namespace
from functools import partial
from typing import Any, get_args

from amends import DecisionError, InvalidInput, Orchestrator, Report
from amends.cli.options import Commands, add_command, add_filters, keyword, matching_runs
from amends.cli.reading import approval_details
from amends.cli.terminal import complain, counted, progress, say, table
from amends.cli.working import is_due, recover_command
from amends.core.decisions import run_of_approval
from amends.core.events import Decision
from amends.core.verdicts import UNFINISHED
from amends.errors import RunNotFound
from amends.report.text import printable
from amends.report.todo import describe_worker

_DECISIONS = ", ".join(get_args(Decision))
_WATCH = 1.0  # seconds; a worker looks at the ledger five times in that while


def register(commands: Commands) -> None:
    for verb, help in (("approve", "let a waiting call be made"), ("reject", "refuse a waiting call")):
        parser = add_command(commands, verb, partial(answer, verb), help)
        parser.add_argument("id", metavar="APPROVAL", help="its id, from `amends approvals` or the run's report")
        _add_signature(parser)

    parser = add_command(commands, "resolve", resolve, "answer what a step is stuck on, in one run or many")
    parser.add_argument("runs", metavar="RUN", nargs="*")
    parser.add_argument("step", metavar="STEP")
    parser.add_argument("decision", metavar="DECISION", type=_decision, help=f"one of: {_DECISIONS}")
    parser.add_argument("--result", metavar="JSON", type=_json, help="what the call returned, with `happened`")
    parser.add_argument("--all", action="store_true", help="instead of RUN: every run in which the decision fits")
    parser.set_defaults(literals=3)
    add_filters(parser)
    parser.add_argument("--dry-run", action="store_true", help="list the runs, and change nothing")
    _add_signature(parser)

    parser = add_command(commands, "undo", undo, "turn a run back, even a completed one")
    parser.add_argument("run", metavar="RUN")
    _add_signature(parser)


def _add_signature(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", metavar="NAME", help="who decides (default: your login name)")
    parser.add_argument("--note", default="", help="why, for the audit trail")


def _signature(args: Namespace) -> dict[str, Any]:
    if args.by is not None and not args.by.strip():
        raise InvalidInput("--by is empty; a decision says who is making it")
    return {"by": login_name() if args.by is None else args.by, "note": args.note}


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise InvalidInput("this user has no login name; say who decides with --by") from None


def _decision(text: str) -> str:
    if keyword(text) not in get_args(Decision):
        raise argparse.ArgumentTypeError(f"{text!r} is none of {_DECISIONS}")
    return keyword(text)


def _json(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON ({error}); text needs its quotes, as in '\"abc\"'") from None
    return value


def answer(verb: str, orchestrator: Orchestrator, args: Namespace) -> None:
    try:
        pending = {each.id: each for each in orchestrator.approvals(run_of_approval(args.id))}
    except RunNotFound:
        raise DecisionError(f"there is no approval {args.id!r}; `amends approvals` lists those that wait") from None
    signature = _signature(args)
    report = (orchestrator.approve if verb == "approve" else orchestrator.reject)(args.id, **signature)
    if args.id in pending:
        say(approval_details(pending[args.id]))
    _follow(orchestrator, args, f"{'Approved' if verb == 'approve' else 'Rejected'} by {signature['by']}.", [report])


def undo(orchestrator: Orchestrator, args: Namespace) -> None:
    signature = _signature(args)
    _follow(orchestrator, args, f"Turned back by {signature['by']}.", [orchestrator.undo(args.run, **signature)])


def resolve(orchestrator: Orchestrator, args: Namespace) -> int:
    if args.all == bool(args.runs):
        raise InvalidInput("give either RUN STEP DECISION, or --all STEP DECISION")
    if not args.all and (args.saga or args.since):
        raise InvalidInput("--saga and --since go with --all")
    if args.result is not None and (len(args.runs) != 1 or args.dry_run):
        raise InvalidInput("--result is for one run, and without --dry-run")
    signature = _signature(args)
    what = f"{args.decision} for {args.step}"

    def decide(run_id: str) -> Report:
        return orchestrator.resolve(run_id, args.step, args.decision, result=args.result, **signature)

    if len(args.runs) == 1 and not args.dry_run:
        _follow(orchestrator, args, f"{signature['by']} chose {what}.", [decide(args.runs[0])])
        return 0

    questions = _questions(orchestrator, args)
    if args.dry_run:
        table(["RUN", "STUCK ON"], questions.items())
        say(printable(f"Would choose {what} in {counted(len(questions))}. Nothing was changed."))
        return 0
    decided = []
    with progress("Resolving") as done:
        for count, run_id in enumerate(questions, 1):
            try:
                decided.append(decide(run_id))
            except DecisionError as error:  # someone else has just decided
                complain(error)
            done(count)
    _follow(orchestrator, args, f"{signature['by']} chose {what} in {counted(len(decided))}.", decided)
    return int(len(decided) < len(questions))


def _questions(orchestrator: Orchestrator, args: Namespace) -> dict[str, str]:
    """What each run asks. Every named run is checked before any is changed."""
    questions = {}
    named = map(orchestrator.report, args.runs)
    reports = matching_runs(orchestrator, UNFINISHED, args.saga, args.since) if args.all else named
    with progress("Reading") as done:
        for count, report in enumerate(reports, 1):
            offered = {choice: todo for todo in report.todo if todo.step == args.step for choice in todo.commands}
            if args.decision in offered:
                questions[report.run_id] = offered[args.decision].text
            elif not args.all:
                choices = f"choose from: {', '.join(offered)}" if offered else "it is not waiting for a decision"
                raise DecisionError(
                    f"{args.decision!r} does not fit step {args.step!r} of run {report.run_id!r}; {choices}"
                )
            done(count)
    if not questions:
        raise DecisionError(f"no run has a step {args.step!r} that {args.decision!r} fits")
    return questions


def _follow(orchestrator: Orchestrator, args: Namespace, decision: str, reports: list[Report]) -> None:
    """Says what came of a decision, and who is to carry it out."""
    say(printable(decision))
    due = [report for report in reports if is_due(report)]
    unmoved = bool(due) and not _soon_moves(orchestrator, due[0])
    if len(reports) == 1:
        say(str(orchestrator.report(reports[0].run_id)))
    elif reports:
        table(["RUN", "STATUS"], ([each.run_id, orchestrator.report(each.run_id).status] for each in reports))
    if unmoved:
        stored = orchestrator.ledger.read(due[0].run_id)
        if stored and stored.summary.owner:
            why = f"The decision is waiting for {describe_worker(stored.summary.owner)}. If that has stopped, run:"
        else:
            why = "The decision is waiting for a worker, and none seems to be running. To carry it out:"
        say(f"{printable(why)}\n  {recover_command(args)}")


def _soon_moves(orchestrator: Orchestrator, report: Report) -> bool:
    give_up_at, moved = time.monotonic() + _WATCH, False
    while time.monotonic() < give_up_at:
        stored = orchestrator.ledger.read(report.run_id)
        moved = stored is None or stored.summary.seq > report.revision
        if stored is None or (moved and stored.summary.owner is None):
            break
        time.sleep(0.05)
    return moved
