"""Cancellations and decisions that arrive just as a run is parked or a scope is left."""

import asyncio
import threading

import pytest

from amends import Failed, MemoryLedger, Orchestrator, Saga, compensable
from support.processes import PATIENCE


def test_a_run_cancelled_as_it_is_parked_turns_back_under_its_lease():
    parking, cancelled, taken = threading.Event(), threading.Event(), []

    class Slow(MemoryLedger):
        def write(self, writes, now):
            if writes[0].lease is None and not parking.is_set():
                parking.set()
                assert cancelled.wait(PATIENCE)
            return super().write(writes, now)

    def cancel_flight():
        taken.append(Orchestrator(ledger, sagas=[trip]).recover())

    ledger = Slow()
    trip = Saga("trip").step("flight", lambda: None, compensate=cancel_flight)
    trip = trip.step("mail", lambda: None, compensability="irreversible")

    async def cancel_it():
        running = asyncio.create_task(Orchestrator(ledger).arun(trip, run_id="r"))
        await asyncio.to_thread(parking.wait, PATIENCE)
        running.cancel()
        await asyncio.sleep(0.05)
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(cancel_it())
    assert taken == [[]]
    assert Orchestrator(ledger).report("r").status == "compensated"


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


def test_a_call_retried_by_a_person_while_its_scope_is_open_is_made():
    checks, paid = [False, True], []

    @compensable(compensate=lambda: None, check=lambda: checks.pop(0), on_failure="ask")
    def pay():
        paid.append("once")

    orchestrator = Orchestrator(MemoryLedger())
    with orchestrator.scope("r") as scope:
        with pytest.raises(Failed):
            pay()
        orchestrator.resolve("r", "pay", "retry", by="support")
        compensable(compensability="read_only", name="look")(lambda: None)()  # any commit reads the decision in
    assert (scope.report.status, paid) == ("completed", ["once"])
