"""The outcome that a former owner hears is stored, and counts whatever its run has done since."""

import contextlib
import threading
import time

import pytest

from amends import (
    AmendsError,
    Compensation,
    Failed,
    KeyReused,
    MemoryLedger,
    Orchestrator,
    OutcomeUnknown,
    RunBusy,
    Saga,
    SagaFailed,
    compensable,
    current,
)
from amends.testing import FakeClock
from support.processes import PATIENCE, eventually, in_thread


@pytest.mark.parametrize("before_the_repeat", [False, True])
def test_a_late_success_beside_the_equal_call_made_in_its_place_is_reported(before_the_repeat):
    booked, sent, lands = [], threading.Event(), threading.Event()

    @compensable(compensate=lambda: None, lookup=lambda: None, retry=1)
    def book():
        if not sent.is_set():
            sent.set()
            assert lands.wait(PATIENCE)
        booked.append("seat")

    def chat():
        with Orchestrator(ledger, clock=clock).scope("r"):
            book()

    ledger, clock = MemoryLedger(), FakeClock()
    former_owner = in_thread(chat)
    assert sent.wait(PATIENCE)
    clock.advance(31)
    orchestrator = Orchestrator(ledger, clock=clock, tools=[book])
    with pytest.raises(SagaFailed) if before_the_repeat else contextlib.nullcontext(), orchestrator.scope("r"):
        with pytest.raises(Failed):
            book()
        if before_the_repeat:
            lands.set()
            former_owner.exception(PATIENCE)
        book()
    lands.set()
    assert isinstance(former_owner.exception(PATIENCE), RunBusy)

    report = orchestrator.report("r")
    assert booked == ["seat", "seat"]
    assert (report.status, [todo.reason for todo in report.todo]) == ("needs_attention", ["surplus"])
    assert orchestrator.resolve("r", "book", "compensated", by="support").succeeded == ["book#2"]


def test_an_unknown_call_that_proves_never_to_have_been_made_is_made_on_the_way_out():
    booked, stalled, thawed = [], threading.Event(), threading.Event()

    class Stalling(MemoryLedger):
        def write(self, writes, now):
            answers = super().write(writes, now)
            if not stalled.is_set() and any('"intent"' in each.body for each in writes[0].records):
                stalled.set()
                assert thawed.wait(PATIENCE)
            return answers

    @compensable(compensate=lambda: None)
    def book():
        booked.append("seat")

    def chat():
        with Orchestrator(ledger, clock=clock).scope("r"):
            book()

    ledger, clock = Stalling(), FakeClock()
    former_owner = in_thread(chat)
    assert stalled.wait(PATIENCE)
    clock.advance(31)
    with Orchestrator(ledger, clock=clock, tools=[book]).scope("r") as scope:
        with pytest.raises(OutcomeUnknown):
            book()
        thawed.set()
        eventually(former_owner.done)
    assert (scope.report.status, booked) == ("completed", ["seat"])


def test_an_action_that_lands_while_its_compensation_is_still_running_goes_to_a_person():
    sent, lands, replies = threading.Event(), threading.Event(), threading.Event()

    def hold():
        sent.set()
        assert lands.wait(PATIENCE)

    release = Compensation(lambda: replies.wait(PATIENCE), timeout=0.01, lookup=lambda: True)
    saga = Saga("trip").step("seat", hold, compensate=release, on_unknown="compensate")
    ledger, clock = MemoryLedger(), FakeClock()
    former_owner = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id="r")
    assert sent.wait(PATIENCE)
    clock.advance(31)
    orchestrator = Orchestrator(ledger, clock=clock)
    assert orchestrator.run(saga, run_id="r", check=False).status == "compensated"

    lands.set()
    assert isinstance(former_owner.exception(PATIENCE), RunBusy)
    report = orchestrator.report("r")
    replies.set()
    assert (report.status, [todo.reason for todo in report.todo]) == ("needs_attention", ["surplus"])


