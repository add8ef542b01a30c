"""`amends copy`: from a SQLite file to PostgreSQL."""

from argparse import Namespace
from contextlib import closing

from amends import InvalidInput, SQLiteLedger
from amends.cli.options import Commands
from amends.cli.terminal import aside, counted, progress, say
from amends.ledger.location import is_postgres, open_ledger
from amends.report.text import printable


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "copy",
        help="copy a SQLite ledger to PostgreSQL",
        description="Copy a SQLite ledger to PostgreSQL: every run with its hash chain, every pruned id and every key."
        " Stop whatever uses the file first. The file is not changed, and it is safe to run this again.",
        allow_abbrev=False,
    )
    parser.add_argument("source", metavar="FILE", help="the SQLite ledger")
    parser.add_argument("target", metavar="URL", help="postgresql://user@host/database")
    parser.set_defaults(handler=copy)


def copy(args: Namespace) -> int:
    if is_postgres(args.source) or not is_postgres(args.target):
        raise InvalidInput("copy goes from SQLite to PostgreSQL: amends copy trips.db postgresql://user@host/database")
    from amends.ledger.postgres import PostgresLedger
    from amends.ledger.postgres.copying import copy_ledger

    with (
        closing(open_ledger(args.source, create=False)) as source,
        closing(PostgresLedger(args.target)) as target,
        progress("Copying") as done,
    ):
        assert isinstance(source, SQLiteLedger)
        copied = copy_ledger(source, target, done)

    pruned = f" and {counted(copied.pruned, 'pruned id')}" if copied.pruned else ""
    present = f"; {copied.present:,} already there" if copied.present else ""
    say(printable(f"Copied {counted(copied.runs)}{pruned} to {target.location}{present}."))
    if copied.unfinished:
        unfinished = counted(copied.unfinished, "unfinished run")
        say(printable(f"{args.source} still has {unfinished}. Work on one ledger only, or calls will be made twice."))
    for run_id, why in copied.refused.items():
        aside(printable(f"amends: run {run_id!r} was not copied: {why}"))
    return 1 if copied.refused else 0
