"""The `amends` command. Each of its commands returns an exit status, or None for success."""

import io
import os
import sys
from collections.abc import Sequence

import click

from amends import AmendsError
from amends.cli import audit, console, copy, deciding, mcp, reading, working
from amends.cli.parser import Group, describe_misuse
from amends.cli.terminal import print_error, print_notice

_amends = Group(
    commands=[
        *(reading.runs, reading.show, reading.history, reading.approvals, reading.diagram),
        *(deciding.approve, deciding.reject, deciding.resolve, deciding.undo, working.recover, working.work),
        *(console.console, audit.verify, audit.export, audit.prune, copy.copy, mcp.mcp),
    ],
    help="Read the runs in a ledger, decide what they wait for, and move them on.",
    epilog="Name the ledger with --ledger or AMENDS_LEDGER. If it has an audit key, set AMENDS_AUDIT_KEY.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:  # click's own `main` would give a closed pipe and Ctrl-C the status of a failure
        with _amends.make_context("amends", list(sys.argv[1:] if argv is None else argv)) as context:
            status: int = _amends.invoke(context) or 0
        sys.stdout.flush()
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.UsageError as error:
        print_notice(describe_misuse(error))
        return 2
    except BrokenPipeError:  # after `| head`, Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AmendsError, OSError) as error:
        print_error(error)
        return 1
    except KeyboardInterrupt:
        print_notice("amends: interrupted")
        return 130
    return status
