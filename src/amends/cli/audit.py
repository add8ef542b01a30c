"""The commands that walk the whole ledger: verify, export and prune."""

import io
import os
import sys
from contextlib import nullcontext
from datetime import datetime
from functools import partial

import click

from amends import InvalidInput, Orchestrator
from amends.adapters import FINAL, printable, when
from amends.cli.options import WHEN, ledger_command, matching_runs, optional_run_argument, parse_time
from amends.cli.terminal import counted, print_text, progress


@ledger_command(json=True)
@optional_run_argument
@click.option("--against", metavar="EXPORT", help="also check that the ledger still holds this export")
def verify(orchestrator: Orchestrator, run_id: str | None, against: str | None, in_json: bool) -> None:
    """Check the hash chains, of every run or only of RUN."""
    with (
        nullcontext() if against is None else open(against, encoding="utf-8-sig", errors="replace") as lines,
        progress("Verifying") as done,
    ):
        count = orchestrator.verify(run_id, against=lines, progress=done)
    also = f", and against {printable(against)}" if against else ""
    print_text(f'{{"verified": {count}}}' if in_json else f"Verified {counted(count)}{also}.")


class _TerminalWriter(io.StringIO):
    """Escape each line, since an export holds a tool's text to the byte and a terminal must not obey it."""

    def write(self, line: str) -> int:
        print(printable(line.removesuffix("\n")))
        return len(line)


@ledger_command()
@optional_run_argument
@click.option("-o", "--output", metavar="FILE", help="a new file (default: standard output)")
def export(orchestrator: Orchestrator, run_id: str | None, output: str | None) -> None:
    """Write the events as JSON Lines, with their chain heads. With RUN, write only that run's."""
    if output is not None:
        print_text(printable(f"Exported {counted(_export_to_file(orchestrator, run_id, output))} to {output}."))
    elif sys.stdout.isatty():
        orchestrator.export(_TerminalWriter(), run_id)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        with progress("Exporting") as done:
            orchestrator.export(sys.stdout, run_id, progress=done)


def _export_to_file(orchestrator: Orchestrator, run_id: str | None, output: str) -> int:
    """Export to a new file that is as private as the ledger, and is either whole or absent."""
    if os.path.lexists(output):
        raise InvalidInput(f"{output} already exists; name a new file")
    with open(output, "x", encoding="utf-8", opener=partial(os.open, mode=0o600)) as out:
        try:
            with progress("Exporting") as done:
                count = orchestrator.export(out, run_id, progress=done)
            out.flush()
            os.fsync(out.fileno())  # the next command may well be `prune`
        except BaseException:
            os.remove(output)
            raise
    return count


@ledger_command()
@click.option("--before", metavar="WHEN", type=parse_time, required=True, help=f"finished before: {WHEN}")
def prune(orchestrator: Orchestrator, before: datetime) -> None:
    """Drop old finished runs for good, leaving their ids taken."""
    with progress("Pruning") as done:
        count = orchestrator.prune(before, progress=done)
    if not count:  # a wrong audit key spares every run, and must not pass for having nothing to do
        next(matching_runs(orchestrator, FINAL, page=1), None)
    print_text(f"Pruned {counted(count)} that finished before {when(before)}.")
