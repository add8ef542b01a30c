"""What happens to a SQLite ledger's files while it is open: reads, copies, deletions, and other processes."""

import fcntl
import gc
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from amends import LedgerError, Orchestrator, SQLiteLedger
from amends.ledger.protocol import Record, Rejected, Summary, Write
from support.app import RUN
from support.world import Fault

needs_descriptor_locks = pytest.mark.skipif(not hasattr(fcntl, "F_OFD_SETLK"), reason="this system has no OFD locks")


@pytest.fixture
def ledger(tmp_path):
    (tmp_path / "data").mkdir()
    return str(tmp_path / "data" / "ledger.db")


def in_another_process(ledger, code):
    """Not a fork, since a ledger closes its connections for one. The code has the ledger open as `ledger`."""
    program = f"import sys, amends; ledger = amends.SQLiteLedger(sys.argv[1], timeout=0.05); {code}; ledger.close()"
    done = subprocess.run([sys.executable, "-c", program, ledger], capture_output=True, text=True, timeout=60)
    return done.stdout.strip() or done.stderr.strip().rpartition("\n")[2]


def read_every_file(ledger):
    for path in Path(ledger).parent.iterdir():
        path.read_bytes()


def first_write(run_id, size=1):
    return Write(Summary(run_id, "trip", "running", 1, "head", 1.0, 1.0), [Record(f'"{"x" * size}"', "hash")])


@needs_descriptor_locks
def test_after_the_application_reads_the_files_every_process_still_sees_every_commit(app, boot, world, ledger):
    app.play(world.saga("flight"), run_id="first")
    boot().close()
    read_every_file(ledger)
    assert in_another_process(ledger, "print(len(ledger.runs()))") == "1"

    app.play(saga := world.saga("hotel", hotel={"approval": True}))
    approve = "desk = amends.Orchestrator(ledger); print(desk.approve(desk.approvals()[0].id, by='finance').run_id)"
    assert in_another_process(ledger, approve) == RUN
    app.play(saga)
    app.close()
    assert ([report.status for report in boot().runs()], world.effects) == (["completed"] * 2, "+flight +hotel")


def test_reading_the_files_in_the_middle_of_a_write_lets_no_other_process_write(ledger):
    answers = []

    class ReadsTheFiles(str):
        def __conform__(self, protocol):  # sqlite3 calls this as it binds the key, within the transaction
            if not answers:
                read_every_file(ledger)
                answers.append(in_another_process(ledger, "print(ledger.claim('a', 'other', 30, 0))"))
            return str(self)

    with closing(SQLiteLedger(ledger)) as store:
        store.write([first_write("a")], 0)
        assert store.write([first_write("b")._replace(claims=[("charge", ReadsTheFiles("key"))])], 0) == [None]
        assert "database is locked" in answers[0]
        assert in_another_process(ledger, "print(ledger.claim('a', 'other', 30, 0))") == "True"


def test_no_write_begins_while_a_commit_and_its_checkpoint_are_under_way(ledger):
    """SQLite's own lock is free during a checkpoint, which is how versions before 3.51.3 can lose a write."""
    with closing(SQLiteLedger(ledger, timeout=0.02)) as store, open(f"{ledger}-wal", "rb") as wal:
        fcntl.flock(wal, fcntl.LOCK_EX | fcntl.LOCK_NB)  # as another process does until its commit has returned
        summary = first_write("a").summary
        for change in (
            lambda: store.write([first_write("a")], 0),
            lambda: store.claim("a", "me", 30, 0),
            lambda: store.renew([("a", "me")], 30, 0),
            lambda: store.prune([summary]),
        ):
            with pytest.raises(LedgerError, match="locked"):
                change()
        assert store.runs() == []
        fcntl.flock(wal, fcntl.LOCK_UN)
        assert store.write([first_write("a")], 0) == [None]


def replace_with_a_copy(path):
    os.replace(shutil.copy(path, f"{path}.copy"), path)


