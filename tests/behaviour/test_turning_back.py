"""The order of compensations, parallel steps, pivots and deadlines."""

from datetime import timedelta

import pytest

from amends import DecisionError, Saga
from support.app import RUN
from support.ledgers import Tapped, in_memory
from support.processes import PATIENCE, eventually, in_thread
from support.steps import ASK, TICKET
from support.world import LOST_REPLY, REFUSED, Fault

PARALLEL = Saga("trip", parallel=True)


@in_memory
@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, "-c -b -a"),
        ({"a": {"priority": 1}}, "-a -c -b"),
        ({"c": {"priority": -1}}, "-b -a -c"),
        ({"a": {"priority": 1}, "b": {"priority": 2}}, "-b -a -c"),
        ({"a": {"priority": 9}, "b": {"depends_on": ["a"]}}, "-b -a -c"),
        ({"a": {"priority": 9}, "b": {"priority": 5}, "c": {"depends_on": ["a"]}}, "-c -a -b"),
    ],
)
def test_order_is_by_dependency_then_priority_then_latest(app, world, options, order):
    world.script("last", REFUSED)
    app.play(world.saga("a b c last", **options))

    app.expect("compensated", f"+a +b +c {order}")


@pytest.mark.parametrize("stuck", ["failed", "unknown", "awaiting approval"])
def test_a_stuck_step_holds_up_only_what_it_depends_on(app, world, stuck):
    c = {"depends_on": ["b"], "undo": {"approval": stuck == "awaiting approval"}}
    world.script("last", REFUSED)
    world.script("undo c", REFUSED if stuck == "failed" else Fault(lands=False, raises=OSError))
    app.play(world.saga("free a b c last", b={"depends_on": ["a"]}, c=c))

    status = "waiting" if stuck == "awaiting approval" else "needs_attention"
    app.expect(status, "+free +a +b +c -free", compensated="free", unresolved="a b c")


def test_using_a_result_is_a_dependency(app, world):
    def hotel(flight: str) -> str:
        raise ConnectionError

    app.play(world.saga("car flight").step("hotel", hotel, compensate=world.undo("hotel")))
    app.expect("needs_attention", "+car +flight -car", unresolved="flight hotel")


def test_a_dependency_holds_through_a_read_only_step(app, world):
    world.script("hotel", LOST_REPLY)
    seats = {"compensability": "read_only", "depends_on": ["flight"]}
    app.play(world.saga("flight seats hotel", seats=seats, hotel={"depends_on": ["seats"]}))

    app.expect("needs_attention", "+flight +seats +hotel")


def test_a_mitigable_step_is_corrected_not_called_undone(app, world):
    world.script("car", REFUSED)
    app.play(world.saga("flight mail car", mail={"correct": world.undo("mail")}))

    report = app.expect("compensated", "+flight +mail -mail -flight", corrected="mail", compensated="flight")
    assert "correct" in str(report).lower()
    assert ["mail" in incident for incident in report.incidents] == [True]


def test_of_three_parallel_calls_all_are_settled_before_the_report(app, world):
    slow, bad = world.hold("slow"), world.hold("bad", lands=False, raises=REFUSED.raises)
    running = in_thread(app.play, world.saga("quick bad slow", PARALLEL))
    slow.wait_for_caller()
    eventually(lambda: app.step("quick").status == "succeeded")
    bad.open()
    eventually(lambda: app.step("bad").status == "failed")
    assert not running.done()
    assert app.report(RUN).status == "compensating"

    slow.open()
    report = running.result(PATIENCE)
    assert (report.status, sorted(report.compensated)) == ("compensated", ["quick", "slow"])
    assert sorted(world.effects.split()) == ["+quick", "+slow", "-quick", "-slow"]


def test_a_parallel_step_waits_for_what_it_depends_on(app, world):
    gate = world.hold("a")
    running = in_thread(app.play, world.saga("a b c", PARALLEL, b={"depends_on": ["a"]}))
    eventually(lambda: world.effects == "+c")
    gate.open()
    running.result(PATIENCE)

    app.expect("completed", "+c +a +b")


@pytest.mark.parametrize("kind", ["pivot", "mitigable", "irreversible"])
def test_a_step_that_cannot_be_taken_back_runs_alone(app, world, kind):
    options = {
        "pivot": {"pivot": True},
        "mitigable": {"correct": world.undo("b")},
        "irreversible": TICKET | {"pivot": True},
    }[kind]
    a, b = world.hold("a"), world.hold("b")
    running = in_thread(app.play, world.saga("a b c", PARALLEL, b=options))
    a.wait_for_caller()
    assert app.step("b").status == app.step("c").status == "pending"
    a.open()
    b.wait_for_caller()
    assert app.step("c").status == "pending"
    b.open()
    running.result(PATIENCE)

    app.expect("completed", "+a +b +c")


