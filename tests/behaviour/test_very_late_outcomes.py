"""A former owner's outcome that comes when its step is in the middle of something else."""

import threading

from amends import Compensation, Failed, MemoryLedger, Orchestrator, RunBusy, Saga
from amends.testing import FakeClock
from support.processes import PATIENCE, in_thread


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


def test_forcing_a_conflict_met_in_doubt_does_not_cover_a_later_edit():
    page, attempts, sent, refused = {"text": "ours"}, [], threading.Event(), threading.Event()

    def delete():
        attempts.append(page["text"])
        sent.set()
        assert refused.wait(PATIENCE)
        raise Failed("try another day")

    undo = Compensation(delete, reread=lambda: dict(page), idempotent=True)
    saga = Saga("wiki").step("page", lambda: dict(page), compensate=undo)
    ledger, clock = MemoryLedger(), FakeClock()
    orchestrator = Orchestrator(ledger, clock=clock)
    orchestrator.run(saga, run_id="r")
    orchestrator.undo("r", by="support")
    former_owner = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id="r")
    assert sent.wait(PATIENCE)
    clock.advance(31)
    page["text"] = "their first edit"
    orchestrator.run(saga, run_id="r", check=False)
    refused.set()
    assert isinstance(former_owner.exception(PATIENCE), RunBusy)
    orchestrator.run(saga, run_id="r", check=False)

    orchestrator.resolve("r", "page", "force", by="support")
    page["text"] = "their second edit"
    orchestrator.run(saga, run_id="r", check=False)
    assert attempts == ["ours"]
