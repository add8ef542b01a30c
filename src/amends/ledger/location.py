"""From what a user types to a ledger."""

import os

from amends.errors import LedgerError
from amends.ledger.protocol import Ledger
from amends.ledger.sqlite import SQLiteLedger


def open_ledger(location: str | os.PathLike[str], *, create: bool = True) -> Ledger:
    """Opens a path, a `sqlite:///` URL or a `postgresql://` URL. With `create=False` the ledger must exist."""
    text = os.fspath(location)
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        return SQLiteLedger(text, create=create)
    if scheme.lower() == "sqlite" and rest.startswith("/"):
        return SQLiteLedger(rest[1:], create=create)
    if scheme.lower() in ("postgresql", "postgres"):
        from amends.ledger.postgres import PostgresLedger

        return PostgresLedger(text, create=create)
    raise LedgerError(f"cannot open a {scheme}:// ledger; give a path, sqlite:///path or postgresql://host/database")
