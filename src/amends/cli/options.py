"""What the commands share: their common options, and the orchestrator that those name."""

import argparse
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeAlias

from amends import InvalidInput, LedgerError, Orchestrator, Report
from amends.cli.terminal import complain
from amends.definition.options import is_plain_text
from amends.ledger.location import open_ledger

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Handler = Callable[[Orchestrator, argparse.Namespace], int | None]
APP = "MODULE:ORCHESTRATOR"
WHEN = "an age (30m, 12h, 90d), or a date or time (2027-03-01, 2027-03-01T14:30; UTC unless it has an offset)"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_PAGE = 500


def add_command(
    commands: Commands, name: str, handler: Handler, help: str, *, json: bool = False, needs_app: bool = False
) -> argparse.ArgumentParser:
    """A command that works on one ledger."""
    parser = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.", allow_abbrev=False)
    parser.add_argument("--ledger", help="a path or URL (default: $AMENDS_LEDGER)")
    parser.add_argument(
        "--app",
        metavar=APP,
        required=needs_app,
        help="your Orchestrator, or a function that returns it; its own ledger and audit key are used",
    )
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(handler=partial(_handle, handler), literals=1)
    return parser


def add_filters(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--saga", metavar="NAME", type=_name, help="only runs of this saga")
    parser.add_argument("--since", metavar="WHEN", type=moment, help=f"only runs begun since then: {WHEN}")


def _name(text: str) -> str:
    if not is_plain_text(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not valid text")
    return text


def moment(text: str) -> datetime:
    text = text.strip()
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhdw])", text.lower()):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: float(age[1])})
        given = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not {WHEN}") from None


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,17}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def keyword(text: str) -> str:
    """A status or a decision, however it was typed."""
    return re.sub(r"[- ]", "_", text.strip().lower())


def is_unreadable(report: Report) -> bool:
    return any(todo.reason in ("corrupt", "unreadable") for todo in report.todo)


def is_sound(orchestrator: Orchestrator, run_id: str) -> bool:
    """If it is not, this says why."""
    try:
        orchestrator.verify(run_id)
    except LedgerError as error:
        complain(error)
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
    """Reads a page at a time, and says why the first run that cannot be read is so."""
    warned = False
    while reports := orchestrator.runs(status=status, saga=saga, since=since, limit=min(page, _PAGE), before=before):
        for report in reports:
            if not warned and is_unreadable(report):
                warned = not is_sound(orchestrator, report.run_id)
            yield report
        before = reports[-1].run_id


def _handle(handler: Handler, args: argparse.Namespace) -> int:
    if args.app is not None:
        with _load_app(args.app) as orchestrator:
            if args.ledger is not None:
                _check_same_ledger(orchestrator, args)
            return handler(orchestrator, args) or 0
    location = os.environ.get("AMENDS_LEDGER") if args.ledger is None else args.ledger
    if not location:
        raise InvalidInput(f"name a ledger: give --ledger PATH or --app {APP}, or set AMENDS_LEDGER")
    with (
        closing(open_ledger(location, create=False)) as ledger,
        Orchestrator(ledger, audit_key=os.fsencode(os.environ.get("AMENDS_AUDIT_KEY", "")) or None) as orchestrator,
    ):
        return handler(orchestrator, args) or 0


def _load_app(name: str) -> Orchestrator:
    """An error in the application's own code keeps its traceback."""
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
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _check_same_ledger(orchestrator: Orchestrator, args: argparse.Namespace) -> None:
    own = orchestrator.ledger.location
    if args.ledger != own:
        with closing(open_ledger(args.ledger, create=False)) as named:
            if own is None or os.path.realpath(own) != os.path.realpath(named.location or ""):
                raise InvalidInput(f"{args.app} uses {own or 'a ledger of its own'}, not {named.location}")
