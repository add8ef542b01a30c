"""One PostgreSQL server for each test process, and a new schema for each test."""

import functools
import os
import threading

import pytest

from support.postgres import pgbouncer, postgres

__all__ = ["bouncer", "postgres_on_the_fake_clock", "schema", "server", "set_server_clock"]

# In this database, clock_timestamp() finds ours before the server's own.
_FAKE_CLOCK = """
CREATE SCHEMA fake;
CREATE TABLE fake.clock AS SELECT 0::float8 AS now;
CREATE FUNCTION fake.clock_timestamp() RETURNS timestamptz LANGUAGE sql AS 'SELECT to_timestamp(now) FROM fake.clock';
ALTER DATABASE fake_clock SET search_path = fake, pg_catalog;
"""


@pytest.fixture(scope="session")
def server():
    with postgres(fsync="off", max_connections=400, autovacuum="off") as server:
        yield server


@pytest.fixture(scope="session")
def bouncer(server):
    with pgbouncer(server) as bouncer:
        yield bouncer


@pytest.fixture
def schema():
    """The name of a schema that does not exist yet."""
    return f"test_{os.urandom(8).hex()}"


@pytest.fixture(scope="session")
def set_server_clock(server):
    server.execute("CREATE DATABASE fake_clock")
    server.execute(_FAKE_CLOCK, database="fake_clock")
    connection_of = functools.cache(lambda process: server.connect("fake_clock"))
    yield lambda now: connection_of(os.getpid()).execute("UPDATE fake.clock SET now = %s", [now])
    connection_of(os.getpid()).close()


@pytest.fixture
def postgres_on_the_fake_clock(server, schema, set_server_clock, clock, monkeypatch):
    """The URL of an empty store. Leases go by the server's clock, so that follows the test's."""
    advance, in_order = clock.advance, threading.Lock()

    def advance_both(by):
        with in_order:
            advance(by)
            set_server_clock(clock.now())

    set_server_clock(clock.now())
    monkeypatch.setattr(clock, "advance", advance_both)
    return server.url("fake_clock", schema=schema)
