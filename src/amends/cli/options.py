"""The options that the commands share, and the opening of the orchestrator that they name."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import wraps
from typing import Any

import click

from amends import InvalidInput, LedgerError, Orchestrator, Report
from amends.adapters import signature
from amends.adapters.commands import is_plain_text, open_ledger
from amends.cli.parser import Command
from amends.cli.terminal import print_error

APP = "MODULE:ORCHESTRATOR"
WHEN = "an age (30m, 12h, 90d), or a date or time (2027-03-01, 2027-03-01T14:30; UTC unless it has an offset)"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_PAGE = 500


def ledger_command(*, json: bool = False, needs_app: bool = False, **described: Any) -> Callable[..., click.Command]:
    """Make a command of a function that takes the orchestrator which `--ledger` or `--app` names."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @wraps(function)
        def run(ledger: str | None, app: str | None, **given: Any) -> Any:
            with _open_orchestrator(ledger, app) as orchestrator:
                return function(orchestrator, **given)

        app_help = "your Orchestrator, or a function that returns it; its own ledger and audit key are used"
        shared = [
            click.Option(["--ledger"], metavar="LEDGER", help="a path or URL (default: $AMENDS_LEDGER)"),
            click.Option(["--app"], metavar=APP, required=needs_app, help=app_help),
            click.Option(["--json", "in_json"], is_flag=True, help="print JSON"),
        ]
        return click.command(cls=Command, params=shared if json else shared[:2], **described)(run)

    return decorate


def _name(text: str) -> str:
    if not is_plain_text(text):
        raise click.BadParameter(f"{text!r} is not valid text")
    return text


def parse_time(text: str) -> datetime:
    text = text.strip()
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", text.lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        given = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is not {WHEN}") from None


def parse_positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,17}", text.strip()):
        raise click.BadParameter(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def parse_keyword(text: str) -> str:
    """Return a status or a decision in its stored spelling, however it was typed."""
    return re.sub(r"[- ]", "_", text.strip().lower())


saga_option = click.option("--saga", metavar="NAME", type=_name, help="only runs of this saga")
since_option = click.option("--since", metavar="WHEN", type=parse_time, help=f"only runs begun since then: {WHEN}")
by_option = click.option("--by", metavar="NAME", help="who decides (default: your login name)")
run_argument = click.argument("run_id", metavar="RUN")
optional_run_argument = click.argument("run_id", metavar="[RUN]", required=False)


def app_name() -> str | None:
    """Return the `--app` of the command that is running."""
    return click.get_current_context().params.get("app")


def audit_key() -> bytes | None:
    return os.fsencode(os.environ.get("AMENDS_AUDIT_KEY", "")) or None


def is_unreadable(report: Report) -> bool:
    return any(todo.reason in ("corrupt", "unreadable") for todo in report.todo)


def verify_run(orchestrator: Orchestrator, run_id: str) -> bool:
    """Say whether a run passes `verify`, and print the error if it does not."""
    try:
        orchestrator.verify(run_id)
    except LedgerError as error:
        print_error(error)
        return False
    return True


def matching_runs(
    orchestrator: Orchestrator,
    status: Collection[str] | None,
    saga: str | None = None,
    since: datetime | None = None,
    before: str | None = None,
    page: int = _PAGE,
) -> Iterator[Report]:
    """Yield the runs a page at a time, and print the error of the first one that cannot be read."""
    warned = False
    while reports := orchestrator.runs(status=status, saga=saga, since=since, limit=min(page, _PAGE), before=before):
        for report in reports:
            if not warned and is_unreadable(report):
                warned = not verify_run(orchestrator, report.run_id)
            yield report
        before = reports[-1].run_id


@contextmanager
def _open_orchestrator(ledger: str | None, app: str | None) -> Iterator[Orchestrator]:
    if app is not None:
        with _load_app(app) as orchestrator:
            if ledger is not None:
                _check_same_ledger(orchestrator, ledger, app)
            yield orchestrator
    elif location := os.environ.get("AMENDS_LEDGER") if ledger is None else ledger:
        with (
            closing(open_ledger(location, create=False)) as store,
            Orchestrator(store, audit_key=audit_key()) as opened,
        ):
            yield opened
    else:
        raise InvalidInput(f"name a ledger: give --ledger PATH or --app {APP}, or set AMENDS_LEDGER")


def _load_app(name: str) -> Orchestrator:
    """Import the application's orchestrator. An error in the application's own code keeps its traceback."""
    module_name, _, attribute = name.strip().partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), attribute)) or module_name.endswith(".py"):
        raise InvalidInput(f"--app takes {APP}, such as trips.app:orchestrator for trips/app.py, not {name!r}")
    sys.path.insert(0, os.getcwd())
    with redirect_stdout(sys.stderr):  # what the application prints must not land in our JSON
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise InvalidInput(f"--app: there is no module {module_name!r} here; run this from its folder") from None
        found: Any = getattr(module, attribute, None)
        found = found() if _takes_nothing(found) else found
    if not isinstance(found, Orchestrator):
        names = ", ".join(each for each, value in vars(module).items() if isinstance(value, Orchestrator))
        hint = f"; {module_name} has: {names}" if names else ""
        raise InvalidInput(
            f"--app: {name} is neither an Orchestrator nor a function, with no arguments, that returns one{hint}"
        )
    return found


def _takes_nothing(function: Any) -> bool:
    try:
        signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _check_same_ledger(orchestrator: Orchestrator, ledger: str, app: str) -> None:
    own = orchestrator.ledger.location
    if ledger != own:
        with closing(open_ledger(ledger, create=False)) as named:
            if own is None or os.path.realpath(own) != os.path.realpath(named.location or ""):
                raise InvalidInput(f"{app} uses {own or 'a ledger of its own'}, not {named.location}")
