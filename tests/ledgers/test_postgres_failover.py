"""A URL with several hosts: a real primary, and a standby that streams from it."""

import signal
from contextlib import closing

import pytest

from amends import LedgerError, Orchestrator
from amends.ledger.postgres import PostgresLedger
from support.postgres import postgres, standby_of
from support.processes import PATIENCE, eventually, in_thread
from support.world import Fault


@pytest.fixture
def primary():
    with postgres(fsync="off") as server:
        yield server


@pytest.fixture
def standby(primary):
    with standby_of(primary) as server:
        yield server


def url_of(first, second):
    return first.url().replace(f":{first.port}/", f":{first.port},127.0.0.1:{second.port}/")


def catch_up(standby, primary):
    [(written,)] = primary.execute("SELECT pg_current_wal_lsn()::text")
    eventually(lambda: standby.execute("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [written]) == [(True,)])


@pytest.mark.parametrize("standby_first", [False, True])
def test_a_run_waits_for_the_primary_to_restart_and_does_not_settle_on_the_standby(
    boot, world, primary, standby, standby_first, caplog
):
    restarts = []

    def start_once_missed():
        eventually(lambda: "error connecting" in caplog.text)
        primary.start()

    def restart():
        primary.stop(signal.SIGINT)
        restarts.append(in_thread(start_once_missed))

    world.script("hotel", Fault(then=restart))
    app = boot(url_of(standby, primary) if standby_first else url_of(primary, standby))
    app.play(world.saga("flight hotel car"))
    restarts[0].result(PATIENCE)
    app.expect("completed", "+flight +hotel +car")


def test_a_run_goes_on_at_a_standby_that_is_promoted(boot, world, primary, standby):
    def fail_over():
        catch_up(standby, primary)
        primary.stop()
        standby.execute("SELECT pg_promote(wait => false)")

    world.script("hotel", Fault(then=fail_over))
    (app := boot(url_of(primary, standby))).play(world.saga("flight hotel car"))
    app.expect("completed", "+flight +hotel +car")


def test_a_standby_that_is_named_alone_serves_a_reader_and_refuses_a_run(boot, world, primary, standby):
    boot(primary.url()).play(saga := world.saga("flight"))
    catch_up(standby, primary)
    with closing(PostgresLedger(standby.url(), timeout=0.2)) as ledger, Orchestrator(ledger) as reader:
        with pytest.raises(LedgerError, match="read-only"):
            reader.run(saga)
        assert ([report.status for report in reader.runs()], world.calls) == (["completed"], ["flight"])
