"""What a person can answer, and undo."""

from datetime import timedelta

import pytest

from amends import (
    AmendsError,
    DecisionError,
    Failed,
    MemoryLedger,
    Orchestrator,
    RunNotFound,
    Saga,
    SagaFailed,
    compensable,
)
from support.app import RUN
from support.ledgers import in_memory
from support.steps import TICKET
from support.world import BUSY, LOST_REPLY, LOST_REQUEST, REFUSED, Fault

DECISIONS = {"happened", "did_not_happen", "retry", "compensated", "force", "leave"}


def assert_only(app, step, allowed):
    """The report offers just these decisions, and any other is refused without a trace."""
    before = app.report(RUN)
    assert app.choices() == {step: set(allowed.split())}
    for decision in DECISIONS - set(allowed.split()):
        with pytest.raises(DecisionError):
            app.decide(step, decision)
    assert app.report(RUN) == before


@pytest.mark.parametrize(
    ("fault", "decision", "status", "effects"),
    [
        (LOST_REPLY, "happened", "compensated", "+a +b -b -a"),
        (LOST_REQUEST, "did_not_happen", "compensated", "+a -a"),
        (LOST_REPLY, "leave", "closed", "+a +b -a"),
    ],
)
def test_an_unknown_action(boot, world, fault, decision, status, effects):
    world.script("b", fault)
    (app := boot()).play(world.saga("a b", b={"depends_on": ["a"]}))
    assert_only(app, "b", "happened did_not_happen leave")

    boot().decide("b", decision, result="b-1" if decision == "happened" else None)
    assert world.calls == ["a", "b"]
    app.recover()
    app.expect(status, effects)


@pytest.mark.parametrize(
    ("fault", "decision", "status", "effects"),
    [
        (LOST_REPLY, "happened", "completed", "+a +ticket +mail"),
        (LOST_REQUEST, "did_not_happen", "compensated", "+a -a"),
    ],
)
def test_an_unknown_pivot(app, world, fault, decision, status, effects):
    world.script("ticket", fault)
    app.play(world.saga("a ticket mail", ticket=TICKET, mail=TICKET))
    app.decide("ticket", decision, result="ticket-1" if decision == "happened" else None)
    app.recover()
    if app.choices() == {"ticket": {"retry", "leave"}}:
        app.decide("ticket", "retry")
        app.recover()

    app.expect(status, effects)


@pytest.mark.parametrize("why", ["past a pivot", "on_failure"])
@pytest.mark.parametrize(
    ("decision", "status", "effects"),
    [("retry", "completed", "+a +b +c"), ("happened", "completed", "+a +c"), ("leave", "closed", "+a +c")],
)
def test_a_failed_action(app, world, why, decision, status, effects):
    options = {"a": {"pivot": True}} if why == "past a pivot" else {"b": {"on_failure": "ask"}}
    world.script("b", REFUSED)
    app.play(world.saga("a b c", **options))
    assert_only(app, "b", "retry happened leave")

    app.decide("b", decision, result="b-9" if decision == "happened" else None)
    app.recover()
    report = app.expect(status, effects)
    assert report.steps["b"].result == {"retry": "b-1", "happened": "b-9"}.get(decision)


@pytest.mark.parametrize(
    ("decision", "status", "effects"), [("retry", "completed", "+a +b"), ("leave", "closed", "+a")]
)
def test_a_run_that_stopped_past_its_pivot(app, world, clock, decision, status, effects):
    world.script("a", Fault(then=lambda: clock.advance(20)))
    app.play(world.saga("a b", Saga("trip", deadline=10), a={"pivot": True}))
    assert_only(app, "a", "retry leave")

    app.decide("a", decision)
    app.recover()
    app.expect(status, effects)


@pytest.mark.parametrize(
    ("decision", "status", "effects"),
    [("retry", "completed", "+ticket +mail"), ("leave", "closed", "+ticket")],
)
def test_a_scope_that_stopped_past_its_pivot(app, world, decision, status, effects):
    with pytest.raises(KeyError), app.scope():
        app.call(world.tool("mail", defer=True, **TICKET))
        app.call(world.tool("ticket", **TICKET))
        raise KeyError
    assert_only(app, "ticket", "retry leave")

    app.decide("ticket", decision)
    app.recover()
    app.expect(status, effects)


BY_DECISION = [
    ("again", "compensated", "+a +b -b -a"),
    ("compensated", "compensated", "+a +b -a"),
    ("leave", "closed", "+a +b -a"),
]


def turn_back(app, world, **undo):
    world.script("c", REFUSED)
    app.play(world.saga("a b c", b={"depends_on": ["a"], "undo": undo}))


@pytest.mark.parametrize("why", ["failed", "unknown", "rejected", "expired"])
@pytest.mark.parametrize(("decision", "status", "effects"), BY_DECISION)
def test_a_compensation_that_did_not_succeed(app, world, clock, why, decision, status, effects):
    world.script("undo b", {"failed": REFUSED, "unknown": LOST_REQUEST}.get(why, Fault()))
    turn_back(app, world, approval=why in ("rejected", "expired"))
    if why == "rejected":
        app.reject(app.approvals()[0].id, by="ops")
    clock.advance(timedelta(days=4))
    app.recover()
    assert_only(app, "b", "retry compensated leave")

    app.decide("b", decision.replace("again", "retry"))
    app.recover()
    if app.approvals():
        app.grant()
        app.recover()
    report = app.expect(status, effects)
    assert report.steps["b"].compensation == ("left" if decision == "leave" else "succeeded")


