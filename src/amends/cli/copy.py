"""The command that copies a SQLite ledger to PostgreSQL."""

from contextlib import closing

import click

from amends import InvalidInput, SQLiteLedger
from amends.adapters import printable
from amends.adapters.commands import is_postgres, open_ledger
from amends.cli.terminal import counted, print_notice, print_text, progress


@click.command()
@click.argument("file")
@click.argument("url")
def copy(file: str, url: str) -> int:
    """Copy a SQLite ledger to PostgreSQL. URL is postgresql://user@host/database.

    It copies every run with its hash chain, every pruned id and every key. Stop whatever uses the file first.
    Its runs stay in the file as they are, and it is safe to run this again.
    """
    if is_postgres(file) or not is_postgres(url):
        raise InvalidInput("copy goes from SQLite to PostgreSQL: amends copy trips.db postgresql://user@host/database")
    from amends.adapters.postgres import copy_ledger
    from amends.ledger.postgres import PostgresLedger

    with (
        closing(open_ledger(file, create=False)) as source,
        closing(PostgresLedger(url)) as target,
        progress("Copying") as done,
    ):
        assert isinstance(source, SQLiteLedger)
        copied = copy_ledger(source, target, done)

    pruned = f" and {counted(copied.pruned, 'pruned id')}" if copied.pruned else ""
    present = f"; {copied.present:,} already there" if copied.present else ""
    print_text(printable(f"Copied {counted(copied.runs)}{pruned} to {target.location}{present}."))
    if copied.unfinished:
        unfinished = counted(copied.unfinished, "unfinished run")
        print_text(printable(f"{file} still has {unfinished}. Work on one ledger only, or calls will be made twice."))
    for run_id, why in copied.refused.items():
        print_notice(printable(f"amends: run {run_id!r} was not copied: {why}"))
    return 1 if copied.refused else 0
