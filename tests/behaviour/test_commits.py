"""When the ledger is written, and what happens when it cannot be."""

import asyncio
import contextlib
import resource
import signal
import sqlite3
import threading
import time

import pytest

from amends import DefinitionError, InvalidInput, LedgerError, Saga, SQLiteLedger, compensable
from support.app import RUN, async_only, sync_only
from support.ledgers import Tapped, in_memory, on_sqlite
from support.processes import PATIENCE, exit_code, in_thread
from support.world import REFUSED, Fault


@pytest.mark.parametrize(("fails", "commits"), [(False, 5), (True, 8)])
def test_n_calls_cost_n_plus_one_commits(boot, world, ledger, fails, commits):
    if fails:
        world.script("d", REFUSED)
    boot(tapped := Tapped(ledger)).play(world.saga("a b c d"))

    assert len(world.calls) + 1 == tapped.commits == commits


def test_the_intent_is_durable_before_the_call(boot, world):
    reader, seen = boot().orchestrator, []
    look = Fault(then=lambda: seen.append(reader.history(RUN)[-1]))
    world.script("flight", look)
    world.script("hotel", REFUSED)
    world.script("undo flight", look)
    boot().play(world.saga("flight hotel"))

    assert [(entry.type, entry.key) for entry in seen] == [("intent", key) for key in world.keys()[::2]]


@pytest.mark.parametrize("blocker", ["snapshot", "check", "approver"])
def test_an_outcome_is_durable_before_anything_that_may_block(boot, world, blocker):
    reader, seen = boot().orchestrator, []

    def look():
        seen.append(reader.report(RUN).steps["flight"].status)
        return True

    hotel = {"approval": True} if blocker == "approver" else {blocker: look}
    boot(approver=lambda approval: look()).play(world.saga("flight hotel", hotel=hotel))
    assert seen == ["succeeded"]


def test_concurrent_runs_share_commits(boot, world, ledger, runner):
    saga, tapped = world.saga("a b c d"), Tapped(ledger, before=lambda number: time.sleep(0.005))
    orchestrator = boot(tapped).orchestrator

    async def together():
        return await asyncio.gather(*(orchestrator.arun(saga) for _ in range(16)))

    if runner == "async":
        reports = asyncio.run(together())
    else:
        reports = [run.result(PATIENCE) for run in [in_thread(orchestrator.run, saga) for _ in range(16)]]
    assert [report.status for report in reports] == ["completed"] * 16
    assert tapped.commits < 16 * 5


@pytest.mark.parametrize("when", ["before", "after"], ids=["not stored", "stored"])
@pytest.mark.parametrize("commit", [1, 2, 3, 4])
def test_a_failed_write_fails_no_step_and_no_further_call_is_made(boot, world, ledger, clock, commit, when):
    def fail(number):
        if number == commit:
            raise LedgerError("the disk is full")

    flight = {"lookup": world.lookup, "undo": {"lookup": world.lookup}}
    saga = world.saga("flight hotel", flight=flight, hotel={"lookup": world.lookup})
    world.always("hotel", REFUSED)
    with pytest.raises(LedgerError, match="disk is full"):
        boot(Tapped(ledger, **{when: fail})).play(saga)
    assert len(world.calls) == commit - 1

    clock.advance(3600)
    (app := boot()).play(saga)
    app.expect("compensated", "+flight -flight", failed="hotel")


def test_a_scope_that_swallows_a_ledger_error_makes_no_further_call(boot, world, ledger):
    def fail_once_there_is_an_effect(number):
        if world.effects and not failed:
            failed.append(number)
            raise LedgerError("the disk is full")

    failed, app = [], boot(Tapped(ledger, before=fail_once_there_is_an_effect))
    with pytest.raises(LedgerError), app.scope():
        answers = [app.attempt(world.tool("flight")), app.attempt(world.tool("hotel"))]

    assert [type(answer) for answer in answers] == [LedgerError] * 2
    assert world.calls == ["flight"]
    assert app.report(RUN).status != "completed"


@on_sqlite
def test_a_lock_held_by_someone_else_is_a_ledger_error_and_leaves_nothing_behind(boot, world, ledger, clock):
    saga = world.saga("flight hotel", flight={"lookup": world.lookup})
    with contextlib.closing(SQLiteLedger(ledger, timeout=0.02)) as impatient:
        app = boot(impatient)
        with contextlib.closing(sqlite3.connect(ledger, check_same_thread=False)) as other:
            world.script("flight", Fault(then=lambda: other.execute("BEGIN IMMEDIATE")))
            with pytest.raises(LedgerError, match="locked"):
                app.play(saga)
        assert (app.report(RUN).failed, world.calls) == ([], ["flight"])

        clock.advance(3600)
        app.play(saga)
        app.expect("completed", "+flight +hotel")


@on_sqlite
def test_a_full_disk_is_a_ledger_error_and_the_run_goes_on_later(boot, world, spawn):
    saga = world.saga("flight hotel", flight={"lookup": world.lookup})

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        full = Fault(then=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
        world.script("flight", full)
        with pytest.raises(LedgerError):
            boot().play(saga)

    assert exit_code(spawn(fill_the_disk)) == 0
    app = boot()
    assert (app.report(RUN).failed, world.calls) == ([], ["flight"])
    app.play(saga)
    app.expect("completed", "+flight +hotel")


@async_only
@pytest.mark.parametrize("commit", [1, 2, 3])
def test_cancelling_during_a_write_leaves_a_true_record(boot, world, ledger, commit):
    writing, go_on = threading.Event(), threading.Event()

    def stall(number):
        if number == commit:
            writing.set()
            go_on.wait(PATIENCE)

    app = boot(Tapped(ledger, before=stall))

    async def main():
        task = asyncio.create_task(app.orchestrator.arun(world.saga("flight hotel"), run_id=RUN))
        await asyncio.to_thread(writing.wait, PATIENCE)
        task.cancel()
        await asyncio.sleep(0.005)
        go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    app.recover()
    assert (app.report(RUN).status, world.effects) in [
        ("compensated", ""),
        ("compensated", "+flight -flight"),
        ("compensated", "+flight +hotel -hotel -flight"),
        ("completed", "+flight +hotel"),
    ]


@in_memory
@sync_only
def test_a_saga_past_ten_thousand_steps_is_refused(app):
    def nothing() -> None:
        raise AssertionError

    saga = Saga("long")
    with pytest.raises(DefinitionError, match="10,000"):
        for number in range(10_001):
            saga = saga.step(f"s{number}", nothing, compensability="read_only")
    assert number == 10_000


@in_memory
@sync_only
def test_a_scope_past_ten_thousand_steps_refuses_the_call(app):
    @compensable(compensability="read_only")
    def search(page: int) -> None:
        pages.append(page)

    pages = []
    with app.scope(), pytest.raises(InvalidInput, match="10,000"):
        for page in range(10_001):
            search(page)
    assert len(pages) == 10_000
