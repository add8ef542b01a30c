"""Opens the ledger that a path or a URL names."""

import os
import re

from amends.errors import LedgerError
from amends.ledger.protocol import Ledger
from amends.ledger.sqlite import SQLiteLedger

_URL = re.compile(r"\s*([a-z][\w+.-]*)://(.*)", re.IGNORECASE | re.DOTALL)
# If text that matches this were taken for a path, it could make a file that is named after a password.
_MEANT_FOR_A_SERVER = re.compile(r"://|^\W*postgres(ql)?(\+\w+)?:|(^|\s)(host|dbname|password)\s*=", re.IGNORECASE)
_CHOICES = "give a path, sqlite:///path or postgresql://host/database"


def is_postgres(location: str) -> bool:
    return bool(re.match(r"\s*postgres(ql)?(\+\w+)?://", location, re.IGNORECASE))


def without_passwords(message: str) -> str:
    """Masks the passwords in a message, which may quote a URL that was typed in the wrong place."""
    message = re.sub(r"(password=)[^&\s]*", r"\1***", message)
    return re.sub(r"(://[^\s:/@]*:)\S{0,1000}@", r"\1***@", message)


def open_ledger(location: str | os.PathLike[str], *, create: bool = True) -> Ledger:
    """Opens a path, a `sqlite:///` URL or a `postgresql://` URL. With `create=False` the ledger must exist."""
    text = os.fspath(location)
    if is_postgres(text):
        from amends.ledger.postgres import PostgresLedger

        return PostgresLedger(text, create=create)
    if url := _URL.fullmatch(text):
        scheme, rest = url.groups()
        if scheme.lower() != "sqlite" or not rest.startswith("/"):
            raise LedgerError(f"cannot open a {scheme}:// ledger; {_CHOICES}")
        if re.search(r"\?\w+=", rest):  # Parameters would become part of the file's name, and so start a second ledger.
            raise LedgerError("a sqlite:/// URL takes no parameters; leave out the ? and what follows it")
        return SQLiteLedger(rest[1:], create=create)
    if _MEANT_FOR_A_SERVER.search(text):
        raise LedgerError(f"the ledger looks like a mistyped URL or a connection string; {_CHOICES}")
    return SQLiteLedger(text, create=create)
