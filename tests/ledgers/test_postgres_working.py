"""What only a server has: its own clock, row locks, notices, a pooler, and limits on text."""

import threading
import time
from contextlib import closing

import pytest

from amends import Failed, LedgerCorrupt, RunBusy, RunNotFound, Saga
from amends.ledger.postgres import PostgresLedger
from amends.ledger.protocol import Record, Summary, Write
from amends.testing import FakeClock
from support.app import RUN
from support.processes import PATIENCE, eventually, exit_code, fork, in_thread

YEAR = 365 * 86400


def test_a_machine_whose_clock_is_ahead_cannot_take_a_live_run(boot, world):
    saga, gate = world.saga("flight", flight={"idempotent": True}), world.hold("flight")
    running = in_thread(boot(clock=FakeClock(time.time() - YEAR)).play, saga)
    gate.wait_for_caller()

    ahead = boot(sagas=[saga], clock=FakeClock(time.time() + YEAR))
    assert ahead.recover() == []
    with pytest.raises(RunBusy):
        ahead.play(saga)
    gate.open()
    running.result(PATIENCE)
    assert world.calls == ["flight"]


def test_a_machine_whose_clock_is_behind_takes_a_run_whose_lease_ran_out(boot, world):
    app = boot(clock=FakeClock(time.time() - YEAR))
    app.start(world.saga("flight"), run_id=RUN)
    assert app.orchestrator.ledger.claim(RUN, "elsewhere 1 - 1", 0.01, time.time() + YEAR)

    eventually(app.recover)
    app.expect("completed", "+flight")


def test_a_locked_run_is_skipped_and_the_others_are_worked_on(app, world, server, schema):
    for run_id in ("a", "b", "c"):
        app.start(world.saga("flight"), run_id=run_id)
    with server.connect() as other, other.transaction():
        other.execute(f"SELECT FROM {schema}.runs WHERE run_id = 'b' FOR UPDATE")
        assert [report.run_id for report in app.recover()] == ["a", "c"]
    assert [report.run_id for report in app.recover()] == ["b"]


def test_notices_are_sent_when_a_run_wants_a_worker_and_not_for_every_commit(app, world, server, schema):
    def notices():
        listener.execute(f"NOTIFY {schema}, 'end'")
        payloads = []
        while "end" not in payloads:
            payloads += [notice.payload for notice in listener.notifies(timeout=PATIENCE, stop_after=1)]
        return len(payloads) - 1

    with server.connect() as listener:
        listener.execute(f"LISTEN {schema}")
        app.run(world.saga("flight hotel"))
        assert notices() == 0
        app.start(world.saga("car", car={"approval": True}), run_id=RUN)
        assert notices() == 1
        app.recover()
        notices()
        app.grant()
        assert notices() == 1


def test_a_worker_wakes_on_a_notice_without_polling(boot, world, server, schema, monkeypatch):
    monkeypatch.setattr("amends.runtime.recovery._POLL", 3600)
    saga, stop = world.saga("flight"), threading.Event()
    front, worker = boot(), boot(sagas=[saga])
    working = in_thread(worker.work, stop)
    for run_id in ("a", "b", "c"):
        front.start(saga, run_id=run_id)
        eventually(lambda run_id=run_id: front.report(run_id).status == "completed")
    worker.close()
    working.result(PATIENCE)


def test_behind_a_pooler_a_worker_polls_and_listens_on_no_shared_connection(boot, world, bouncer, server, schema):
    url, saga, stop = bouncer.url(schema=schema), world.saga("flight hotel"), threading.Event()
    front, before = boot(url), set(threading.enumerate())
    working = in_thread(boot(url, sagas=[saga]).work, stop)
    for _ in range(20):
        front.start(saga)
    eventually(lambda: len(front.runs(status="completed")) == 20)

    eventually(lambda: "amends-listener" not in {thread.name for thread in set(threading.enumerate()) - before})
    stop.set()
    working.result(PATIENCE)
    assert sorted(world.calls) == ["flight"] * 20 + ["hotel"] * 20


def test_a_child_uses_none_of_its_parents_connections(app, world, server, schema, tmp_path):
    world.keep_on_disk(tmp_path / "world.jsonl")
    saga = world.saga("flight")
    app.run(saga)

    def run_many():
        for _ in range(20):
            assert app.report(app.run(saga).run_id).status == "completed"

    children = [fork(lambda: (run_many(), app.close())) for _ in range(3)]
    run_many()
    assert [exit_code(child) for child in children] == [0] * 3
    assert app.verify() == len(world.calls) == 81


def test_text_that_postgres_cannot_hold_breaks_no_run(app):
    odd, undone = "a\0b \\u0000 🧳", []

    def book(name: str) -> dict[str, str]:
        return {name: name}

    def cancel(result: dict[str, str]) -> None:
        undone.append(result)

    def pay() -> None:
        raise Failed(f"{odd} \ud800")

    saga = Saga("trip").step("book", book, compensate=cancel, external_id=lambda name: name)
    report = app.play(saga.step("pay", pay, compensability="read_only"), {"name": odd}, context={odd: odd})

    assert (report.status, undone, app.verify()) == ("compensated", [{odd: odd}], 1)
    assert odd in app.step("pay").error
    assert app.runs(saga=odd) == app.runs(saga="\ud800") == []
    with pytest.raises(RunNotFound):
        app.report(odd)


def test_a_batch_of_large_writes_is_split_and_each_gets_its_own_answer(ledger):
    def write(number, seq):
        return Write(Summary(f"{number:02}", "trip", "running", seq, "head", 1.0, 1.0), [Record("x" * 2**20, "hash")])

    with closing(PostgresLedger(ledger)) as store:
        answers = store.write([write(number, 1 + number % 2) for number in range(20, 0, -1)], 0.0)
        assert [answer is None for answer in answers] == [True, False] * 10
        assert len(store.runs()) == 10


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE {}.events SET body = replace(body, 'flight', 'fright') WHERE run_id = 'bad'",
        "DELETE FROM {}.events WHERE run_id = 'bad' AND seq = 2",
        "DELETE FROM {}.events WHERE run_id = 'bad' AND seq > 2",
        "DELETE FROM {}.events WHERE run_id = 'bad'",
    ],
)
def test_an_edited_run_fails_its_chain_and_the_others_do_not(app, world, server, schema, edit):
    for run_id in ("good", "bad"):
        app.run(world.saga("flight"), run_id=run_id)
    server.execute(edit.format(schema))

    assert app.verify("good") == 1
    with pytest.raises(LedgerCorrupt, match="'bad'"):
        app.verify()
