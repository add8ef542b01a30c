"""A former owner's pivot that lands after its run has turned back."""

import threading

from amends import Compensation, MemoryLedger, Orchestrator, RunBusy, Saga
from amends.testing import FakeClock
from support.processes import PATIENCE, in_thread


def test_a_run_cannot_be_carried_on_past_a_step_that_was_undone_by_hand():
    sent, lands = threading.Event(), threading.Event()

    def pay() -> None:
        sent.set()
        assert lands.wait(PATIENCE)

    saga = Saga("trip").step("seat", lambda: None, compensate=Compensation(lambda: None, window=1))
    saga = saga.step("pay", pay, compensate=lambda: None, pivot=True, lookup=lambda: None, retry=1)
    ledger, clock = MemoryLedger(), FakeClock()
    former_owner = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id="r")
    assert sent.wait(PATIENCE)
    clock.advance(40)
    orchestrator = Orchestrator(ledger, clock=clock)
    orchestrator.run(saga, run_id="r", check=False)
    assert orchestrator.resolve("r", "seat", "compensated", by="support").status == "compensated"

    lands.set()
    assert isinstance(former_owner.exception(PATIENCE), RunBusy)
    report = orchestrator.report("r")
    assert (report.status, [list(todo.commands) for todo in report.todo]) == ("needs_attention", [["leave"]])
