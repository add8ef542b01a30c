"""Ways to go on in spite of a failure: alternatives and on_failure."""

import pytest

from amends import MemoryLedger, Orchestrator, OutcomeUnknown, compensable
from amends.testing import FakeClock
from support.app import RUN
from support.steps import refuse
from support.world import BUSY, LOST_REPLY, REFUSED


def with_alternatives(world, names="flight hotel car", **hostel):
    others = [world.tool("hostel", **hostel), world.tool("tent")]
    return world.saga(names, hotel={"alternatives": others})


def test_alternatives_are_tried_in_turn_each_with_its_own_key(app, world):
    world.always("hotel", BUSY)
    world.script("hostel", REFUSED)
    app.play(with_alternatives(world))

    report = app.expect("completed", "+flight +tent +car", succeeded="flight hotel car")
    assert report.steps["hotel"].result == "tent-1"
    assert world.calls == ["flight", *["hotel"] * 6, "hostel", "tent", "car"]
    assert len(set(world.keys())) == 5


def test_the_alternative_that_ran_is_what_is_compensated(boot, world):
    saga = with_alternatives(world)
    world.script("hotel", REFUSED)
    boot().play(saga)
    (app := boot(sagas=[saga])).undo(RUN, by="ops")
    app.recover()

    app.expect("compensated", "+flight +hostel +car -car -hostel -flight")
    assert "undo hotel" not in world.calls


def test_a_later_failure_compensates_the_alternative(app, world):
    world.script("hotel", REFUSED)
    world.script("car", REFUSED)
    app.play(with_alternatives(world))

    app.expect("compensated", "+flight +hostel -hostel -flight", compensated="flight hotel")
    assert "undo hotel" not in world.calls


def test_when_every_alternative_fails_the_run_turns_back(app, world):
    for name in ("hotel", "hostel", "tent"):
        world.script(name, REFUSED)
    app.play(with_alternatives(world))

    app.expect("compensated", "+flight -flight", failed="hotel")


def test_no_alternative_is_tried_while_the_step_is_unknown(app, world):
    world.script("hotel", LOST_REPLY)
    app.play(with_alternatives(world))

    app.expect("needs_attention", "+flight +hotel -flight")


def test_an_alternative_needs_its_own_approval(app, world):
    hostel = world.tool("hostel", approval=True)
    saga = world.saga("hotel", hotel={"approval": True, "alternatives": [hostel]})
    world.script("hotel", REFUSED)
    app.play(saga)
    app.grant()
    app.play(saga)
    app.expect("waiting", "")

    app.grant()
    app.play(saga)
    app.expect("completed", "+hostel")


def test_no_alternative_gets_round_a_refusal_by_a_person(boot, world):
    app = boot(approver=lambda approval: False)
    app.play(world.saga("hotel", hotel={"approval": True, "alternatives": [world.tool("tent")]}))

    app.expect("compensated", "", failed="hotel")


def test_a_tool_in_a_scope_has_alternatives_too(app, world):
    world.script("hotel", REFUSED)
    with app.scope() as scope:
        assert app.call(world.tool("hotel", alternatives=[world.tool("tent")])) == "tent-1"
        scope.abort("changed my mind")

    app.expect("compensated", "+tent -tent")


@pytest.mark.parametrize("by_hook", [False, True])
@pytest.mark.parametrize(
    ("choice", "status", "effects"),
    [
        ("compensate", "compensated", "+flight -flight"),
        ("skip", "completed", "+flight +car"),
        ("ask", "needs_attention", "+flight"),
    ],
)
def test_on_failure_chooses_the_way(app, world, choice, status, effects, by_hook):
    def choose(error, report):
        assert "sold out" in str(error)
        assert report.steps["flight"].result == "flight-1"
        return choice

    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel car", hotel={"on_failure": choose if by_hook else choice}))

    report = app.expect(status, effects)
    assert report.steps["hotel"].status == ("skipped" if choice == "skip" else "failed")


def test_skip_does_not_apply_to_an_unknown_outcome(app, world):
    world.script("hotel", LOST_REPLY)
    app.play(world.saga("flight hotel car", hotel={"on_failure": "skip"}))

    app.expect("needs_attention", "+flight +hotel -flight")


@pytest.mark.parametrize("hook", [refuse, lambda: "carry on"], ids=["raises", "nonsense"])
def test_a_broken_on_failure_hook_never_lets_the_run_go_on(app, world, hook):
    world.script("hotel", REFUSED)
    report = app.play(world.saga("flight hotel car", hotel={"on_failure": hook}))

    assert report.status in ("compensated", "needs_attention")
    assert "car" not in world.calls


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


def test_an_alternative_is_not_made_after_its_caller_was_told_of_failure():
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
    with orchestrator.scope("r"):
        with pytest.raises(OutcomeUnknown):
            flight()
        orchestrator.resolve("r", "flight", "did_not_happen", by="support")
        compensable(compensability="read_only", name="look")(lambda: None)()  # any commit reads the decision in
        try:
            flight()
        except ConnectionResetError:
            flight()
    assert len(booked) == 1
