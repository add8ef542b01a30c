"""Checks that a schema is a ledger of a known format, and creates or migrates it."""

from importlib.resources import files
from zlib import crc32

from psycopg.errors import InsufficientPrivilege, ReadOnlySqlTransaction

from amends.errors import LedgerError
from amends.ledger.postgres.address import Address
from amends.ledger.postgres.database import Connection
from amends.ledger.protocol import new_identity
from amends.ledger.rows import FORMAT

_LOCKS = 0x616D6E64  # This spells "amnd", and is amends's range of advisory locks.
# Scans are turned off, because a function's plans are made while its tables are empty and a scan looks cheapest, and
# are then kept. JIT is turned off, because the penalty on scans would trigger it.
_PLANNING = "SET enable_seqscan = off SET jit = off"
_TABLES = "SELECT relname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE nspname = $1"

# This is sent as one message, so that the server never waits for a client while it holds the lock.
_CHANGE = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock({locks}, {lock});
DO $change$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{name}') THEN
        CREATE SCHEMA "{name}";
    END IF;
    IF {needed} THEN
        {definitions}
        PERFORM "{name}".make_durable_{version}();
    END IF;
END $change$;
COMMIT;
"""


def prepare(connection: Connection, address: Address, create: bool) -> str:
    """Makes a missing or empty schema a ledger, or migrates an old one, and returns the ledger's identity.

    Any other schema is refused before anything is written.
    """
    name, ledger = address.schema, f"the ledger {address.location}"
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise LedgerError(f"{ledger} is in a {encoding} database, which cannot hold all text; use a UTF8 one")
    if not (tables := _tables(connection, name)):
        if not create:
            raise LedgerError(f"cannot open {ledger}: the database has no amends ledger in the schema {name!r}")
        own_tables = _TABLES.replace("$1", f"'{name}'")
        connection.execute(_change(name, "schema.sql", needed=f"NOT EXISTS ({own_tables})"))
        tables = _tables(connection, name)
    if "amends_format" not in tables:
        raise LedgerError(f"cannot open {ledger}: the schema {name!r} is another program's; name one with ?schema=")
    version_query = f'SELECT max(version) FROM "{name}".amends_format'
    [(version,)] = connection.execute(version_query)
    if version is None:
        raise LedgerError(f"{ledger} has lost its format number; restore it from a backup")
    if version > FORMAT:
        raise LedgerError(f"{ledger} has format {version}, newer than {FORMAT}; upgrade amends")
    if version < FORMAT:
        try:
            connection.execute(_change(name, "from_format_1.sql", needed=f"({version_query}) = 1"))
        except (InsufficientPrivilege, ReadOnlySqlTransaction) as error:
            raise LedgerError(
                f"{ledger} has format {version}, and this connection cannot migrate it: {error.diag.message_primary}."
                " Open it once on the primary as the role that owns its tables, for instance with `amends runs`"
            ) from error
    [(identity,)] = connection.execute(f'SELECT identity FROM "{name}".amends_format')
    return str(identity)


def _tables(connection: Connection, name: str) -> set[str]:
    return {table for (table,) in connection.execute(_TABLES, [name])}


def _change(name: str, script: str, needed: str) -> str:
    """Returns a transaction that runs the script and defines the functions, if that is `needed` under the lock."""
    template = "".join(files(__package__).joinpath(each).read_text("utf-8") for each in (script, "functions.sql"))
    definitions = template.format(
        schema=f'"{name}"', channel=name, version=FORMAT, locks=_LOCKS, planning=_PLANNING, identity=new_identity()
    )
    lock = -1 - crc32(name.encode()) % 2**31  # This is negative, and the locks on keys are not.
    return _CHANGE.format(locks=_LOCKS, lock=lock, name=name, version=FORMAT, needed=needed, definitions=definitions)
