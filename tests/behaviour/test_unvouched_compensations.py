"""A compensation is not made on the strength of something that nobody has seen."""

from amends import Compensation, Failed, MemoryLedger, Orchestrator, Saga
from amends.testing import FakeClock


def refuse():
    raise Failed("sold out")


def test_a_force_does_not_cover_a_later_edit_met_while_an_attempt_is_unknown():
    page, attempts = {"text": "their first edit"}, []

    def delete():
        attempts.append(page["text"])
        page["text"] = "their second edit"
        raise ConnectionResetError  # the request is lost

    undo = Compensation(delete, reread=lambda: dict(page), idempotent=True)
    saga = Saga("wiki").step("page", lambda: {"text": "ours"}, compensate=undo)
    saga = saga.step("publish", refuse, compensate=lambda: None)
    orchestrator = Orchestrator(MemoryLedger(), clock=FakeClock())
    for decision in ("force", "retry"):
        orchestrator.run(saga, run_id="r", check=False)
        orchestrator.resolve("r", "page", decision, by="support")

    report = orchestrator.run(saga, run_id="r", check=False)
    assert attempts == ["their first edit"]
    assert [change.found for change in report.steps["page"].diff] == ["their second edit"]


def test_a_step_done_by_hand_is_not_restored_from_a_snapshot_that_was_never_taken():
    restored = []
    saga = Saga("wiki").step(
        "page",
        lambda: None,
        approval=True,
        on_failure="ask",
        snapshot=lambda: "the old text",
        compensate=lambda snapshot: restored.append(snapshot),
    )
    saga = saga.step("publish", refuse, compensate=lambda: None)
    orchestrator = Orchestrator(MemoryLedger(), approver=lambda approval: False)
    orchestrator.run(saga, run_id="r", check=False)
    orchestrator.resolve("r", "page", "happened", by="support")

    report = orchestrator.run(saga, run_id="r", check=False)
    assert (report.status, restored) == ("needs_attention", [])
    assert "snapshot" in report.todo[0].text
    assert orchestrator.resolve("r", "page", "compensated", by="support").status == "compensated"


def test_a_snapshot_is_not_restored_unasked_over_a_change_that_only_a_person_vouches_for():
    page = {"text": "old"}

    def write() -> None:
        page["text"] = "ours"
        raise ConnectionResetError

    saga = Saga("wiki").step(
        "page", write, snapshot=lambda: page["text"], compensate=lambda snapshot: page.update(text=snapshot)
    )
    orchestrator = Orchestrator(MemoryLedger(), clock=FakeClock())
    orchestrator.run(saga, run_id="r", check=False)
    page["text"] = "theirs"
    orchestrator.resolve("r", "page", "happened", by="support")

    report = orchestrator.run(saga, run_id="r", check=False)
    assert (report.status, page["text"]) == ("needs_attention", "theirs")
    assert [(change.expected, change.found) for change in report.steps["page"].diff] == [("old", "theirs")]

    orchestrator.resolve("r", "page", "force", by="support")
    assert (orchestrator.run(saga, run_id="r", check=False).status, page["text"]) == ("compensated", "old")
