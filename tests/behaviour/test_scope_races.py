"""Decisions, takeovers and late results that arrive in the middle of a tool call."""

import asyncio
import contextlib
import threading

import pytest

from amends import (
    ApprovalRequired,
    MemoryLedger,
    Orchestrator,
    OutcomeUnknown,
    Paused,
    RunBusy,
    SagaFailed,
    compensable,
    current,
    tool_call,
)
from amends.testing import FakeClock
from support.app import sync_only
from support.world import PAUSED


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


def test_a_call_approved_while_on_attention_runs_is_made():
    @compensable(compensate=lambda: None, approval=True)
    def pay():
        return "paid"

    def on_attention(report):
        orchestrator.approve(report.todo[0].approval.id, by="support")

    orchestrator = Orchestrator(MemoryLedger(), on_attention=on_attention)
    with orchestrator.scope("r"):
        assert pay() == "paid"


def test_an_alternative_is_not_made_after_its_caller_was_told_of_failure():
    booked, replies = [], [ConnectionResetError()]

    @compensable(compensate=lambda: None)
    def train():
        booked.append("train")

    @compensable(compensate=lambda: None, alternatives=[train], on_failure="skip")
    def flight():
        if replies:
            raise replies.pop()
        booked.append("flight")

    orchestrator = Orchestrator(MemoryLedger(), clock=FakeClock())
    with orchestrator.scope("r"):
        with pytest.raises(OutcomeUnknown):
            flight()
        orchestrator.resolve("r", "flight", "did_not_happen", by="support")
        compensable(compensability="read_only", name="look")(lambda: None)()  # any commit reads the decision in
        try:
            flight()
        except ConnectionResetError:
            flight()
    assert len(booked) == 1


def test_a_late_result_is_durable_before_its_tool_returns():
    go, landed = threading.Event(), threading.Event()

    class Slow(MemoryLedger):
        def write(self, writes, now):
            bodies = "".join(record.body for write in writes for record in write.records)
            if '"noticed"' in bodies:  # the call ends during the tool's last commit
                go.set()
                threading.Event().wait(0.2)  # for its thread to record that
            elif '"succeeded"' in bodies:
                landed.wait(0.5)
            return super().write(writes, now)

    @compensable(compensate=lambda: None, timeout=0.01, settle=0)
    def book():
        go.wait(5)
        return "booked"

    orchestrator = Orchestrator(Slow(), on_attention=lambda report: None)
    with orchestrator.scope("r"):
        assert book() == "booked"
        stored = orchestrator.report("r").steps["book"].status
        landed.set()
    assert stored == "succeeded"


def test_an_equal_call_that_comes_while_an_outcome_is_being_stored_is_its_own_step():
    seats, storing, stored = [], threading.Event(), threading.Event()

    class Slow(MemoryLedger):
        def write(self, writes, now):
            if seats:
                storing.set()
                stored.wait(5)
            return super().write(writes, now)

    @compensable(compensate=lambda: None)
    async def book() -> int:
        seats.append(None)
        return len(seats)

    async def agent():
        async with Orchestrator(Slow()) as orchestrator, orchestrator.scope():
            first = asyncio.create_task(book())
            await asyncio.to_thread(storing.wait, 5)
            second = asyncio.create_task(book())
            await asyncio.sleep(0)
            stored.set()
            return await first, await second

    assert asyncio.run(agent()) == (1, 2)


def test_a_paused_call_that_its_framework_refuses_is_a_failure(app, world):
    world.script("hotel", PAUSED)
    with pytest.raises(SagaFailed), app.scope() as scope:
        app.call(world.tool("flight"))
        assert isinstance(app.attempt(world.tool("hotel"), call_id="call-2"), Paused)
        scope.refuse("call-2", "the user said no")
    assert "the user said no" in str(app.expect("compensated", "+flight -flight", failed="hotel"))


@sync_only
def test_proposing_a_deferred_call_does_not_queue_it(app, world):
    with app.scope(), tool_call("call-1", proposal=True):
        assert compensable(compensate=lambda: None, defer=True, name="mail")(lambda: None)() is None
    assert app.expect("completed", "").steps == {}


@pytest.mark.parametrize(("idempotent", "retry", "attempts"), [(True, 2, 2), (True, 1, 1), (False, 2, 1)])
def test_a_cancelled_call_that_is_asked_for_again_is_repeated_only_if_that_is_safe(idempotent, retry, attempts):
    keys, reached = [], asyncio.Event()

    @compensable(compensate=lambda: None, idempotent=idempotent, retry=retry)
    async def pay() -> str:
        keys.append(current().key)
        if len(keys) == 1:
            reached.set()
            await asyncio.Event().wait()
        return "paid"

    async def agent():
        async with Orchestrator(MemoryLedger(), clock=FakeClock()).scope():
            first = asyncio.create_task(pay())
            await reached.wait()
            first.cancel()
            await asyncio.wait([first])
            await pay()

    with contextlib.nullcontext() if attempts == 2 else pytest.raises(OutcomeUnknown):
        asyncio.run(agent())
    assert keys == keys[:1] * attempts


def test_reads_that_need_approval_do_not_ask_in_turn_for_ever(app, world):
    read = world.tool("read", compensability="read_only", approval=True)
    for _ in range(3):
        with app.scope():
            answers = [app.attempt(read, item) for item in ("first", "second")]
        if pending := app.approvals():
            app.approve(pending[0].id, by="support")
    assert (answers[0].result, answers[1]) == ("read-1", "read-2")
    app.expect("completed", "+read +read")
