"""`amends console`."""

import argparse
from argparse import Namespace

from amends import InvalidInput, Orchestrator
from amends.cli.deciding import login_name
from amends.cli.options import Commands, add_command, positive
from amends.cli.terminal import aside, say
from amends.report.text import printable


def register(commands: Commands) -> None:
    parser = add_command(commands, "console", console, "see runs and decide in a browser, on this machine only")
    parser.add_argument("--port", metavar="N", type=_port, default=0, help="on 127.0.0.1 (default: a free one)")
    parser.add_argument("--by", metavar="NAME", help="who decides (default: your login name)")


def _port(text: str) -> int:
    port = 0 if text.strip() == "0" else positive(text)
    if port > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port; the highest is 65535")
    return port


def console(orchestrator: Orchestrator, args: Namespace) -> None:
    from amends.console.server import serve

    by = login_name() if args.by is None else args.by.strip()
    if not by:
        raise InvalidInput("--by needs a name: who decides")

    def announce(address: str) -> None:
        aside(printable(f"The console for {orchestrator.ledger.location or args.app} is at:"))
        say(address)
        aside(printable(f"Anyone on this machine who has that address decides as {by}. Ctrl-C stops it."))

    serve(orchestrator, by=by, port=args.port, announce=announce)
