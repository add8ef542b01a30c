"""A scope's step that is settled one way, and later turns out another, still has one effect."""

import threading

import pytest

from amends import Failed, MemoryLedger, Orchestrator, OutcomeUnknown, RunBusy, compensable
from amends.testing import FakeClock
from support.processes import PATIENCE, eventually, in_thread


def test_an_equal_call_in_a_later_entry_takes_up_the_alternative_still_to_be_tried():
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
    with pytest.raises(SystemExit), orchestrator.scope("r"):
        with pytest.raises(OutcomeUnknown):
            flight()
        raise SystemExit
    orchestrator.resolve("r", "flight", "did_not_happen", by="support")
    with orchestrator.scope("r"):
        flight()
    assert booked == ["train"]


def test_a_late_success_beside_the_equal_call_made_in_its_place_is_reported():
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
    with orchestrator.scope("r"):
        with pytest.raises(Failed):
            book()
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
