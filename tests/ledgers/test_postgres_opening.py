"""The schema, its format, its permissions, and keeping the password out of sight."""

import gc
import shlex
import subprocess
import sys
import threading
import traceback
from urllib.parse import quote

import pytest

from amends import LedgerError, Orchestrator
from amends.cli import main
from amends.ledger.postgres import PostgresLedger
from support.postgres import PASSWORD
from support.processes import FORKING, PATIENCE, eventually, exit_code, fork


def refusal(url, **options):
    with pytest.raises(LedgerError) as raised:
        PostgresLedger(url, **options)
    return raised.value


def everything_said_by(error):
    context = [repr(error.__context__), repr(error.__cause__)]
    return "".join([*traceback.format_exception(error, limit=0), *context])


def tables(server, schema, database="postgres"):
    query = "SELECT tablename FROM pg_tables WHERE schemaname = %s ORDER BY 1"
    return [name for (name,) in server.execute(query, [schema], database=database)]


@pytest.mark.parametrize("service", ["server", "bouncer"])
def test_sixteen_processes_create_the_schema_at_once(request, world, schema, service):
    url, line, saga = request.getfixturevalue(service).url(schema=schema), FORKING.Barrier(16), world.saga("flight")

    def race():
        line.wait(PATIENCE)
        with Orchestrator(url) as orchestrator:
            orchestrator.run(saga)

    assert [exit_code(child) for child in [fork(race) for _ in range(16)]] == [0] * 16
    with Orchestrator(url) as orchestrator:
        assert orchestrator.verify() == 16


def test_by_default_everything_is_in_the_schema_amends(server, schema):
    server.execute(f"CREATE DATABASE {schema}")
    Orchestrator(server.url(schema)).close()
    assert tables(server, "amends", schema) == ["amends_format", "events", "keys", "runs"]
    assert tables(server, "public", schema) == []


def test_a_reader_creates_nothing(server, schema):
    assert "no amends ledger" in str(refusal(server.url(schema=schema), create=False))
    assert server.execute("SELECT FROM pg_namespace WHERE nspname = %s", [schema]) == []


