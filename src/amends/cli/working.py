"""The commands that make calls, and so need the application's definitions: recover and work."""

import logging
import shlex
import signal
import threading
from datetime import UTC, datetime

import click

from amends import Orchestrator, Report
from amends.adapters import printable
from amends.cli.options import APP, app_name, is_unreadable, ledger_command, parse_positive
from amends.cli.terminal import print_json_array, print_notice, print_text, progress

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def is_due(report: Report) -> bool:
    """Say whether a worker would take the run up now. A run that is moving may be in a short wait."""
    if report.due_at is None:
        return False
    return report.status in ("running", "compensating") or report.due_at <= datetime.now(UTC)


def recover_command() -> str:
    return f"amends recover --app {shlex.quote(app_name() or APP)}"


@ledger_command(json=True, needs_app=True)
def recover(orchestrator: Orchestrator, in_json: bool) -> int:
    """Move every run that can be moved, once."""
    with progress("Recovering"):
        reports = orchestrator.recover()
    return print_recovered(reports, in_json)


def print_recovered(reports: list[Report], in_json: bool = False) -> int:
    """Print what recovery did. Return 1 if a run could not be read or lacks its definition."""
    if in_json:
        print_json_array(reports)
    else:
        print_text("\n\n".join(map(str, reports)) or "There is nothing to move.")
    return int(any(is_unreadable(each) or "definition" in (todo.reason for todo in each.todo) for each in reports))


@ledger_command(needs_app=True)
@click.option("--concurrency", metavar="N", type=parse_positive, default="16", help="runs at once (default: 16)")
def work(orchestrator: Orchestrator, concurrency: int) -> None:
    """Keep moving runs until stopped."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        stop.set()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        print_notice("Stopping once the calls in flight have ended. A second signal stops at once.")

    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)
    if not logging.getLogger().handlers:  # an application that set logging up keeps its own
        handler, logger = logging.StreamHandler(), logging.getLogger("amends")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    print_notice(
        printable(f"Working on {orchestrator.ledger.location or app_name()}. Ctrl-C stops, and undoes nothing.")
    )
    orchestrator.work(stop, concurrency=concurrency)
