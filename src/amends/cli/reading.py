"""Commands that only read: runs, show, history, approvals and diagram."""

import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import islice

from amends import Approval, Entry, InvalidInput, Orchestrator, Report, Saga
from amends.cli.options import APP, Commands, add_command, add_filters, is_sound, keyword, matching_runs, positive
from amends.cli.terminal import as_json, aside, print_json_array, progress, say, table
from amends.cli.working import is_due, recover_command
from amends.core.verdicts import FINAL, UNFINISHED
from amends.report.diagram import run_diagram, saga_diagram
from amends.report.text import printable, shown, when
from amends.report.todo import command


def register(commands: Commands) -> None:
    parser = add_command(commands, "runs", runs, "list runs, newest first", json=True)
    parser.add_argument(
        "--status",
        action="extend",
        type=lambda text: map(keyword, text.split(",")),
        help=f"one or more, with commas, of: {', '.join((*UNFINISHED, *FINAL))}",
    )
    add_filters(parser)
    how_many = parser.add_mutually_exclusive_group()
    how_many.add_argument("--limit", metavar="N", type=positive, default=50, help="at most so many (default: 50)")
    how_many.add_argument("--all", action="store_true", help="no limit")
    parser.add_argument("--before", metavar="RUN", help="only runs older than this one: the next page")

    parser = add_command(commands, "show", show, "say what a run did, and what is left to do", json=True)
    parser.add_argument("run", metavar="RUN")
    parser = add_command(commands, "history", history, "print a run's audit trail", json=True)
    parser.add_argument("run", metavar="RUN")
    parser = add_command(commands, "approvals", approvals, "list the calls that wait for approval", json=True)
    parser.add_argument("run", metavar="RUN", nargs="?", help="only this run's")

    parser = add_command(commands, "diagram", diagram, "draw a saga (with --app) or a run, in Mermaid")
    parser.add_argument("saga", metavar="SAGA", nargs="?", help="needed if the app has several")
    parser.add_argument("--version", metavar="N", type=int, help="of the saga (default: the highest)")
    parser.add_argument("--run", help="draw this run instead, with what became of each step")


def runs(orchestrator: Orchestrator, args: Namespace) -> None:
    limit = None if args.all else args.limit
    found = matching_runs(orchestrator, args.status, args.saga, args.since, args.before, limit or sys.maxsize)
    last = None

    def listed(done: Callable[[int], None]) -> Iterator[Report]:
        nonlocal last
        for count, report in enumerate(islice(found, limit), 1):
            done(count)
            last = report.run_id
            yield report

    with progress("Reading", wanted=args.all and not (args.json and sys.stdout.isatty())) as done:
        if args.json:
            print_json_array(listed(done))
        rows = [] if args.json else [_run_row(report) for report in listed(done)]
    if rows:
        table(["RUN", "SAGA", "STATUS", "STARTED", "NOTE"], rows)
    elif not args.json:
        say("No runs match." if args.status or args.saga or args.since or args.before else "No runs yet.")
    if last and orchestrator.runs(status=args.status, saga=args.saga, since=args.since, limit=1, before=last):
        aside(printable(f"There are more: add --before={shlex.quote(last)} for the next page, or --all."))


def _run_row(report: Report) -> list[str]:
    needs = ", ".join(f"{todo.step}: {todo.reason}" if todo.step else todo.reason for todo in report.todo)
    note = needs or report.reason or ""
    note = note if len(note) <= 60 else f"{note[:57]}..."
    return [report.run_id, report.saga or "(scope)", report.status, when(report.started_at), note]


def show(orchestrator: Orchestrator, args: Namespace) -> None:
    report = orchestrator.report(args.run)
    if args.json:
        print(as_json(report))
        return
    say(str(report))
    if is_due(report):
        say(f"If no process is working on it, this moves it:\n  {recover_command(args)}")


def history(orchestrator: Orchestrator, args: Namespace) -> None:
    entries = orchestrator.history(args.run)
    if args.json:
        print_json_array(entries)
    else:
        table(["#", "TIME", "EVENT"], ([str(entry.seq), when(entry.at), _event_text(entry)] for entry in entries))


def _event_text(entry: Entry) -> str:
    notes = []
    if entry.type == "intent":
        notes.append(f"key {entry.key}")
    if entry.type in ("outcome", "looked_up", "resolved"):
        notes += [f"id {entry.external_id}"] if entry.external_id else []
        notes += [f"for #{entry.compensates}"] if entry.compensates else []
    return f"{entry.text} [{', '.join(notes)}]" if notes else entry.text


def approvals(orchestrator: Orchestrator, args: Namespace) -> int:
    pending = orchestrator.approvals(args.run)
    incomplete = args.run is None and _hides_approvals(orchestrator, pending)
    if args.json:
        print_json_array(pending)
        return int(incomplete)
    location = orchestrator.ledger.location
    blocks = (
        "\n  ".join([approval_details(each), *(command(location, verb, each.id) for verb in ("approve", "reject"))])
        for each in pending
    )
    if pending or not incomplete:
        say("\n\n".join(blocks) or "Nothing is waiting for approval.")
    return int(incomplete)


def _hides_approvals(orchestrator: Orchestrator, pending: list[Approval]) -> bool:
    """A run that cannot be read must not pass for one with nothing waiting."""
    asking = {summary.run_id for summary in orchestrator.ledger.runs(asking=True)}
    return not all(is_sound(orchestrator, run_id) for run_id in asking - {each.run_id for each in pending})


def approval_details(approval: Approval) -> str:
    """Unlike a report, this cuts nothing short."""
    what = approval.step if approval.kind == "action" else f"undoing {approval.step}"
    lines = [f"{what} in run {approval.run_id}:"]
    lines += ["This cannot be undone."] if approval.irreversible else []
    lines += [f"tool:      {approval.tool}", f"arguments: {shown(approval.arguments, None)}"]
    lines += [f"cost:      {approval.cost} (estimated)"] if approval.cost else []
    lines += [f"context:   {shown(approval.context, None)}"] if approval.context is not None else []
    return "\n  ".join(map(printable, [*lines, f"expires:   {when(approval.expires_at)}"]))


def diagram(orchestrator: Orchestrator, args: Namespace) -> None:
    if args.run is None:
        print(saga_diagram(_chosen_saga(orchestrator, args)))
    elif args.saga is not None or args.version is not None:
        raise InvalidInput("name a saga or give --run, not both")
    else:
        print(run_diagram(orchestrator.report(args.run), orchestrator.history(args.run)))


def _chosen_saga(orchestrator: Orchestrator, args: Namespace) -> Saga:
    if args.app is None:
        raise InvalidInput(f"give --app {APP} to draw a saga, or --run RUN to draw a run")
    sagas = orchestrator.sagas
    fitting = [saga for saga in sagas if args.saga in (None, saga.name) and args.version in (None, saga.version)]
    if len({saga.name for saga in fitting}) != 1:
        choices = ", ".join(f"{saga.name} (version {saga.version})" for saga in sagas) or "none"
        raise InvalidInput(f"name one of the sagas of {args.app}: {choices}")
    return max(fitting, key=lambda saga: saga.version)
