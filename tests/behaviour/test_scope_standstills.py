"""Scopes that must not come to a standstill."""

import asyncio

import pytest

from amends import MemoryLedger, Orchestrator, OutcomeUnknown, Paused, Transient, compensable, tool_call
from amends.testing import FakeClock
from support.processes import exit_code, fork


def test_proposing_a_pivot_waits_for_the_calls_in_flight():
    async def chat():
        booking = asyncio.Event()

        @compensable(compensate=lambda: None)
        async def book():
            booking.set()
            await asyncio.sleep(0.01)

        @compensable(compensability="irreversible", approval=False)
        async def mail(): ...

        async def propose():
            await booking.wait()
            with tool_call("call-2", proposal=True):
                await mail()

        async with Orchestrator(MemoryLedger()).scope("r"):
            await asyncio.gather(book(), propose())

    assert exit_code(fork(lambda: asyncio.run(chat()))) == 0  # in a child, because it would block its loop for good


def test_a_call_that_pauses_after_its_scope_has_ended_goes_on_when_that_is_entered_again():
    replies, made = [Paused(), Transient(retry_after=60), ConnectionResetError()], []

    @compensable(compensate=lambda: None, idempotent=True)
    def book():
        if replies:
            raise replies.pop()
        made.append("book")

    clock = FakeClock()
    orchestrator = Orchestrator(MemoryLedger(), clock=clock)
    with orchestrator.scope("r"), pytest.raises(OutcomeUnknown):
        book()
    clock.advance(61)
    (report,) = orchestrator.recover()
    assert [todo.reason for todo in report.todo] == ["caller"]

    with orchestrator.scope("r") as scope:
        pass
    assert (scope.report.status, made) == ("completed", ["book"])
