"""One owner drives a run at a time: leases, fencing, shutdown and workers."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import pytest

from amends import AmendsError, ApprovalRequired, DecisionError, MemoryLedger, Orchestrator, RunBusy, compensable
from amends.testing import FakeClock
from support.app import RUN, async_only
from support.ledgers import on_durable_ledgers
from support.processes import FORKING, PATIENCE, eventually, exit_code, in_thread
from support.world import SHUT_DOWN, Fault


def play_unless_busy(app, saga):
    with contextlib.suppress(RunBusy):
        app.play(saga)


@pytest.mark.parametrize("shared", [True, False], ids=["one orchestrator", "one each"])
def test_sixteen_threads_start_one_run_id(boot, world, shared):
    saga, line = world.saga("flight hotel"), threading.Barrier(16)
    apps = [boot()] * 16 if shared else [boot() for _ in range(16)]

    def race(app):
        line.wait(PATIENCE)
        play_unless_busy(app, saga)

    for racer in [in_thread(race, app) for app in apps]:
        racer.result(PATIENCE)
    apps[0].expect("completed", "+flight +hotel")


@async_only
def test_sixteen_tasks_start_one_run_id(app, world):
    saga = world.saga("flight hotel")

    async def race():
        runs = [app.orchestrator.arun(saga, run_id=RUN) for _ in range(16)]
        return await asyncio.gather(*runs, return_exceptions=True)

    assert all(isinstance(end, RunBusy) or end.status == "completed" for end in asyncio.run(race()))
    app.expect("completed", "+flight +hotel")


@on_durable_ledgers
def test_sixteen_processes_open_a_new_ledger_and_start_one_run_id(boot, world, spawn):
    saga, line = world.saga("flight hotel"), FORKING.Barrier(16)

    def race():
        line.wait(PATIENCE)
        play_unless_busy(boot(), saga)

    assert [exit_code(child) for child in [spawn(race) for _ in range(16)]] == [0] * 16
    boot().expect("completed", "+flight +hotel")


def test_a_live_owners_run_is_left_to_it(boot, world):
    saga, gate = world.saga("flight hotel"), world.hold("flight")
    running = in_thread(boot().play, saga)
    gate.wait_for_caller()

    other = boot(sagas=[saga])
    assert other.recover() == []
    assert (other.report(RUN).status, other.step("flight").status) == ("running", "running")
    with pytest.raises(RunBusy):
        other.play(saga)
    with pytest.raises(DecisionError):
        other.decide("flight", "did_not_happen")

    gate.open()
    running.result(PATIENCE)
    other.expect("completed", "+flight +hotel")


def test_the_lease_is_renewed_while_a_call_runs(boot, world, clock):
    saga, gate = world.saga("flight", flight={"idempotent": True}), world.hold("flight")
    running = in_thread(boot(lease=0.06).play, saga)
    gate.wait_for_caller()
    clock.advance(1)
    time.sleep(0.3)  # Renewal goes by real time.

    other = boot(sagas=[saga])
    assert other.recover() == []
    gate.open()
    running.result(PATIENCE)
    other.expect("completed", "+flight")
    assert world.calls == ["flight"]


def test_a_former_owner_stalled_before_its_intent_cannot_make_the_call(boot, world, clock):
    stalled, woken = threading.Event(), threading.Event()

    def stall_once():
        if not stalled.is_set():
            stalled.set()
            woken.wait(PATIENCE)

    saga = world.saga("flight hotel", hotel={"snapshot": stall_once})
    running = in_thread(boot().play, saga)
    assert stalled.wait(PATIENCE)
    clock.advance(3600)
    (other := boot(sagas=[saga])).recover()

    woken.set()
    with contextlib.suppress(AmendsError):
        running.result(PATIENCE)
    other.expect("completed", "+flight +hotel")


def test_while_the_old_owner_may_be_alive_settle_counts_from_the_deadline(boot, world, clock):
    saga = world.saga("hotel", hotel={"lookup": world.lookup, "timeout": 600, "settle": 5})
    gate = world.hold("hotel")
    running = in_thread(boot().play, saga)
    gate.wait_for_caller()
    clock.advance(60)
    (other := boot(sagas=[saga])).recover()
    assert world.calls == ["hotel"]

    gate.open()
    with contextlib.suppress(AmendsError):
        running.result(PATIENCE)
    other.recover()
    other.expect("completed", "+hotel")


@on_durable_ledgers
def test_a_frozen_process_that_outlasts_its_lease_cannot_advance_the_run(boot, world, clock, spawn):
    saga = world.saga("flight hotel", flight={"lookup": world.lookup})
    world.script("flight", Fault(then=lambda: os.kill(os.getpid(), signal.SIGSTOP)))

    def frozen():
        with contextlib.suppress(AmendsError):
            boot().play(saga)

    child = spawn(frozen)
    os.waitid(os.P_PID, child.pid, os.WSTOPPED)
    other = boot(sagas=[saga])
    assert other.recover() == []
    clock.advance(3600)
    other.recover()
    other.expect("completed", "+flight +hotel")

    os.kill(child.pid, signal.SIGCONT)
    assert exit_code(child) == 0
    other.expect("completed", "+flight +hotel")


def test_system_exit_undoes_nothing_and_another_worker_goes_on(boot, world):
    saga = world.saga("flight hotel car", hotel={"lookup": world.lookup})
    world.script("hotel", SHUT_DOWN)
    with pytest.raises(SystemExit):
        boot().play(saga)
    assert world.calls == ["flight", "hotel"]

    (other := boot(sagas=[saga])).recover()
    other.expect("completed", "+flight +hotel +car")


def test_closing_mid_run_undoes_nothing_and_another_worker_goes_on(boot, world, clock):
    saga = world.saga("flight hotel car", hotel={"lookup": world.lookup})
    gate, leaving = world.hold("hotel"), boot()
    running = in_thread(leaving.play, saga)
    gate.wait_for_caller()
    in_thread(leaving.close).result(PATIENCE)
    gate.open()
    with contextlib.suppress(AmendsError):
        running.result(PATIENCE)
    assert world.calls == ["flight", "hotel"]

    clock.advance(3600)
    (other := boot(sagas=[saga])).recover()
    other.expect("completed", "+flight +hotel +car")


def test_a_scope_that_is_let_go_counts_as_dead(boot, world):
    flight = world.tool("flight")
    with pytest.raises(SystemExit), (app := boot()).scope():
        app.call(flight)
        raise SystemExit
    assert world.effects == "+flight"

    boot(tools=[flight]).recover()
    app.expect("compensated", "+flight -flight")


@contextlib.contextmanager
def working(app, runner):
    stop = threading.Event()

    async def awork():
        astop = asyncio.Event()
        worker = asyncio.create_task(app.orchestrator.awork(astop))
        await asyncio.to_thread(stop.wait)
        astop.set()
        await worker

    worker = in_thread(app.work, stop) if runner == "sync" else in_thread(asyncio.run, awork())
    try:
        yield
    finally:
        stop.set()
        worker.result(PATIENCE)


def test_a_worker_takes_up_started_runs_and_decisions_made_elsewhere(boot, world, runner):
    saga, front = world.saga("flight hotel", hotel={"approval": True}), boot(clock=None)
    assert front.start(saga, run_id=RUN) == RUN
    assert world.calls == []

    with working(boot(sagas=[saga], clock=None), runner):
        eventually(front.approvals)
        front.grant()
        eventually(lambda: front.report(RUN).status == "completed")
    front.expect("completed", "+flight +hotel")


def test_a_worker_expires_approvals(boot, world, clock, runner):
    (app := boot(approval_ttl=60)).play(world.saga("flight hotel", hotel={"approval": True}))
    clock.advance(61)
    with working(app, runner):
        eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+flight -flight")


def test_a_decision_read_just_before_the_lease_is_given_up_is_acted_on_under_the_lease():
    storing, cancelled, owners = threading.Event(), threading.Event(), []

    class Slow(MemoryLedger):
        def write(self, writes, now):
            if any('"noticed"' in record.body for record in writes[0].records) and not storing.is_set():
                storing.set()
                assert cancelled.wait(PATIENCE)
            return super().write(writes, now)

    @compensable(compensate=lambda: None, approval=True)
    async def pay():
        owners.append(ledger.read("r").summary.owner)

    async def chat():
        async with Orchestrator(ledger, on_attention=lambda report: None).scope("r", atomic=False):
            await pay()

    async def approve_and_cancel():
        chatting, desk = asyncio.create_task(chat()), Orchestrator(ledger)
        await asyncio.to_thread(storing.wait, PATIENCE)
        await desk.aapprove(desk.approvals()[0].id, by="support")
        chatting.cancel()
        await asyncio.sleep(0.05)
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await chatting

    ledger = Slow()
    asyncio.run(approve_and_cancel())
    assert len(owners) == 1
    assert owners[0] is not None


@pytest.mark.parametrize("options", [{"defer": True}, {"approval": True}])
def test_a_former_owners_new_call_is_refused(options):
    @compensable(compensate=lambda: None, **options)
    def mail(): ...

    ledger, clock = MemoryLedger(), FakeClock()
    with pytest.raises(RunBusy), Orchestrator(ledger, clock=clock, approver=lambda approval: True).scope("r"):
        clock.advance(31)
        Orchestrator(ledger, clock=clock).recover()
        with pytest.raises(Exception) as raised:
            mail()
    assert raised.type is RunBusy


def test_a_former_owner_is_told_so_on_its_way_out():
    @compensable(compensate=lambda: None, approval=True)
    def pay(): ...

    ledger, clock = MemoryLedger(), FakeClock()
    with pytest.raises(RunBusy), Orchestrator(ledger, clock=clock).scope("r"):
        with pytest.raises(ApprovalRequired):
            pay()
        clock.advance(31)
        Orchestrator(ledger, clock=clock, tools=[pay]).recover()