def test_another_programs_schema_is_refused_untouched(server, schema):
    server.execute(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.runs (id int)")
    assert "another program's" in str(refusal(server.url(schema=schema)))
    assert tables(server, schema) == ["runs"]


def test_a_newer_format_is_refused(server, schema):
    PostgresLedger(server.url(schema=schema)).close()
    server.execute(f"UPDATE {schema}.amends_format SET version = version + 1")
    assert "upgrade amends" in str(refusal(server.url(schema=schema)))


def test_a_database_that_cannot_hold_all_text_is_refused(server, schema):
    server.execute(f"CREATE DATABASE {schema} TEMPLATE template0 ENCODING 'LATIN1'")
    assert "LATIN1" in str(refusal(server.url(schema)))


def test_a_role_needs_no_more_than_the_documented_grants(server, world, schema):
    owner, user = (server.url(user=f"{schema}_{role}", schema=schema) for role in ("owner", "user"))
    for role in ("owner", "user"):
        server.execute(f"CREATE ROLE {schema}_{role} LOGIN PASSWORD '{PASSWORD}'")
    assert "permission denied" in str(refusal(owner))
    server.execute(f"CREATE SCHEMA {schema} AUTHORIZATION {schema}_owner")
    PostgresLedger(owner).close()
    assert "permission denied" in str(refusal(user))

    server.execute(f"GRANT USAGE ON SCHEMA {schema} TO {schema}_user")
    server.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {schema}_user")
    with Orchestrator(user) as orchestrator:
        assert orchestrator.runs() == []
        with pytest.raises(LedgerError, match="permission denied"):
            orchestrator.run(world.saga("flight"))
        assert world.calls == []
        server.execute(f"GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}_user")
        assert orchestrator.run(world.saga("flight")).status == "completed"


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://{role}:{password}@{place}?schema={role}",
        " POSTGRES://{role}:{password}@{place}?schema={role}\n",
        "postgresql+psycopg://{role}:{password}@{place}?schema={role}",
        "postgresql://{role}@{place}?password={password}&schema={role}",
        "postgresql://{role}@{place}?schema={role}&pass%77ord={password}&sslpassword={password}",
    ],
)
def test_a_reports_commands_work_and_hold_no_password(server, world, schema, form, monkeypatch, capsys):
    password, place = "s3cr3t @:/?&%#é", f"127.0.0.1:{server.port}/postgres"
    server.execute(f"CREATE ROLE {schema} SUPERUSER LOGIN PASSWORD '{password}'")
    url = form.format(role=schema, password=quote(password, safe=""), place=place)
    with Orchestrator(url) as orchestrator:
        report = orchestrator.run(world.saga("flight", flight={"approval": True}))
        assert orchestrator.ledger.location == f"postgresql://{schema}@{place}?schema={schema}"
        assert "s3cr3t" not in f"{report} {report.model_dump_json()}"

        monkeypatch.setenv("PGPASSWORD", password)
        assert main([*shlex.split(report.todo[0].commands["approve"])[1:], "--by", "ops"]) == 0
        assert main(["runs", "--ledger", url]) == 0
        assert [report.status for report in orchestrator.recover()] == ["completed"]
    assert "s3cr3t" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("postgresql://amends:s3cr3t@{place}/postgres", "password authentication failed"),
        ("postgresql://amends:{password}@{place}/missing", '"missing" does not exist'),
        ("postgresql://amends:s3cr3t@s3cr3t@{place}/postgres", "percent-encode"),
        ("postgresql://amends:s3cr3t/s3cr3t@{place}/postgres", "percent-encode"),
        ("postgresql://amends:s3cr3t%zz@{place}/postgres", "percent-encode"),
        ("postgresql://amends:s3cr3t%ff@{place}/postgres", "percent-encode"),
        ("postgresql://amends:s3cr3t\0@{place}/postgres", "malformed"),
        ("postgresql://{place},amends:s3cr3t/postgres", "malformed"),
        ("postgresql://{place}?user=amends&password=s3cr3t@s3cr3t", "password authentication failed"),
        ("postgresql://{place}/postgres?password=s3cr3t&s3cr3t", "percent-encode"),
        ("postgresql://amends:s3cr3t@{place}/postgres?colour=blue", "parameter"),
        ("postgresql://amends:s3cr3t@{place}/postgres?schema=a;b", "schema"),
    ],
)
def test_an_error_names_its_cause_and_no_password(server, form, cause):
    error = refusal(form.format(place=f"127.0.0.1:{server.port}", password=PASSWORD))
    assert cause in str(error)
    assert "s3cr3t" not in everything_said_by(error)
    assert PASSWORD not in everything_said_by(error)


def test_a_closed_or_dropped_ledger_leaves_no_connection_or_thread(server, schema):
    url, threads = server.url(schema=schema, application_name=schema), set(threading.enumerate())
    closed, dropped = PostgresLedger(url), PostgresLedger(url)
    assert closed.runs() == dropped.runs() == []
    closed.watch(lambda: None)
    closed.close()
    del dropped
    gc.collect()

    eventually(lambda: not server.execute("SELECT FROM pg_stat_activity WHERE application_name = %s", [schema]))
    eventually(lambda: set(threading.enumerate()) <= threads)
    with pytest.raises(LedgerError, match="closed"):
        closed.runs()


def test_a_program_that_forks_and_never_closes_exits_quietly(server, schema):
    program = """
import os, sys
from amends import Orchestrator
orchestrator = Orchestrator(sys.argv[1])
orchestrator.runs()
if os.fork():
    assert os.wait()[1] == 0
print(orchestrator.runs())
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program, server.url(schema=schema)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n[]\n", "")
