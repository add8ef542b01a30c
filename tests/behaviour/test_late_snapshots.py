"""A former owner's write that lands after an earlier write to its target has been undone."""

import threading

from amends import MemoryLedger, Orchestrator, RunBusy, Saga
from amends.testing import FakeClock
from support.processes import PATIENCE, in_thread


def test_a_late_write_does_not_restore_a_version_that_the_run_has_undone():
    page, sent, lands = {"text": "original"}, threading.Event(), threading.Event()

    def write_late() -> None:
        sent.set()
        assert lands.wait(PATIENCE)
        page["text"] = "second"

    restores = {
        "target": lambda: "page",
        "snapshot": lambda: page["text"],
        "compensate": lambda snapshot: page.update(text=snapshot),
    }
    saga = Saga("wiki").step("first", lambda: page.update(text="first"), **restores)
    saga = saga.step("second", write_late, lookup=lambda: None, retry=1, **restores)
    ledger, clock = MemoryLedger(), FakeClock()
    former_owner = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id="r")
    assert sent.wait(PATIENCE)
    clock.advance(40)
    orchestrator = Orchestrator(ledger, clock=clock)
    assert (orchestrator.run(saga, run_id="r", check=False).status, page["text"]) == ("compensated", "original")

    lands.set()
    assert isinstance(former_owner.exception(PATIENCE), RunBusy)
    report = orchestrator.run(saga, run_id="r", check=False)
    assert (report.status, page["text"]) == ("needs_attention", "second")
    assert [(todo.step, todo.reason) for todo in report.todo] == [("second", "blocked")]
