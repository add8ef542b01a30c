"""Commands that make calls, and so need the application's definitions: recover and work."""

import logging
import shlex
import signal
import threading
from argparse import Namespace
from datetime import UTC, datetime

from amends import Orchestrator, Report
from amends.cli.options import APP, Commands, add_command, is_unreadable, positive
from amends.cli.terminal import aside, print_json_array, progress, say
from amends.report.text import printable

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def register(commands: Commands) -> None:
    add_command(commands, "recover", recover, "move every run that can be moved, once", json=True, needs_app=True)
    parser = add_command(commands, "work", work, "keep moving runs until stopped", needs_app=True)
    parser.add_argument("--concurrency", metavar="N", type=positive, default=16, help="runs at once (default: 16)")


def is_due(report: Report) -> bool:
    """Whether a worker would take it up now. One that is moving may be sitting out a short wait."""
    if report.due_at is None:
        return False
    return report.status in ("running", "compensating") or report.due_at <= datetime.now(UTC)


def recover_command(args: Namespace) -> str:
    return f"amends recover --app {shlex.quote(args.app or APP)}"


def recover(orchestrator: Orchestrator, args: Namespace) -> int:
    with progress("Recovering"):
        reports = orchestrator.recover()
    if args.json:
        print_json_array(reports)
    else:
        say("\n\n".join(map(str, reports)) or "There is nothing to move.")
    return int(any(is_unreadable(each) or "definition" in (todo.reason for todo in each.todo) for each in reports))


def work(orchestrator: Orchestrator, args: Namespace) -> None:
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        stop.set()
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        aside("Stopping once the calls in flight have ended. A second signal stops at once.")

    for number in _STOP_SIGNALS:
        signal.signal(number, on_signal)
    if not logging.getLogger().handlers:  # an application that set logging up keeps its own
        handler, logger = logging.StreamHandler(), logging.getLogger("amends")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    aside(printable(f"Working on {orchestrator.ledger.location or args.app}. Ctrl-C stops, and undoes nothing."))
    orchestrator.work(stop, concurrency=args.concurrency)
