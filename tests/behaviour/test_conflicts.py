"""A compensation that rereads its target does not overwrite other people's changes."""

import threading

import pytest

from amends import Compensation, Conflict, Failed, MemoryLedger, Orchestrator, RunBusy, Saga, current
from amends.testing import FakeClock
from support.app import RUN
from support.documents import Wiki
from support.ledgers import in_memory
from support.processes import PATIENCE, in_thread
from support.steps import refuse
from support.world import REFUSED, Fault, raising


@pytest.fixture
def wiki():
    return Wiki()


def turn_back(app):
    app.undo(RUN, by="ops")
    app.recover()
    return app.report(RUN)


def test_an_untouched_target_is_compensated(app, wiki):
    app.play(Saga("s").step("create", wiki.creator()))

    assert turn_back(app).status == "compensated"
    assert wiki.writes == ["draft", None]


@in_memory
@pytest.mark.parametrize(
    ("version", "status"),
    [
        (None, "needs_attention"),
        ("etag", "needs_attention"),
        (lambda page: page.etag, "needs_attention"),
        ("text", "compensated"),
        (lambda page: page.text, "compensated"),
    ],
)
def test_version_says_what_counts_as_a_change(app, wiki, version, status):
    app.play(Saga("s").step("create", wiki.creator(version=version)))
    wiki.write("draft")

    assert turn_back(app).status == status


def test_a_conflict_waits_for_a_person_even_if_the_value_changes_back(app, wiki, clock):
    saga = Saga("s").step("create", wiki.creator(version="text"))
    app.play(saga)
    wiki.write("theirs")
    turn_back(app)
    wiki.write("draft")
    clock.advance(3600)
    app.recover()
    app.play(saga)

    assert app.expect("needs_attention", "").steps["create"].compensation == "conflict"
    assert wiki.page.text == "draft"


def test_the_runs_own_later_changes_are_no_conflict(app, wiki):
    saga = Saga("s").step("create", wiki.creator()).step("edit", wiki.updater("second"))
    app.play(saga.step("again", wiki.updater("third")))

    assert turn_back(app).status == "compensated"
    assert wiki.writes == ["draft", "second", "third", "second", "draft", None]


def test_an_edit_between_our_create_and_our_update_survives(app, wiki, world):
    world.script("flight", Fault(then=lambda: wiki.write("theirs")))
    saga = world.saga("flight", Saga("s").step("create", wiki.creator()))
    app.play(saga.step("update", wiki.updater()))
    turn_back(app)

    app.expect("needs_attention", "+flight -flight", unresolved="create")
    assert wiki.writes == ["draft", "theirs", "final", "theirs"]


def test_an_edit_between_two_of_our_compensations_survives(app, wiki, world):
    world.script("undo flight", Fault(then=lambda: wiki.write("theirs")))
    saga = world.saga("flight", Saga("s").step("create", wiki.creator()))
    app.play(saga.step("update", wiki.updater()))
    turn_back(app)

    app.expect("needs_attention", "+flight -flight", unresolved="create")
    assert wiki.page.text == "theirs"


def test_an_edit_after_our_update_stops_both_compensations(app, wiki):
    app.play(Saga("s").step("create", wiki.creator()).step("update", wiki.updater()))
    wiki.write("theirs")
    turn_back(app)

    app.expect("needs_attention", "", unresolved="create update")
    assert wiki.writes == ["draft", "final", "theirs"]


@pytest.mark.parametrize("with_lookup", [False, True])
def test_a_compensations_own_lost_reply_is_not_taken_for_a_conflict(app, wiki, with_lookup):
    wiki.write("old")
    undo = {"lookup": lambda: wiki.page if wiki.page.text == "old" else None} if with_lookup else {}
    app.play(Saga("s").step("update", wiki.updater(idempotent=True, **undo)))
    wiki.lose_next_reply = True

    step = turn_back(app).steps["update"]
    assert step.compensation == ("succeeded" if with_lookup else "unknown")
    assert wiki.writes == ["old", "final", "old"]


def test_the_target_is_reread_after_the_approval(app, wiki):
    app.play(Saga("s").step("create", wiki.creator(approval=True)))
    assert turn_back(app).status == "waiting"
    wiki.write("theirs")
    app.grant()
    app.recover()

    assert app.step("create").compensation == "conflict"
    assert wiki.page.text == "theirs"


def test_a_target_that_cannot_be_reread_is_not_written(app, wiki):
    def unreachable():
        raise ConnectionError

    app.play(Saga("s").step("create", wiki.creator(reread=unreachable)))
    turn_back(app)

    app.expect("needs_attention", "", unresolved="create")
    assert wiki.writes == ["draft"]


def test_a_target_that_someone_deleted_is_not_brought_back(app, wiki):
    wiki.write("old")
    app.play(Saga("s").step("update", wiki.updater()))
    wiki.write(None)

    assert turn_back(app).steps["update"].compensation == "conflict"
    assert wiki.page is None


def test_a_compensation_may_raise_conflict_and_learns_when_it_is_forced(app, world):
    forced = []
    world.script("hotel", REFUSED)
    world.script(
        "undo flight",
        raising(lambda: Conflict("412 Precondition Failed")),
        Fault(then=lambda: forced.append(current().forced)),
    )
    app.play(world.saga("flight hotel"))
    assert app.expect("needs_attention", "+flight").steps["flight"].compensation == "conflict"

    app.decide("flight", "force")
    app.recover()
    app.expect("compensated", "+flight -flight")
    assert forced == [True]


def test_a_snapshot_is_taken_once_before_the_first_attempt(app, world):
    seen = []
    flight = {
        "snapshot": lambda: len(world.calls),
        "compensate": lambda snapshot: seen.append(snapshot),
        "idempotent": True,
    }
    world.script("flight", Fault(raises=ConnectionError))
    app.play(world.saga("car flight", flight=flight))
    turn_back(app)

    assert seen == [1]


def test_a_snapshot_that_fails_stops_the_step_before_its_effect(app, world):
    app.play(world.saga("car flight", flight={"snapshot": lambda: 1 / 0}))

    app.expect("compensated", "+car -car", failed="flight")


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
