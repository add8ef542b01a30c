"""The conformance suite, on every ledger that ships."""

import json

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


def breaking(change):
    class Broken(MemoryLedger):
        def write(self, writes, now):
            return super().write([change(write, self.read(write.summary.run_id)) for write in writes], now)

    return Broken()


def as_the_owner(write, old):
    return write._replace(summary=write.summary._replace(owner=old.summary.owner)) if old else write


def as_the_next(write, old):
    return write._replace(summary=write.summary._replace(seq=len(write.records) + (old.summary.seq if old else 0)))


BREAKS = {
    "a_lease_runs_out_and_the_former_owner_is_fenced": as_the_owner,
    "a_write_must_follow_the_last_event": as_the_next,
    "a_key_belongs_to_one_run_until_that_run_frees_it": lambda write, old: write._replace(claims=()),
    "a_run_has_one_owner_until_it_lets_go": lambda write, old: write._replace(lease=3600),
    "text_and_times_come_back_exactly": lambda write, old: write._replace(
        records=[record._replace(body=json.dumps(json.loads(record.body))) for record in write.records]
    ),
}


@pytest.mark.parametrize("rule", BREAKS)
def test_the_suite_catches_a_store_that_breaks_a_rule(rule):
    with pytest.raises(AssertionError, match="expected"):
        getattr(LedgerConformance(), f"test_{rule}")(breaking(BREAKS[rule]))


@pytest.fixture(scope="session")
def odd_databases(server):
    server.execute("CREATE DATABASE odd TEMPLATE template0 ENCODING 'SQL_ASCII'")
    for setting in ("default_transaction_isolation = serializable", "extra_float_digits = -3", "search_path = ''"):
        server.execute(f"ALTER DATABASE odd SET {setting}")
    server.execute("CREATE DATABASE english TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")


@pytest.mark.skipif(not WITH_SERVERS, reason="needs PostgreSQL and PgBouncer: install them, then run `make test-all`")
def test_the_postgres_tests_have_their_servers(bouncer):
    assert bouncer.execute("SELECT") == [()]


class TestPostgres(LedgerConformance):
    __test__ = WITH_SERVERS

    @pytest.fixture(params=["postgres", "behind PgBouncer", "odd", "english"])
    def open_ledger(self, request, server, bouncer, odd_databases, schema):
        service, database = (bouncer, "postgres") if "PgBouncer" in request.param else (server, request.param)
        return lambda: location.open_ledger(service.url(database, schema=schema))
