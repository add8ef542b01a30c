"""Splits a `postgresql://` URL into connection parameters and a location that is safe to show."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from amends.errors import LedgerError

# This reads a URL as libpq does: the user part ends at the first @, if no / comes before. "+driver" is SQLAlchemy's.
_URL = re.compile(
    r"postgres(?:ql)?(?:\+\w+)?://"
    r"(?:(?P<user>[^:@/?]*)(?P<password>:(?![^@/]*\?\w+=)[^@/]*)?@)?"
    r"(?P<place>[^@?]*)"
    r"(?:\?(?P<query>.*))?",
    re.IGNORECASE,
)
_SECRET = re.compile(r"password|secret|scram_\w+_key")
_MALFORMED = (
    "the PostgreSQL URL is malformed, or has a parameter that libpq does not know. It is not shown, as it may hold a"
    " password. Write postgresql://user:password@host:port/database, and percent-encode any @ / ? & % or space in a"
    " name or password"
)
_DEFAULTS = {
    "fallback_application_name": "amends",
    "connect_timeout": "10",
    "keepalives_idle": "30",  # This keeps a firewall from forgetting an idle connection.
}


@dataclass(frozen=True)
class Address:
    location: str  # This is the URL without its secrets.
    schema: str
    parameters: dict[str, Any] = field(repr=False)


def parse(url: str) -> Address:
    """Parses a URL. A mistyped one can have its password anywhere, so no error quotes any of it."""
    parts = _URL.fullmatch(url.strip())
    if parts is None or not url.strip().isprintable():
        raise LedgerError(_MALFORMED)
    pairs = [(unquote(pair.partition("=")[0]), pair) for pair in (parts["query"] or "").split("&") if pair]

    def spell(password: str, kept: list[str]) -> str:
        user = "" if parts["user"] is None else f"{parts['user']}{password}@"
        query = "&".join(kept).replace("@", "%40")
        return f"postgresql://{user}{parts['place']}{'?' if query else ''}{query}"

    parameters = None
    with suppress(ProgrammingError, UnicodeError):  # libpq's message quotes the URL, so it is not even chained.
        parameters = conninfo_to_dict(spell(parts["password"] or "", [pair for key, pair in pairs if key != "schema"]))
    if parameters is None or not re.fullmatch(r"[\d,]*", str(parameters.get("port", ""))):
        raise LedgerError(_MALFORMED)

    schema = unquote(dict(pairs).get("schema", "schema=amends").partition("=")[2])
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema):
        raise LedgerError("the schema in a PostgreSQL URL must be a name of up to 63 small letters, digits and _")
    # Of several hosts libpq takes the first that answers, even a standby. A lone standby can still serve a reader.
    hosts = [parameters.get(name, os.environ.get(f"PG{name.upper()}", "")) for name in ("host", "hostaddr")]
    if "," in f"{hosts[0]}{hosts[1]}" and "PGTARGETSESSIONATTRS" not in os.environ:
        parameters.setdefault("target_session_attrs", "read-write")
    location = spell("", [pair for key, pair in pairs if not _SECRET.search(key)])
    return Address(location, schema, {**_DEFAULTS, **parameters, "client_encoding": "UTF8"})
