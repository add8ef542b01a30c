"""Opening the schema: whose it is, its format, and creating it."""

from importlib.resources import files
from zlib import crc32

from amends.core.events import FORMAT_VERSION
from amends.errors import LedgerError
from amends.ledger.postgres.address import Address
from amends.ledger.postgres.database import Connection
from amends.ledger.protocol import new_identity

_LOCKS = 0x616D6E64  # "amnd": our range of advisory locks
# A function's plans outlive its tables' first, empty days, when a scan looks cheapest. That penalty would set off JIT.
_PLANNING = "SET enable_seqscan = off SET jit = off"
_TABLES = "SELECT relname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE nspname = $1"

# Sent as one message, so that the server never waits for a client while it holds the lock.
_CREATE = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock({locks}, {lock});
DO $create$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{name}') THEN
        CREATE SCHEMA "{name}";
    END IF;
    IF NOT EXISTS ({tables}) THEN
        {definitions}
        PERFORM "{name}".make_durable();
    END IF;
END $create$;
COMMIT;
"""


def prepare(connection: Connection, address: Address, create: bool) -> str:
    """Makes a missing or empty schema a ledger. Any other schema that is not one is refused before any write."""
    name, ledger = address.schema, f"the ledger {address.location}"
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise LedgerError(f"{ledger} is in a {encoding} database, which cannot hold all text; use a UTF8 one")
    if not (tables := _tables(connection, name)):
        if not create:
            raise LedgerError(f"cannot open {ledger}: the database has no amends ledger in the schema {name!r}")
        connection.execute(_creation(name))
        tables = _tables(connection, name)
    if "amends_format" not in tables:
        raise LedgerError(f"cannot open {ledger}: the schema {name!r} is another program's; name one with ?schema=")
    [(version,)] = connection.execute(f'SELECT max(version) FROM "{name}".amends_format')
    if version is None:
        raise LedgerError(f"{ledger} has lost its format number; restore it from a backup")
    if version > FORMAT_VERSION:
        raise LedgerError(f"{ledger} has format {version}, newer than {FORMAT_VERSION}; upgrade amends")
    [(identity,)] = connection.execute(f'SELECT identity FROM "{name}".amends_format')
    return str(identity)


def _tables(connection: Connection, name: str) -> set[str]:
    return {table for (table,) in connection.execute(_TABLES, [name])}


def _creation(name: str) -> str:
    template = files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
    return _CREATE.format(
        locks=_LOCKS,
        lock=-1 - crc32(name.encode()) % 2**31,  # the locks on keys are not negative
        name=name,
        tables=_TABLES.replace("$1", f"'{name}'"),
        definitions=template.format(
            schema=f'"{name}"',
            channel=name,
            version=FORMAT_VERSION,
            locks=_LOCKS,
            planning=_PLANNING,
            identity=new_identity(),
        ),
    )