def test_an_outcome_that_comes_during_a_former_owners_last_write_is_stored():
    called, gates = [], {name: threading.Event() for name in ("flight", "hotel", "car")}
    closed = list(gates.values())

    class Slow(MemoryLedger):
        def write(self, writes, now):
            answers = super().write(writes, now)
            if closed and answers == [None] and any('"succeeded"' in each.body for each in writes[0].records):
                closed.pop().set()  # the next call ends while this outcome is being stored
                time.sleep(0.1)
            return answers

    def book(name):
        def act():
            called.append(name)
            assert gates[name].wait(PATIENCE)

        return act

    saga = Saga("trip", parallel=True)
    for name in gates:
        saga = saga.step(name, book(name), compensate=lambda: None)
    ledger, clock = Slow(), FakeClock()
    running = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id="r")
    eventually(lambda: len(called) == 3)
    clock.advance(31)
    new_owner = Orchestrator(ledger, clock=clock, sagas=[saga])
    new_owner.recover()

    closed.pop().set()
    with pytest.raises(RunBusy):
        running.result(PATIENCE)
    eventually(lambda: [step.status for step in new_owner.report("r").steps.values()] == ["succeeded"] * 3)


def test_a_former_owner_makes_no_further_call_but_its_late_outcome_counts(boot, world, clock):
    saga, gate = world.saga("flight hotel car"), world.hold("hotel")
    running = in_thread(boot().play, saga)
    gate.wait_for_caller()
    clock.advance(3600)
    (other := boot(sagas=[saga])).recover()
    other.expect("needs_attention", "+flight -flight", unresolved="hotel")

    gate.open()
    with contextlib.suppress(AmendsError):
        running.result(PATIENCE)
    other.recover()
    other.expect("compensated", "+flight -flight +hotel -hotel")
    assert "car" not in world.calls


def test_a_late_outcome_that_contradicts_a_finished_run_reopens_it(boot, world, clock):
    saga = world.saga("hotel", hotel={"lookup": world.lookup, "retry": 1})
    gate = world.hold("hotel")
    running = in_thread(boot().play, saga)
    gate.wait_for_caller()
    clock.advance(3600)
    (other := boot(sagas=[saga])).recover()
    other.expect("compensated", "")

    gate.open()
    with contextlib.suppress(AmendsError):
        running.result(PATIENCE)
    other.recover()
    other.expect("compensated", "+hotel -hotel", compensated="hotel")


def test_a_retried_compensation_gets_a_new_key_if_the_old_one_may_have_been_spent_before_its_action_landed():
    held, keys, sent, lands = [], set(), threading.Event(), threading.Event()

    def hold() -> None:
        sent.set()
        assert lands.wait(PATIENCE)
        held.append("seat")
        raise ConnectionResetError

    def release() -> None:
        if current().key not in keys:
            keys.add(current().key)
            held.clear()
        if not lands.is_set():
            raise ConnectionResetError

    undo = Compensation(release, idempotent=True, retry=1)
    saga = Saga("trip").step("seat", hold, compensate=undo, on_unknown="compensate")
    ledger, clock = MemoryLedger(), FakeClock()
    former_owner = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id="r")
    assert sent.wait(PATIENCE)
    clock.advance(40)
    orchestrator = Orchestrator(ledger, clock=clock)
    assert orchestrator.run(saga, run_id="r", check=False).status == "needs_attention"
    lands.set()
    assert isinstance(former_owner.exception(PATIENCE), RunBusy)

    orchestrator.resolve("r", "seat", "retry", by="support")
    assert (orchestrator.run(saga, run_id="r", check=False).status, held) == ("compensated", [])


def test_a_repeat_is_not_made_under_a_key_that_a_late_success_has_just_taken():
    booked, sent, lands = [], threading.Event(), threading.Event()

    @compensable(compensate=lambda: None, lookup=lambda: None, retry=1, idempotency_key=lambda: "seat 1A")
    def book():
        if not sent.is_set():
            sent.set()
            assert lands.wait(PATIENCE)
        booked.append("seat")

    def chat():
        with Orchestrator(ledger, clock=clock).scope("r", atomic=False):
            book()

    ledger, clock = MemoryLedger(), FakeClock()
    former_owner = in_thread(chat)
    assert sent.wait(PATIENCE)
    clock.advance(31)
    with Orchestrator(ledger, clock=clock, tools=[book]).scope("r", atomic=False):
        with pytest.raises(Failed):
            book()
        lands.set()
        assert isinstance(former_owner.exception(PATIENCE), RunBusy)
        with pytest.raises(KeyReused):
            book()
    assert booked == ["seat"]
