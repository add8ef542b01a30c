"""Bringing a PostgreSQL ledger from format 1: kills, races, roles, and processes of the old release."""

import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest
from fixtures.agency import Agency
from fixtures.stores import restore
from fixtures.write import FOLDER
from test_format_fixture import finish_every_run, open_later

from amends import LedgerError
from amends.cli import main
from amends.ledger.postgres import PostgresLedger
from support.postgres import PASSWORD
from support.processes import PATIENCE, eventually, in_thread

NAME = "format-1-postgres"
OLD_CALLS = [
    "write('new', 'trip', 'running', 1, 'head', 1, 1, 0, false, false, NULL, 0, '[[\"{}\", \"hash\"]]', NULL, false)",
    "write_all('[]', '[]', false)",
    "claim('saga-started', 'old', 30, NULL, false)",
    "renew('[]', 30)",
    "prune('[]', false)",
    "adopt('[]', '[]')",
    "clock()",  # which every read calls
]
WAITING = "FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = %s"


def connect(url):
    return psycopg.connect(url, autocommit=True)


def identity_of(url):
    with closing(PostgresLedger(url)) as ledger:
        return ledger.identity


@pytest.mark.parametrize("name", [NAME, f"{NAME}-keyed"])
def test_a_migration_that_is_killed_changes_nothing_and_the_runs_are_finished_later(name, server, request, tmp_path):
    with connect(url := restore(name, request)) as other:
        other.execute("BEGIN; LOCK amends.events")  # the migration reads this once it has dropped the old functions
        opening = in_thread(PostgresLedger, url)
        eventually(lambda: server.execute(f"SELECT pg_terminate_backend(pid) {WAITING}", [other.info.dbname]))
        with pytest.raises(LedgerError, match="terminat"):
            opening.result(PATIENCE)
        other.execute("ROLLBACK")
        assert other.execute("SELECT * FROM amends.amends_format").fetchall() == [(1,)]
        assert other.execute("SELECT amends.prune('[]', false)").fetchall() == [(0,)]

    agency = Agency(shutil.copy(FOLDER / f"{name}.jsonl", tmp_path / "journal"))
    with open_later(agency, url, name) as orchestrator:
        finish_every_run(orchestrator, agency)


def test_processes_that_migrate_at_once_agree_on_the_identity_with_a_restored_backup(request):
    url = restore(NAME, request)
    identities = {each.result(PATIENCE) for each in [in_thread(identity_of, url) for _ in range(6)]}
    assert identities == {identity_of(restore(NAME, request))} != {identity_of(restore(f"{NAME}-keyed", request))}


def test_a_process_of_format_1_that_has_the_ledger_open_can_write_no_more(request):
    with connect(url := restore(NAME, request)) as old:
        for call in OLD_CALLS:
            old.execute(f"SELECT amends.{call}", prepare=True)
        identity_of(url)
        for call in OLD_CALLS:
            with pytest.raises(psycopg.errors.UndefinedFunction):
                old.execute(f"SELECT amends.{call}", prepare=True)
        assert old.execute("SELECT max(version) FROM amends.amends_format").fetchall() == [(2,)]


def test_only_the_owner_migrates_and_other_roles_then_need_no_new_grant(server, request, schema, tmp_path):
    with connect(url := restore(NAME, request)) as owner:
        owner.execute(f"CREATE ROLE {schema} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA amends TO {schema}")
        owner.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA amends TO {schema}")
        theirs = server.url(owner.info.dbname, user=schema)
    with pytest.raises(LedgerError, match="as the role that owns its tables"):
        PostgresLedger(theirs)

    assert main(["runs", "--ledger", url]) == 0
    agency = Agency(shutil.copy(FOLDER / f"{NAME}.jsonl", tmp_path / "journal"))
    with open_later(agency, theirs, NAME) as orchestrator:
        finish_every_run(orchestrator, agency)


def test_a_file_of_format_1_is_copied_and_its_runs_are_finished_there(server, request, schema, tmp_path):
    path, url = restore("format-1", request), server.url(schema=schema)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE runs SET lease_until = 0 WHERE owner IS NOT NULL")  # `copy` goes by the real clock
    assert main(["copy", path, url]) == 0
    agency = Agency(shutil.copy(FOLDER / "format-1.jsonl", tmp_path / "journal"))
    with open_later(agency, url, "format-1") as orchestrator:
        finish_every_run(orchestrator, agency)
