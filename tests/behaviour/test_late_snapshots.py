"""Snapshots and readings of a write whose outcome is learnt late."""

import threading

import pytest

from amends import Compensation, MemoryLedger, Orchestrator, RunBusy, Saga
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


@pytest.mark.parametrize(
    ("edit", "status", "text"), [({}, "compensated", "old"), ({"text": "theirs"}, "needs_attention", "theirs")]
)
def test_a_late_reply_does_not_vouch_for_an_edit_made_since_the_lookup(edit, status, text):
    page, landed, replies = {"text": "old"}, threading.Event(), threading.Event()

    def write() -> str:
        page["text"] = "ours"
        landed.set()
        assert replies.wait(PATIENCE)
        return "done"

    restores = {"snapshot": lambda: page["text"], "compensate": lambda snapshot: page.update(text=snapshot)}
    saga = Saga("wiki").step("page", write, lookup=lambda: "done", **restores)
    ledger, clock = MemoryLedger(), FakeClock()
    former_owner = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id="r")
    assert landed.wait(PATIENCE)
    clock.advance(31)
    orchestrator = Orchestrator(ledger, clock=clock)
    assert orchestrator.run(saga, run_id="r").status == "completed"
    page.update(edit)
    replies.set()
    former_owner.exception(PATIENCE)

    orchestrator.undo("r", by="support")
    assert (orchestrator.run(saga, run_id="r", check=False).status, page["text"]) == (status, text)


def test_a_write_that_a_person_confirms_does_not_restore_what_another_with_its_external_id_has_undone():
    page = {"text": "original"}

    def write_first() -> dict[str, str]:
        page["text"] = "first"
        return dict(page)

    def write_second() -> dict[str, str]:
        raise ConnectionResetError

    undo = Compensation(lambda snapshot: page.update(snapshot), reread=lambda: dict(page))
    restores = {"external_id": lambda: "page", "snapshot": lambda: dict(page), "compensate": undo}
    saga = Saga("wiki").step("first", write_first, **restores).step("second", write_second, **restores)
    orchestrator = Orchestrator(MemoryLedger(), clock=FakeClock())
    assert orchestrator.run(saga, run_id="r", check=False).compensated == ["first"]

    page["text"] = "second"
    orchestrator.resolve("r", "second", "happened", by="support", result=dict(page))
    report = orchestrator.run(saga, run_id="r", check=False)
    assert (page["text"], [(todo.step, todo.reason) for todo in report.todo]) == ("second", [("second", "blocked")])
