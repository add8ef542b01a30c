"""The command that serves the console."""

import click

from amends import Orchestrator
from amends.adapters import printable
from amends.cli.deciding import decider
from amends.cli.options import app_name, by_option, ledger_command, parse_positive
from amends.cli.terminal import print_notice, print_text


def _port(text: str) -> int:
    port = 0 if text.strip() == "0" else parse_positive(text)
    if port > 65535:
        raise click.BadParameter(f"{text!r} is not a port; the highest is 65535")
    return port


@ledger_command()
@click.option("--port", metavar="N", type=_port, default="0", help="on 127.0.0.1 (default: a free one)")
@by_option
def console(orchestrator: Orchestrator, port: int, by: str | None) -> None:
    """See runs and decide in a browser, on this machine only."""
    from amends.console.server import serve

    by = decider(by, "needs a name: who decides").strip()

    def announce(address: str) -> None:
        print_notice(printable(f"The console for {orchestrator.ledger.location or app_name()} is at:"))
        print_text(address)
        print_notice(printable(f"Anyone on this machine who has that address decides as {by}. Ctrl-C stops it."))

    serve(orchestrator, by=by, port=port, announce=announce)
