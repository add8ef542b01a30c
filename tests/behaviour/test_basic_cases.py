"""In each of the eight basic cases, the world, the state, the report and the audit log agree."""

from datetime import timedelta

import pytest

from amends import Failed, SagaFailed
from support.app import RUN
from support.documents import Wiki
from support.steps import IRREVERSIBLE
from support.world import BUSY, LOST_REPLY, REFUSED, Fault


def test_a_saga_without_faults_completes(app, world):
    report = app.run(world.saga("flight hotel"), run_id=RUN)

    assert report == app.expect("completed", "+flight +hotel", succeeded="flight hotel")
    assert [(name, step.result) for name, step in report.steps.items()] == [
        ("flight", "flight-1"),
        ("hotel", "hotel-1"),
    ]
    assert app.outcomes() == ["flight action succeeded", "hotel action succeeded"]


def test_when_the_first_step_fails_nothing_is_compensated(app, world):
    world.script("flight", REFUSED)
    with pytest.raises(SagaFailed) as failure:
        app.run(world.saga("flight hotel"), run_id=RUN)

    report = app.expect("compensated", "", failed="flight", compensated="", succeeded="")
    assert failure.value.report == report
    assert isinstance(failure.value.__cause__, Failed)
    assert world.calls == ["flight"]
    assert [(step.status, step.compensation) for step in report.steps.values()] == [
        ("failed", None),
        ("skipped", None),
    ]
    assert "sold out" in str(report)
    assert app.outcomes() == ["flight action failed"]


def test_when_the_second_step_fails_only_the_first_is_compensated(app, world):
    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel car"))

    report = app.expect("compensated", "+flight -flight", compensated="flight", failed="hotel")
    assert world.calls == ["flight", "hotel", "undo flight"]
    assert [(step.status, step.compensation) for step in report.steps.values()] == [
        ("succeeded", "succeeded"),
        ("failed", None),
        ("skipped", None),
    ]
    assert app.outcomes() == [
        "flight action succeeded",
        "hotel action failed",
        "flight compensation succeeded",
    ]


def test_a_lost_reply_is_looked_up_and_the_run_goes_on(app, world):
    world.script("hotel", LOST_REPLY)
    app.play(world.saga("flight hotel car", hotel={"lookup": world.lookup}))

    report = app.expect("completed", "+flight +hotel +car", succeeded="flight hotel car")
    assert report.steps["hotel"].result == "hotel-1"
    assert world.calls == ["flight", "hotel", "car"]
    assert app.outcomes()[1] == "hotel action unknown"
    assert [entry.step for entry in app.history(RUN) if entry.type == "looked_up"] == ["hotel"]


def test_a_lost_reply_that_cannot_be_looked_up_goes_to_a_person(app, world):
    world.script("hotel", LOST_REPLY)
    app.play(world.saga("flight hotel car"))

    report = app.expect("needs_attention", "+flight +hotel -flight", compensated="flight", unresolved="hotel")
    assert report.steps["hotel"].status == "unknown"
    assert app.choices() == {"hotel": {"happened", "did_not_happen", "leave"}}
    assert all(advice in str(report) for advice in ("Failed", "fails_on=", "lookup="))
    assert app.outcomes()[1:] == ["hotel action unknown", "flight compensation succeeded"]


def test_a_compensation_that_times_out_resumes_under_the_same_key(app, world):
    world.script("hotel", REFUSED)
    world.script("undo flight", Fault(raises=TimeoutError))
    app.play(world.saga("flight hotel", flight={"undo": {"idempotent": True}}))

    report = app.expect("compensated", "+flight -flight", compensated="flight", failed="hotel")
    first, second = world.keys("undo flight")
    assert first == second != report.steps["flight"].key
    assert app.outcomes()[2:] == ["flight compensation unknown", "flight compensation succeeded"]


def test_a_target_that_someone_else_changed_is_not_overwritten(app, world):
    wiki = Wiki()
    world.script("hotel", Fault(lands=False, then=lambda: wiki.write("theirs"), raises=Failed))
    app.play(world.saga("hotel", world.saga("flight").step("page", wiki.creator())))

    report = app.expect("needs_attention", "+flight -flight", compensated="flight", unresolved="page")
    page = report.steps["page"]
    assert wiki.writes == ["draft", "theirs"]
    assert page.compensation == "conflict"
    assert ("text", "draft", "theirs") in [(d.field, d.expected, d.found) for d in page.diff]
    assert "theirs" in str(report)
    assert app.choices() == {"page": {"force", "compensated", "leave"}}
    assert [e.kind for e in app.history(RUN) if (e.type, e.step) == ("intent", "page")] == ["action"]


def test_the_run_stops_just_before_an_irreversible_step(app, world):
    saga = world.saga("flight ticket", ticket=IRREVERSIBLE)
    app.run(saga, run_id=RUN)

    report = app.expect("waiting", "+flight", succeeded="flight")
    (approval,) = app.approvals()
    assert (approval.step, approval.kind, approval.irreversible) == ("ticket", "action", True)
    assert report.steps["ticket"].status == "waiting"
    assert "cannot be undone" in str(report)
    assert app.outcomes() == ["flight action succeeded"]

    app.grant()
    app.run(saga, run_id=RUN)
    app.expect("completed", "+flight +ticket", succeeded="flight ticket")
    trail = [entry for entry in app.history(RUN) if entry.step == "ticket"]
    assert [entry.type for entry in trail] == ["approval_requested", "approval_decided", "intent", "outcome"]
    assert trail[1].by == app.step("ticket").approver == "ops"


@pytest.mark.parametrize("answer", ["rejected", "expired"])
def test_an_approval_that_is_not_granted_turns_the_run_back(app, world, clock, answer):
    app.play(world.saga("flight ticket", ticket=IRREVERSIBLE))
    if answer == "rejected":
        app.reject(app.approvals()[0].id, by="ops", note="too dear")
    else:
        clock.advance(timedelta(hours=72, seconds=1))
    app.recover()

    report = app.expect("compensated", "+flight -flight", compensated="flight", failed="ticket")
    assert answer in str(report)
    assert app.approvals() == []
    assert app.outcomes() == ["flight action succeeded", "flight compensation succeeded"]


def test_a_compensation_fails_and_a_person_takes_over(boot, world):
    told = []
    app = boot(on_attention=told.append)
    world.script("car", REFUSED)
    world.always("undo hotel", BUSY)
    app.play(world.saga("flight hotel car", hotel={"undo": {"retry": 2}}))

    report = app.expect("needs_attention", "+flight +hotel -flight", compensated="flight", unresolved="hotel")
    assert report.steps["hotel"].compensation == "failed"
    assert app.choices() == {"hotel": {"retry", "compensated", "leave"}}
    assert told[-1].unresolved == report.unresolved
    assert app.outcomes().count("hotel compensation transient") >= 1

    world.remove("hotel-1", key=world.keys("undo hotel")[0])
    boot().decide("hotel", "compensated", note="by phone")
    app.expect("compensated", "+flight +hotel -flight -hotel", compensated="flight hotel")
    (decision,) = [entry for entry in app.history(RUN) if entry.type == "resolved"]
    assert (decision.step, decision.by) == ("hotel", "ops")
    assert "by phone" in decision.text
