"""Bringing a SQLite ledger from format 1: kills, races, and processes of the old release."""

import itertools
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from fixtures.agency import Agency
from fixtures.stores import restore
from fixtures.write import FOLDER
from test_format_fixture import finish_every_run, open_later

from amends import LedgerCorrupt, RunNotFound, SQLiteLedger
from support.processes import FORKING, PATIENCE, die, exit_code, fork

# One statement from each kind of transaction that format 1's code makes.
OLD_STATEMENTS = {
    "write": "SELECT number, seq, owner, lease_until, status, due, notice, asks FROM runs WHERE run_id = 'saga-asking'",
    "append": "INSERT INTO events VALUES (1, '{}', 'hash')",
    "claim": "UPDATE runs SET owner = 'old', lease_until = 1 WHERE run_id = 'saga-started' AND owner IS NULL",
    "renew": "UPDATE runs SET lease_until = 1 WHERE run_id = 'saga-started' AND owner = 'old'",
    "prune": "INSERT INTO pruned VALUES ('saga-completed', 1, 'head')",
}


def query(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        return [*db.iterdump(), *db.execute("PRAGMA user_version")]


def open_and_die_at_statement(path, number):
    """Dies before that statement of the migration's transaction, or just after the last."""
    connect, statements = sqlite3.connect, []

    def count(statement):
        if statements or statement == "BEGIN IMMEDIATE":
            statements.append(statement)
        if len(statements) == number:
            die()

    def traced(*args, **kwargs):
        (db := connect(*args, **kwargs)).set_trace_callback(count)
        db.execute("PRAGMA cache_size = 1")  # so that changed pages reach the disk before the commit
        return db

    sqlite3.connect = traced
    SQLiteLedger(path)
    die()


@pytest.mark.parametrize("name", ["format-1", "format-1-keyed"])
def test_a_migration_that_is_killed_changes_nothing_and_the_runs_are_finished_later(name, request, tmp_path):
    before = dump(path := restore(name, request))
    for number in itertools.count(1):
        assert exit_code(fork(lambda number=number: open_and_die_at_statement(path, number))) == -signal.SIGKILL
        if query(path, "PRAGMA user_version") == [(2,)]:
            break
        assert dump(path) == before
    assert number > 8

    agency = Agency(shutil.copy(FOLDER / f"{name}.jsonl", tmp_path / "journal"))
    with open_later(agency, path, name) as orchestrator:
        finish_every_run(orchestrator, agency)


def test_processes_that_migrate_at_once_agree_on_the_identity_with_a_restored_backup(request):
    path, line = restore("format-1", request), FORKING.Barrier(6)
    with (
        closing(SQLiteLedger(restore("format-1", request))) as backup,
        closing(SQLiteLedger(restore("format-1-keyed", request))) as another,
    ):
        assert backup.identity != another.identity

    def race():
        line.wait(PATIENCE)
        assert SQLiteLedger(path).identity == backup.identity

    assert [exit_code(child) for child in [fork(race) for _ in range(6)]] == [0] * 6


@pytest.mark.parametrize("statement", OLD_STATEMENTS.values(), ids=OLD_STATEMENTS)
def test_a_process_of_format_1_that_has_the_ledger_open_can_write_no_more(request, statement):
    with closing(sqlite3.connect(path := restore("format-1", request))) as old:
        old.execute(statement).fetchall()
        old.rollback()
        SQLiteLedger(path).close()
        with pytest.raises(sqlite3.OperationalError, match="column"):
            old.execute(statement)
        assert old.execute("PRAGMA user_version").fetchall() == [(2,)]  # for which it refuses to open the file


def test_a_migrated_ledger_has_the_tables_and_indexes_of_a_new_one(request, tmp_path):
    layout = """
        SELECT tbl_name, columns.* FROM sqlite_master, pragma_table_info(sqlite_master.name) AS columns
        UNION ALL SELECT name, sql, 0, 0, 0, 0, 0 FROM sqlite_master WHERE type = 'index' ORDER BY 1, 2"""
    for path in (paths := [restore("format-1", request), tmp_path / "new.db"]):
        SQLiteLedger(path).close()
    assert query(paths[0], layout) == query(paths[1], layout)


def test_pruning_a_run_of_both_formats_drops_its_events_and_no_others(request, tmp_path):
    agency = Agency(shutil.copy(FOLDER / "format-1.jsonl", tmp_path / "journal"))
    with open_later(agency, path := restore("format-1", request), "format-1") as orchestrator:
        finish_every_run(orchestrator, agency)
        runs = orchestrator.ledger.runs()
        assert orchestrator.ledger.prune(runs[::2]) == orchestrator.verify() == 10
        assert orchestrator.ledger.prune(runs[1::2]) == 10
        with pytest.raises(RunNotFound, match="pruned"):
            orchestrator.runs(before="pruned")  # format 1 did not keep its place in the listing
    assert query(path, "SELECT count(*) FROM events") == [(0,)]


def test_verify_takes_a_due_time_of_format_1_but_not_an_edit_that_hides_a_run_from_people(request, tmp_path):
    with open_later(Agency(tmp_path / "journal"), path := restore("format-1", request), "format-1") as orchestrator:
        query(path, "UPDATE runs SET due = due + 5 WHERE run_id = 'saga-retrying'")  # as other rules might have it
        assert orchestrator.verify() == 20
        query(path, "UPDATE runs SET status = 'waiting' WHERE run_id = 'saga-undo-failed'")
        with pytest.raises(LedgerCorrupt, match="listed as waiting"):
            orchestrator.verify()
