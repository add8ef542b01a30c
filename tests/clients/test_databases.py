"""psycopg, alone and under SQLAlchemy."""

from contextlib import closing

import pytest
from ledgers.proxy import Proxy

from support.ledgers import WITH_SERVERS

from .outcomes import outcome, read

psycopg = pytest.importorskip("psycopg", reason="these need psycopg: pip install '.[dev]'")
needs_server = pytest.mark.skipif(not WITH_SERVERS, reason="this needs PostgreSQL; set AMENDS_TEST_SERVERS=1")


def with_psycopg(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


def with_sqlalchemy(url, statement):
    sqlalchemy = pytest.importorskip("sqlalchemy", reason="this needs SQLAlchemy: pip install '.[dev]'")
    url = url.replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(statement)


@pytest.fixture(params=[with_psycopg, with_sqlalchemy])
def execute(request):
    return request.param


@pytest.fixture
def table(server, schema):
    server.execute(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.orders_made (id int PRIMARY KEY)")
    return f"{schema}.orders_made"


@needs_server
def test_a_lost_reply_is_unknown_whatever_the_step_says(server, table, execute):
    with closing(Proxy(server)) as proxy:
        proxy.strike("orders", "reply lost")
        assert outcome(lambda: execute(proxy.url(), f"INSERT INTO {table}(id) VALUES (1)")) == "unknown"
    with server.connect() as connection:
        assert connection.execute(f"SELECT id FROM {table}").fetchall() == [(1,)]


@needs_server
def test_a_session_that_the_server_ends_is_unknown(server, execute):
    assert outcome(lambda: execute(server.url(), "SELECT pg_terminate_backend(pg_backend_pid())")) == "unknown"


@needs_server
def test_a_statement_that_the_server_refuses_or_rolls_back_is_a_failure(server, table, execute):
    twice = f"INSERT INTO {table} VALUES (1), (1)"
    assert outcome(lambda: execute(server.url(), twice)) == "failed"
    assert read(lambda: execute(server.url(), twice)) == ("failed", 1)
    slow = "SET statement_timeout = 10; SELECT pg_sleep(60)"
    assert outcome(lambda: execute(server.url(), slow)) == "failed"
    assert read(lambda: execute(server.url(), slow)) == ("failed", 2)


def test_a_refused_connection_is_a_failure(execute, closed_port):
    url = f"postgresql://nobody@127.0.0.1:{closed_port}/shop"
    assert outcome(lambda: execute(url, "SELECT 1")) == "failed"
    assert read(lambda: execute(url, "SELECT 1")) == ("failed", 2)
