"""The commands that only read: runs, show, history, approvals and diagram."""

import shlex
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import click

from amends import Approval, Entry, InvalidInput, Orchestrator, Report, Saga
from amends.adapters import FINAL, UNFINISHED, printable, when
from amends.adapters.commands import command, run_diagram, saga_diagram, shown
from amends.cli import options
from amends.cli.options import APP, app_name, ledger_command, matching_runs, parse_keyword, parse_positive, verify_run
from amends.cli.terminal import as_json, print_json_array, print_notice, print_table, print_text, progress
from amends.cli.working import is_due, recover_command


@ledger_command(json=True)
@click.option("--status", multiple=True, help=f"one or more, with commas, of: {', '.join((*UNFINISHED, *FINAL))}")
@options.saga_option
@options.since_option
@click.option("--limit", metavar="N", type=parse_positive, help="at most so many (default: 50)")
@click.option("--all", "every", is_flag=True, help="no limit")
@click.option("--before", metavar="RUN", help="only runs older than this one: the next page")
def runs(orchestrator: Orchestrator, in_json: bool, limit: int | None, every: bool, **filters: Any) -> None:
    """List runs, newest first."""
    if every and limit:
        raise click.UsageError("argument --limit: not allowed with argument --all")
    limit = None if every else limit or 50
    filters["status"] = [parse_keyword(each) for given in filters["status"] for each in given.split(",")] or None
    found = matching_runs(orchestrator, **filters, page=limit or sys.maxsize)
    last = None

    def listed(done: Callable[[int], None]) -> Iterator[Report]:
        nonlocal last
        for count, report in enumerate(islice(found, limit), 1):
            done(count)
            last = report.run_id
            yield report

    with progress("Reading", wanted=every and not (in_json and sys.stdout.isatty())) as done:
        if in_json:
            print_json_array(listed(done))
        rows = [] if in_json else [_run_row(report) for report in listed(done)]
    if rows:
        print_table(["RUN", "SAGA", "STATUS", "STARTED", "NOTE"], rows)
    elif not in_json:
        print_text("No runs match." if any(filters.values()) else "No runs yet.")
    filters["before"] = last
    if last and orchestrator.runs(**filters, limit=1):
        print_notice(printable(f"There are more: add --before={shlex.quote(last)} for the next page, or --all."))


def _run_row(report: Report) -> list[str]:
    needs = ", ".join(f"{todo.step}: {todo.reason}" if todo.step else todo.reason for todo in report.todo)
    note = needs or report.reason or ""
    note = note if len(note) <= 60 else f"{note[:57]}..."
    return [report.run_id, report.saga or "(scope)", report.status, when(report.started_at), note]


@ledger_command(json=True)
@options.run_argument
def show(orchestrator: Orchestrator, run_id: str, in_json: bool) -> None:
    """Say what a run did, and what is left to do."""
    report = orchestrator.report(run_id)
    if in_json:
        print(as_json(report))
        return
    print_text(str(report))
    if is_due(report):
        print_text(f"If no process is working on it, this moves it:\n  {recover_command()}")


@ledger_command(json=True)
@options.run_argument
def history(orchestrator: Orchestrator, run_id: str, in_json: bool) -> None:
    """Print a run's audit trail."""
    entries = orchestrator.history(run_id)
    if in_json:
        print_json_array(entries)
    else:
        print_table(["#", "TIME", "EVENT"], ([str(entry.seq), when(entry.at), _event_text(entry)] for entry in entries))


def _event_text(entry: Entry) -> str:
    notes = []
    if entry.type == "intent":
        notes.append(f"key {entry.key}")
    if entry.type in ("outcome", "looked_up", "resolved"):
        notes += [f"id {entry.external_id}"] if entry.external_id else []
        notes += [f"for #{entry.compensates}"] if entry.compensates else []
    return f"{entry.text} [{', '.join(notes)}]" if notes else entry.text


@ledger_command(json=True)
@options.optional_run_argument
def approvals(orchestrator: Orchestrator, run_id: str | None, in_json: bool) -> int:
    """List the calls that wait for approval. With RUN, list only that run's."""
    pending = orchestrator.approvals(run_id)
    incomplete = run_id is None and _hides_approvals(orchestrator, pending)
    if in_json:
        print_json_array(pending)
        return int(incomplete)
    location = orchestrator.ledger.location
    blocks = (
        "\n  ".join([approval_details(each), *(command(location, verb, each.id) for verb in ("approve", "reject"))])
        for each in pending
    )
    if pending or not incomplete:
        print_text("\n\n".join(blocks) or "Nothing is waiting for approval.")
    return int(incomplete)


def _hides_approvals(orchestrator: Orchestrator, pending: list[Approval]) -> bool:
    """Say whether an unreadable run is asking for approval, since it must not pass for one with nothing waiting."""
    asking = {summary.run_id for summary in orchestrator.ledger.runs(asking=True)}
    return not all(verify_run(orchestrator, run_id) for run_id in asking - {each.run_id for each in pending})


def approval_details(approval: Approval) -> str:
    """Describe an approval in full, where a report would cut long values short."""
    what = approval.step if approval.kind == "action" else f"undoing {approval.step}"
    lines = [f"{what} in run {approval.run_id}:"]
    lines += ["This cannot be undone."] if approval.irreversible else []
    lines += [f"tool:      {approval.tool}", f"arguments: {shown(approval.arguments, None)}"]
    lines += [f"cost:      {approval.cost} (estimated)"] if approval.cost else []
    lines += [f"context:   {shown(approval.context, None)}"] if approval.context is not None else []
    return "\n  ".join(map(printable, [*lines, f"expires:   {when(approval.expires_at)}"]))


@ledger_command()
@click.argument("name", metavar="[SAGA]", required=False)
@click.option("--version", metavar="N", type=int, help="of the saga (default: the highest)")
@click.option("--run", "run_id", metavar="RUN", help="draw this run instead, with what became of each step")
def diagram(orchestrator: Orchestrator, name: str | None, version: int | None, run_id: str | None) -> None:
    """Draw a saga (with --app) or a run, in Mermaid. SAGA is needed if the app has several."""
    if run_id is None:
        print(saga_diagram(_chosen_saga(orchestrator, name, version)))
    elif name is not None or version is not None:
        raise InvalidInput("name a saga or give --run, not both")
    else:
        print(run_diagram(orchestrator.report(run_id), orchestrator.history(run_id)))


def _chosen_saga(orchestrator: Orchestrator, name: str | None, version: int | None) -> Saga:
    if (app := app_name()) is None:
        raise InvalidInput(f"give --app {APP} to draw a saga, or --run RUN to draw a run")
    sagas = orchestrator.sagas
    fitting = [saga for saga in sagas if name in (None, saga.name) and version in (None, saga.version)]
    if len({saga.name for saga in fitting}) != 1:
        choices = ", ".join(f"{saga.name} (version {saga.version})" for saga in sagas) or "none"
        raise InvalidInput(f"name one of the sagas of {app}: {choices}")
    return max(fitting, key=lambda saga: saga.version)
