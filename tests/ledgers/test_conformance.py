"""The conformance suite, on every ledger that ships."""

import pytest

from amends import MemoryLedger, SQLiteLedger
from amends.ledger import location
from amends.testing.conformance import LedgerConformance
from support.ledgers import WITH_SERVERS


class TestMemory(LedgerConformance):
    @pytest.fixture
    def open_ledger(self):
        ledger = MemoryLedger()
        return lambda: ledger


class TestSQLite(LedgerConformance):
    @pytest.fixture
    def open_ledger(self, tmp_path):
        return lambda: SQLiteLedger(tmp_path / "ledger.db")


@pytest.fixture(scope="session")
def odd_databases(server):
    server.execute("CREATE DATABASE odd TEMPLATE template0 ENCODING 'SQL_ASCII'")
    for setting in ("default_transaction_isolation = serializable", "extra_float_digits = -3", "search_path = ''"):
        server.execute(f"ALTER DATABASE odd SET {setting}")
    server.execute("CREATE DATABASE english TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")


@pytest.mark.skipif(not WITH_SERVERS, reason="needs PostgreSQL and PgBouncer: install them, then run `make test-all`")
def test_the_postgres_tests_have_their_servers(bouncer):
    assert bouncer.execute("SELECT 1") == [(1,)]


class TestPostgres(LedgerConformance):
    __test__ = WITH_SERVERS

    @pytest.fixture(params=["postgres", "behind PgBouncer", "odd", "english"])
    def open_ledger(self, request, server, bouncer, odd_databases, schema):
        service, database = (bouncer, "postgres") if "PgBouncer" in request.param else (server, request.param)
        return lambda: location.open_ledger(service.url(database, schema=schema))
