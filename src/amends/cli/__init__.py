"""The `amends` command. Each module registers its commands, with `handler(args) -> exit status`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from amends.cli import audit, console, copy, deciding, mcp, reading, working
from amends.cli.parser import Parser
from amends.cli.terminal import aside, complain
from amends.errors import AmendsError


def _parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="amends",
        description="Read the runs in a ledger, decide what they wait for, and move them on.",
        epilog="Name the ledger with --ledger or AMENDS_LEDGER. If it has an audit key, set AMENDS_AUDIT_KEY.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (reading, deciding, working, console, audit, copy, mcp):
        module.register(commands)
    command = commands.choices.get(words[0])
    if command is not None and (literals := command.get_default("literals")):
        return command.parse_command(words[1:], literals)
    return parser.parse_args(words)


def _command_first(words: list[str]) -> list[str]:
    """`amends --ledger PATH runs` means `amends runs --ledger PATH`."""
    at = 0
    while at < len(words) and words[at].partition("=")[0] in ("--ledger", "--app", "--json"):
        at += 2 if words[at] in ("--ledger", "--app") else 1
    return [*words[at : at + 1], *words[:at], *words[at + 1 :]]


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    args = _parse(_command_first(words) or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = args.handler(args)
        sys.stdout.flush()
    except BrokenPipeError:  # `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (AmendsError, OSError) as error:
        complain(error)
        return 1
    except KeyboardInterrupt:
        aside("amends: interrupted")
        return 130
    return status
