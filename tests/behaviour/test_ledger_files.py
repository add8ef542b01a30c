"""The SQLite file: bad paths, permissions, forks and readers."""

import contextlib
import os
import sqlite3
import stat
from pathlib import Path

import pytest

from amends import LedgerError, Orchestrator
from support.app import RUN
from support.ledgers import on_durable_ledgers, on_sqlite
from support.processes import exit_code, fork


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def read_only(path):
    Orchestrator(path).close()
    path.chmod(0o400)


def newer(path):
    Orchestrator(path).close()
    execute(path, "PRAGMA user_version = 99")


BAD = {
    "folder": Path.mkdir,
    "read-only": read_only,
    "not a database": lambda path: path.write_text("Dear diary,\n" * 100),
    "not a database|short": lambda path: path.write_text("\n"),
    "another program": lambda path: execute(path, "CREATE TABLE runs (distance)"),
    "newer": newer,
}


def contents(folder):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.mark.parametrize(("cause", "make"), BAD.items(), ids=BAD)
def test_a_path_that_is_no_usable_ledger_is_refused_and_left_untouched(tmp_path, cause, make):
    make(path := tmp_path / "trips.db")
    before = contents(tmp_path)
    with pytest.raises(LedgerError, match=cause) as caught:
        Orchestrator(path)

    assert str(path) in str(caught.value)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "location",
    [
        "",
        ":memory:",
        "missing/trips.db",
        "mysql://db/trips",
        "sqlite://trips.db",
        "a\0b",
        "new/",
        "sqlite:///a?mode=ro",
    ],
)
def test_a_mistyped_location_is_refused_and_creates_nothing(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LedgerError):
        Orchestrator(location)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("form", [str, Path, "sqlite:///{}".format], ids=["str", "Path", "URL"])
def test_a_ledger_is_named_by_a_path_or_url_and_survives_a_change_of_folder(tmp_path, monkeypatch, world, form):
    name = "my trips 100% 大阪?#.db"
    monkeypatch.chdir(tmp_path)
    with Orchestrator(form(name)) as orchestrator:
        monkeypatch.chdir(tmp_path.parent)
        orchestrator.run(world.saga("flight"), run_id=RUN)

    assert [path.name for path in tmp_path.iterdir()] == [name]
    with Orchestrator(form(tmp_path / name)) as orchestrator:
        assert orchestrator.report(RUN).status == "completed"


@on_sqlite
def test_the_file_is_in_wal_mode_and_only_its_owner_can_read_it(app, world, ledger, tmp_path):
    app.play(world.saga("flight"))

    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 3
    assert execute(ledger, "PRAGMA journal_mode") == [("wal",)]


@on_durable_ledgers
@pytest.mark.parametrize("child_does", ["run", "close"])
def test_a_fork_with_the_ledger_open_harms_neither_side(boot, world, tmp_path, child_does):
    world.keep_on_disk(tmp_path / "world.jsonl")
    saga, app = world.saga("flight", flight={"timeout": 5}), boot()
    app.play(saga, run_id="before")

    def child():
        if child_does == "run":
            app.run(saga, run_id="child")
        app.close()

    assert exit_code(fork(child)) == 0
    app.play(saga, run_id="after")

    (reader := boot()).verify()
    assert len(reader.runs(status="completed")) == len(world.calls) == (3 if child_does == "run" else 2)


@on_sqlite
def test_the_wal_stays_bounded_while_a_reader_holds_a_half_read_listing(boot, world, ledger):
    saga, writer, reader = world.saga("flight"), boot(), boot()
    for _ in range(3):
        writer.run(saga)
    listing = iter(reader.runs())
    next(iter(reader.history(next(listing).run_id)))
    for _ in range(20):
        writer.run(saga, {"item": "x" * 300_000})

    assert os.path.getsize(f"{ledger}-wal") < 6_000_000
    assert len(list(listing)) == 2
