"""Commands that walk the whole ledger: verify, export and prune."""

import io
import os
import sys
from argparse import Namespace
from contextlib import nullcontext
from functools import partial

from amends import InvalidInput, Orchestrator
from amends.cli.options import WHEN, Commands, add_command, matching_runs, moment
from amends.cli.terminal import counted, progress, say
from amends.core.verdicts import FINAL
from amends.report.text import printable, when


def register(commands: Commands) -> None:
    parser = add_command(commands, "verify", verify, "check the hash chains", json=True)
    parser.add_argument("run", metavar="RUN", nargs="?", help="only this run's")
    parser.add_argument("--against", metavar="EXPORT", help="also check that the ledger still holds this export")

    parser = add_command(commands, "export", export, "write the events as JSON Lines, with their chain heads")
    parser.add_argument("run", metavar="RUN", nargs="?", help="only this run's")
    parser.add_argument("-o", "--output", metavar="FILE", help="a new file (default: standard output)")

    parser = add_command(commands, "prune", prune, "drop old finished runs for good, leaving their ids taken")
    parser.add_argument("--before", metavar="WHEN", type=moment, required=True, help=f"finished before: {WHEN}")


def verify(orchestrator: Orchestrator, args: Namespace) -> None:
    with (
        nullcontext() if args.against is None else open(args.against, encoding="utf-8-sig", errors="replace") as lines,
        progress("Verifying") as done,
    ):
        count = orchestrator.verify(args.run, against=lines, progress=done)
    against = f", and against {printable(args.against)}" if args.against else ""
    say(f'{{"verified": {count}}}' if args.json else f"Verified {counted(count)}{against}.")


class _Screen(io.StringIO):
    """An export holds a tool's text to the byte, which a terminal must not obey."""

    def write(self, line: str) -> int:
        print(printable(line.removesuffix("\n")))
        return len(line)


def export(orchestrator: Orchestrator, args: Namespace) -> None:
    if args.output is not None:
        say(printable(f"Exported {counted(_export_to_file(orchestrator, args))} to {args.output}."))
    elif sys.stdout.isatty():
        orchestrator.export(_Screen(), args.run)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        with progress("Exporting") as done:
            orchestrator.export(sys.stdout, args.run, progress=done)


def _export_to_file(orchestrator: Orchestrator, args: Namespace) -> int:
    """The file is as private as the ledger, and is either whole or absent."""
    if os.path.lexists(args.output):
        raise InvalidInput(f"{args.output} already exists; name a new file")
    with open(args.output, "x", encoding="utf-8", opener=partial(os.open, mode=0o600)) as out:
        try:
            with progress("Exporting") as done:
                count = orchestrator.export(out, args.run, progress=done)
            out.flush()
            os.fsync(out.fileno())  # the next command may well be `prune`
        except BaseException:
            os.remove(args.output)
            raise
    return count


def prune(orchestrator: Orchestrator, args: Namespace) -> None:
    with progress("Pruning") as done:
        count = orchestrator.prune(args.before, progress=done)
    if not count:  # a wrong audit key spares every run, and must not pass for having nothing to do
        next(matching_runs(orchestrator, FINAL, page=1), None)
    say(f"Pruned {counted(count)} that finished before {when(args.before)}.")