@pytest.mark.parametrize("why", ["conflict", "window", "check"])
@pytest.mark.parametrize(("decision", "status", "effects"), BY_DECISION)
def test_a_compensation_whose_condition_failed(app, world, clock, why, decision, status, effects):
    undo = {"conflict": {"reread": lambda: "b-2"}, "window": {"window": 5}, "check": {"check": lambda: False}}
    world.script("c", Fault(lands=False, then=lambda: clock.advance(6), raises=Failed))
    app.play(world.saga("a b c", b={"depends_on": ["a"], "undo": undo[why]}))
    assert_only(app, "b", "force compensated leave")

    app.decide("b", decision.replace("again", "force"))
    app.recover()
    app.expect(status, effects)


def test_retry_gives_a_fresh_set_of_attempts(app, world):
    world.script("undo b", BUSY, BUSY, BUSY)
    turn_back(app, world, retry=2)
    app.decide("b", "retry")
    app.recover()

    app.expect("compensated", "+a +b -b -a")


def test_force_does_not_waive_a_fee(app, world):
    fee = 0
    turn_back(app, world, check=lambda: False, cost=lambda: fee)
    fee = 90
    app.decide("b", "force")
    app.recover()

    app.expect("waiting", "+a +b")


def test_a_decision_that_needs_no_call_takes_effect_without_the_definitions(boot, world):
    world.script("b", LOST_REQUEST)
    boot().play(world.saga("a b"))

    (bare := boot()).decide("b", "did_not_happen")
    bare.expect("compensated", "+a -a", failed="b")
    with pytest.raises(DecisionError):
        bare.decide("b", "happened", result="b-1")


@in_memory
@pytest.mark.parametrize(
    ("step", "decision", "options"),
    [
        ("nowhere", "leave", {}),
        ("a", "leave", {}),
        ("b", "shrug", {}),
        ("b", "happened", {"result": object()}),
        ("b", "leave", {"by": ""}),
    ],
)
def test_a_decision_that_does_not_fit_changes_nothing(app, world, step, decision, options):
    world.script("b", LOST_REPLY)
    before = app.play(world.saga("a b"))
    with pytest.raises(AmendsError):
        app.resolve(RUN, step, decision, **{"by": "ops", **options})
    assert app.report(RUN) == before


@in_memory
@pytest.mark.parametrize("result", [None, {"not": "a string"}], ids=repr)
def test_a_wrong_result_from_a_person_never_reaches_the_compensation(boot, world, result):
    world.script("b", LOST_REPLY)
    (app := boot()).play(world.saga("a b"))
    try:
        boot().decide("b", "happened", result=result)
    except DecisionError:
        assert app.step("b").status == "unknown"
    app.recover()

    app.expect("needs_attention", "+a +b -a")
    assert "undo b" not in world.calls


def test_undo_turns_a_completed_run_back(boot, world):
    saga = world.saga("a b")
    (app := boot()).play(saga)
    boot().undo(RUN, by="traveller", note="plans changed")
    assert (app.report(RUN).status, world.effects) == ("compensating", "+a +b")

    with pytest.raises(SagaFailed):
        app.run(saga, run_id=RUN)
    app.expect("compensated", "+a +b -b -a")
    (entry,) = [entry for entry in app.history(RUN) if entry.type == "turned_back"]
    assert entry.by == "traveller"
    assert "plans changed" in entry.text


def test_undo_withdraws_a_pending_approval(app, world):
    app.play(world.saga("a b", b={"approval": True}))
    (approval,) = app.approvals()
    app.undo(RUN, by="ops")
    with pytest.raises(DecisionError):
        app.approve(approval.id, by="ops")
    app.recover()

    app.expect("compensated", "+a -a")


def test_the_owner_obeys_an_undo_made_while_it_runs(boot, world):
    app, ops = boot(), boot()
    world.script("b", Fault(then=lambda: ops.orchestrator.undo(RUN, by="ops")))
    app.play(world.saga("a b c"))

    app.expect("compensated", "+a +b -b -a")


def test_undo_of_a_run_that_has_not_begun_makes_no_call(app, world):
    app.start(world.saga("a"), run_id=RUN)
    app.undo(RUN, by="ops")
    app.recover()

    app.expect("compensated", "")


@in_memory
def test_a_decision_on_no_run_is_refused(app):
    with pytest.raises(RunNotFound):
        app.undo("nowhere", by="ops")
    with pytest.raises(RunNotFound):
        app.resolve("nowhere", "a", "leave", by="ops")


def test_a_call_retried_by_a_person_while_its_scope_is_open_is_made():
    checks, paid = [False, True], []

    @compensable(compensate=lambda: None, check=lambda: checks.pop(0), on_failure="ask")
    def pay():
        paid.append("once")

    orchestrator = Orchestrator(MemoryLedger())
    with orchestrator.scope("r") as scope:
        with pytest.raises(Failed):
            pay()
        orchestrator.resolve("r", "pay", "retry", by="support")
        compensable(compensability="read_only", name="look")(lambda: None)()  # any commit reads the decision in
    assert (scope.report.status, paid) == ("completed", ["once"])