def test_parallel_compensations_go_one_priority_level_at_a_time(app, world):
    high, last = {"priority": 1}, {"depends_on": ["a", "b", "low"]}
    world.script("last", REFUSED)
    a, b = world.hold("undo a"), world.hold("undo b")
    running = in_thread(app.play, world.saga("a b low last", PARALLEL, a=high, b=high, last=last))
    a.wait_for_caller()
    b.wait_for_caller()
    a.open()
    eventually(lambda: app.step("a").compensation == "succeeded")
    assert "undo low" not in world.calls
    b.open()

    assert running.result(PATIENCE).status == "compensated"
    assert world.effects.endswith("-a -b -low")


def test_a_parallel_saga_keeps_its_priorities_when_a_decision_arrives_during_a_commit(boot, world, ledger):
    last = {"depends_on": ["high", "low"]}
    saga = world.saga("high low last", PARALLEL, high={"priority": 1}, low={"undo": ASK}, last=last)
    world.script("last", REFUSED)
    world.script("undo high", REFUSED)
    (app := boot()).play(saga)
    app.grant()

    def decide(commit):
        if commit == 1:  # It holds the intent to undo `low`.
            in_thread(app.decide, "high", "retry").result(PATIENCE)

    boot(Tapped(ledger, before=decide), sagas=[saga]).recover()

    calls = [(entry.type, entry.step) for entry in app.history(RUN) if entry.type in ("intent", "outcome")]
    assert calls[-4:] == [("intent", "high"), ("outcome", "high"), ("intent", "low"), ("outcome", "low")]
    assert (app.report(RUN).status, world.effects.split()[2:]) == ("compensated", ["-high", "-low"])


@pytest.mark.parametrize("pivot", [{"pivot": True}, TICKET], ids=["stated", "irreversible"])
def test_past_a_pivot_nothing_is_compensated(app, world, pivot):
    world.script("mail", REFUSED)
    app.play(world.saga("flight ticket mail", ticket=pivot, mail=TICKET))

    app.expect("needs_attention", "+flight +ticket", compensated="")
    with pytest.raises(DecisionError):
        app.undo(RUN, by="ops")


def test_a_pivot_that_fails_turns_the_run_back(app, world):
    world.script("ticket", REFUSED)
    app.play(world.saga("flight ticket", ticket=TICKET))

    app.expect("compensated", "+flight -flight", failed="ticket")


def test_while_a_pivot_is_unknown_nothing_is_compensated(app, world):
    world.script("ticket", LOST_REPLY)
    app.play(world.saga("flight ticket", ticket=TICKET))
    app.recover()

    app.expect("needs_attention", "+flight +ticket", compensated="")


def test_an_irreversible_step_with_a_correction_is_no_pivot(app, world):
    world.script("car", REFUSED)
    app.play(world.saga("flight mail car", mail=TICKET | {"correct": world.undo("mail")}))

    app.expect("compensated", "+flight +mail -mail -flight", corrected="mail")


@pytest.mark.parametrize("deadline", [60, timedelta(minutes=1)])
def test_a_deadline_turns_back_and_compensations_have_their_own_time(app, world, clock, deadline):
    slow = Fault(then=lambda: clock.advance(25))
    for call in ("a", "b", "c", "undo c", "undo b"):
        world.script(call, slow)
    app.play(world.saga("a b c d", Saga("trip", deadline=deadline)))

    assert "deadline" in str(app.expect("compensated", "+a +b +c -c -b -a"))


def test_a_deadline_ends_a_wait_for_approval(app, world, clock):
    app.play(world.saga("flight hotel", Saga("trip", deadline=60), hotel={"approval": True}))
    clock.advance(61)
    app.recover()

    app.expect("compensated", "+flight -flight")
    assert app.approvals() == []


def test_nothing_is_called_when_every_deadline_passes_after_the_end(app, world, clock):
    flight = {"approval": True, "idempotent": 60, "undo": {"window": 60}}
    saga = world.saga("flight", Saga("trip", deadline=60), flight=flight)
    app.play(saga)
    app.grant()
    finished = app.play(saga)
    clock.advance(timedelta(days=400))

    assert app.recover() == []
    assert app.play(saga) == finished == app.expect("completed", "+flight")
    assert world.calls == ["flight"]