HARM = {
    "deleted": os.remove,
    "moved": lambda path: os.rename(path, f"{path}.old"),
    "replaced": replace_with_a_copy,
    "cut short": lambda path: os.truncate(path, 0),
}


@pytest.mark.parametrize(
    ("suffix", "how"),
    [(suffix, how) for suffix in ("", "-wal", "-shm") for how in HARM if (suffix, how) != ("-shm", "cut short")],
)
@pytest.mark.parametrize("quiet_for", [0, 0.06], ids=["just opened", "long open"])
def test_no_call_is_made_once_a_file_is_not_the_one_that_a_restart_would_find(
    app, world, ledger, suffix, how, quiet_for
):
    world.script("flight", Fault(then=lambda: time.sleep(quiet_for)))
    world.script("hotel", Fault(then=lambda: HARM[how](ledger + suffix)))
    with pytest.raises(LedgerError, match=f"ledger.db{suffix} was .*{how}"):
        app.play(world.saga("flight hotel car"))
    with pytest.raises(LedgerError):
        app.run(world.saga("car"))
    assert world.calls == ["flight", "hotel"]


def test_no_call_is_made_once_the_folder_is_moved(app, world, ledger, tmp_path):
    os.rename(tmp_path / "data", tmp_path / "old")
    with pytest.raises(LedgerError, match="deleted or moved"):
        app.play(world.saga("flight"))
    assert (world.calls, list(tmp_path.iterdir())) == ([], [tmp_path / "old"])


def test_the_commits_in_a_deleted_wal_are_saved_as_soon_as_that_is_noticed(app, world, ledger, tmp_path):
    app.play(world.saga("flight"))
    os.remove(f"{ledger}-wal")
    with pytest.raises(LedgerError, match="deleted"):
        app.runs()
    assert "LedgerError" in in_another_process(ledger, f"print(ledger.claim({RUN!r}, 'other', 30, 0))")
    with Orchestrator(shutil.copy(ledger, tmp_path / "after a kill.db")) as restarted:
        assert restarted.report(RUN).status == "completed"


def test_upkeep_by_another_program_is_not_taken_for_harm(app, world, ledger, tmp_path):
    saga = world.saga("flight")
    with closing(sqlite3.connect(ledger, isolation_level=None)) as db:
        db.executescript("CREATE TABLE ballast AS SELECT zeroblob(500000); PRAGMA wal_checkpoint")
        for upkeep in ("DROP TABLE ballast; VACUUM", "PRAGMA wal_checkpoint", "PRAGMA wal_checkpoint(TRUNCATE)", ""):
            assert app.run(saga).status == "completed"
            db.executescript(upkeep)
            os.utime(ledger)
        with closing(sqlite3.connect(tmp_path / "backup.db")) as backup:
            db.backup(backup)

    with Orchestrator(tmp_path / "backup.db") as restored, Orchestrator(tmp_path / "new.db") as new:
        assert restored.verify() == 4
        assert restored.ledger.identity == app.orchestrator.ledger.identity != new.ledger.identity


def test_a_closed_or_dropped_ledger_leaves_no_descriptor(ledger):
    gc.collect()
    before = set(os.listdir("/dev/fd"))
    closed, dropped = SQLiteLedger(ledger), SQLiteLedger(ledger)
    assert closed.write([first_write("a")], 0) == dropped.write([first_write("b")], 0) == [None]
    closed.close()
    del dropped
    gc.collect()
    assert set(os.listdir("/dev/fd")) <= before


def test_a_large_batch_with_a_few_rejections_stores_all_the_rest(ledger):
    with closing(SQLiteLedger(ledger)) as store:
        store.write([first_write("7"), first_write("140")], 0)
        answers = store.write([first_write(str(number), 3000) for number in range(200)], 0)
        assert answers == [Rejected() if number in (7, 140) else None for number in range(200)]
        sizes = [len(store.read(str(number)).records[0].body) for number in range(200)]
        assert sizes == [3 if answer else 3002 for answer in answers]
