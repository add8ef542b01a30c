"""A former owner stores every outcome that it hears, however it leaves."""

import threading
import time

import pytest

from amends import MemoryLedger, Orchestrator, RunBusy, Saga
from amends.testing import FakeClock
from support.processes import PATIENCE, eventually, in_thread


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
