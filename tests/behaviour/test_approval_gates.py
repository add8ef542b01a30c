"""Approvals, policy, checks, fees and windows."""

import contextlib
import threading
from datetime import timedelta
from decimal import Decimal

import pytest

from amends import AmendsError, DecisionError, MemoryLedger, Orchestrator, Saga, compensable
from support.app import RUN
from support.ledgers import in_memory
from support.processes import PATIENCE, in_thread
from support.steps import ASK, broken
from support.world import BUSY, LOST_REPLY, REFUSED


def test_an_approval_shows_what_is_asked(boot, world, clock):
    app = boot(approval_ttl=timedelta(hours=1))
    app.play(world.saga("hotel", hotel=ASK), {"item": "suite"}, context={"tenant": "acme"})

    (approval,) = boot().approvals()
    assert (approval.run_id, approval.step, approval.kind) == (RUN, "hotel", "action")
    assert (approval.arguments, approval.context) == ({"item": "suite"}, {"tenant": "acme"})
    assert not approval.irreversible
    assert approval.expires_at.timestamp() == pytest.approx(clock.now() + 3600, abs=0.01)
    assert app.report(RUN).todo[0].approval == approval


def test_a_parked_run_asks_once_and_tells_a_person_once(boot, world):
    told, saga = [], world.saga("hotel", hotel=ASK)
    app = boot(on_attention=told.append)
    app.play(saga)
    asked = app.approvals()
    app.play(saga)
    app.recover()

    assert app.approvals() == asked
    assert [report.todo[0].approval for report in told] == asked


@in_memory
@pytest.mark.parametrize(("item", "status"), [("suite", "waiting"), ("bunk", "completed")])
def test_a_hook_decides_whether_to_ask(app, world, item, status):
    saga = world.saga("hotel", hotel={"approval": lambda item: item == "suite"})
    assert app.play(saga, {"item": item}).status == status


@in_memory
@pytest.mark.parametrize("where", ["approval", "approver"])
def test_a_gate_that_raises_lets_nothing_through(boot, world, where):
    app = boot(approver=lambda approval: broken()) if where == "approver" else boot()
    report = app.play(world.saga("hotel", hotel={"approval": broken if where == "approval" else True}))

    assert world.calls == []
    assert report.status != "completed"


@pytest.mark.parametrize(
    ("answer", "status", "effects"),
    [(True, "completed", "+a +b"), (False, "compensated", "+a -a"), (None, "waiting", "+a")],
)
def test_an_approver_decides_inline(boot, world, answer, status, effects):
    async def approver(approval):
        return answer if approval.step == "b" else broken()

    (app := boot(approver=approver)).play(world.saga("a b", b=ASK))
    app.expect(status, effects)


@in_memory
@pytest.mark.parametrize("answer", ["no", 1, ["yes"]], ids=repr)
def test_only_true_approves(boot, world, answer):
    boot(approver=lambda approval: answer).play(world.saga("hotel", hotel=ASK))
    assert world.calls == []


def test_one_grant_covers_the_attempts_of_its_call(boot, world):
    asked = []
    app = boot(approver=lambda approval: asked.append(approval) or True)
    world.script("hotel", BUSY, LOST_REPLY)
    app.play(world.saga("hotel", hotel=ASK | {"idempotent": True}))

    app.expect("completed", "+hotel")
    assert len(asked) == 1


@pytest.mark.parametrize(("first", "second", "effects"), [("approve", "reject", "+hotel"), ("reject", "approve", "")])
def test_the_first_decision_stands(app, world, first, second, effects):
    app.play(world.saga("hotel", hotel=ASK))
    (approval,) = app.approvals()
    getattr(app, first)(approval.id, by="ops")
    with pytest.raises(DecisionError):
        getattr(app, second)(approval.id, by="finance")
    app.recover()

    app.expect("completed" if effects else "compensated", effects)


def race(*moves):
    """Make the moves at one moment; give the indexes of those that were accepted."""
    line, accepted = threading.Barrier(len(moves)), []

    def make(index):
        line.wait(PATIENCE)
        with contextlib.suppress(DecisionError):
            moves[index]()
            accepted.append(index)

    for racer in [in_thread(make, index) for index in range(len(moves))]:
        racer.result(PATIENCE)
    return accepted


def test_two_decisions_that_race_have_one_outcome(boot, world):
    one, other = boot(), boot()
    one.play(world.saga("hotel", hotel=ASK))
    asked = one.approvals()[0].id
    accepted = race(lambda: one.approve(asked, by="ops"), lambda: other.reject(asked, by="ops"))
    one.recover()

    assert (accepted, world.effects) in [([0], "+hotel"), ([1], "")]
    assert [entry.type for entry in one.history(RUN)].count("approval_decided") == 1


def test_two_workers_that_expire_one_approval_have_one_outcome(boot, world, clock):
    saga = world.saga("flight hotel", hotel=ASK)
    one, other = boot(sagas=[saga]), boot(sagas=[saga])
    one.play(saga)
    clock.advance(timedelta(days=4))
    race(one.recover, other.recover)

    one.expect("compensated", "+flight -flight")
    assert [entry.type for entry in one.history(RUN)].count("turned_back") == 1


def test_an_expired_approval_cannot_be_granted(app, world, clock):
    app.play(world.saga("hotel", hotel=ASK))
    (approval,) = app.approvals()
    clock.advance(timedelta(days=4))

    assert app.approvals() == []
    with pytest.raises(DecisionError):
        app.approve(approval.id, by="ops")


def test_a_grant_not_used_in_time_is_void(app, world, clock):
    app.play(world.saga("hotel", hotel=ASK))
    app.grant()
    clock.advance(timedelta(days=4))
    app.recover()

    assert world.calls == []
    assert app.report(RUN).status != "completed"


@pytest.mark.parametrize("approval_id", ["", "nonsense", RUN, "' OR 1=1 --"])
@in_memory
def test_an_unknown_approval_id_changes_nothing(app, world, approval_id):
    before = app.play(world.saga("hotel", hotel=ASK))
    with pytest.raises(AmendsError):
        app.approve(approval_id, by="ops")
    assert app.report(RUN) == before


def test_approvals_answered_out_of_order_each_reach_their_own_call(app, world):
    skip = ASK | {"on_failure": "skip"}
    app.play(world.saga("a b c", Saga("trip", parallel=True), a=ASK, b=skip, c=ASK))
    ids = {approval.step: approval.id for approval in app.approvals()}
    app.approve(ids["c"], by="ops")
    app.recover()
    app.expect("waiting", "+c")

    app.reject(ids["b"], by="ops")
    app.approve(ids["a"], by="ops")
    app.recover()
    app.expect("completed", "+c +a", failed="b")


def test_approvals_are_listed_by_run(app, world):
    for run_id in ("one", "two"):
        app.play(world.saga("hotel", hotel=ASK), run_id=run_id)

    assert sorted(approval.run_id for approval in app.approvals()) == ["one", "two"]
    assert [approval.run_id for approval in app.approvals("two")] == ["two"]


@in_memory
def test_policy_sees_every_action_and_compensation(boot, world):
    seen = []
    world.script("hotel", REFUSED)
    app = boot(policy=seen.append, auto_approve_cost=10)
    app.play(world.saga("flight hotel", flight={"undo": {"cost": 5}}), {"item": "x"}, context={"a": 1})

    assert [(p.step, p.kind, p.compensability) for p in seen] == [
        ("flight", "action", "conditional"),
        ("hotel", "action", "automatic"),
        ("flight", "compensation", "conditional"),
    ]
    assert seen[0].arguments == {"item": "x"}
    last = seen[-1]
    assert (last.run_id, last.context, last.cost) == (RUN, {"a": 1}, 5)
    assert last.arguments == {"item": "x", "result": "flight-1"}
    assert last.report.steps["hotel"].status == "failed"


@in_memory
@pytest.mark.parametrize(
    ("verdict", "approval", "status"),
    [
        (lambda: None, False, "completed"),
        (lambda: None, True, "waiting"),
        (lambda: "ask", False, "waiting"),
        (lambda: "deny", True, "compensated"),
        (lambda: "Deny!", False, "compensated"),
        (broken, False, "compensated"),
    ],
)
def test_the_strictest_gate_wins(boot, world, verdict, approval, status):
    app = boot(policy=lambda proposal: verdict())
    app.play(world.saga("hotel", hotel={"approval": approval}))

    app.expect(status, "+hotel" if status == "completed" else "")


def test_a_denied_compensation_goes_to_a_person(boot, world):
    app = boot(policy=lambda proposal: "deny" if proposal.kind == "compensation" else None)
    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel"))

    app.expect("needs_attention", "+flight", unresolved="flight")


def test_policy_is_judged_before_each_attempt(boot, world):
    app = boot(policy=lambda proposal: "deny" if world.calls else None)
    world.script("hotel", BUSY)
    app.play(world.saga("hotel"))

    app.expect("compensated", "", failed="hotel")


@pytest.mark.parametrize("check", [lambda: False, broken], ids=["false", "raises"])
def test_a_failed_check_fails_an_action_with_no_effect(app, world, check):
    app.play(world.saga("flight hotel", hotel={"check": check}))

    app.expect("compensated", "+flight -flight", failed="hotel")


def test_check_runs_after_the_approval_and_before_each_attempt(app, world):
    checked = []
    saga = world.saga("hotel", hotel=ASK | {"check": lambda: checked.append(len(world.calls))})
    world.script("hotel", BUSY)
    app.play(saga)
    assert checked == []

    app.grant()
    app.play(saga)
    app.expect("completed", "+hotel")
    assert checked == [0, 1]


def test_a_failed_check_says_nothing_of_an_earlier_unknown_attempt(app, world):
    world.script("hotel", LOST_REPLY)
    app.play(world.saga("hotel", hotel={"idempotent": True, "check": lambda: not world.calls}))

    app.expect("needs_attention", "+hotel", unresolved="hotel")


def turn_back(app, world, **undo):
    world.script("hotel", REFUSED)
    app.play(world.saga("flight hotel", flight={"undo": undo}))


@pytest.mark.parametrize(("fee", "asks"), [(0, False), (25, False), (Decimal("25.01"), True)])
def test_a_fee_above_the_limit_needs_approval(boot, world, fee, asks):
    turn_back(app := boot(auto_approve_cost=25), world, cost=fee)
    if asks:
        app.expect("waiting", "+flight")
        assert [(a.kind, a.cost) for a in app.approvals()] == [("compensation", fee)]
        app.grant()
        app.recover()

    report = app.expect("compensated", "+flight -flight")
    assert report.steps["flight"].cost == fee
    assert not fee or str(fee) in str(report)


@pytest.mark.parametrize(("later", "asked_again"), [(80, True), (50, False), (20, False)])
def test_a_fee_that_rises_after_its_approval_is_asked_again(app, world, later, asked_again):
    fee = 50
    turn_back(app, world, cost=lambda: fee)
    app.grant()
    fee = later
    app.recover()

    assert [approval.cost for approval in app.approvals()] == ([80] if asked_again else [])
    assert world.effects == ("+flight" if asked_again else "+flight -flight")


def test_a_fee_is_judged_afresh_before_each_attempt(app, world):
    world.script("undo flight", BUSY)
    turn_back(app, world, cost=lambda: 40 * world.calls.count("undo flight"))

    app.expect("waiting", "+flight")
    assert app.approvals()[0].cost == 40


@in_memory
@pytest.mark.parametrize("cost", [broken, lambda: float("nan"), lambda: "free"])
def test_a_fee_that_cannot_be_told_is_not_taken_for_none(app, world, cost):
    turn_back(app, world, cost=cost)

    assert world.effects == "+flight"
    assert app.report(RUN).todo


@pytest.mark.parametrize(("later", "effects"), [(3599, "+flight -flight"), (3601, "+flight")])
def test_after_its_window_a_compensation_goes_to_a_person(app, world, clock, later, effects):
    app.play(world.saga("flight", flight={"undo": {"window": timedelta(hours=1)}}))
    clock.advance(later)
    app.undo(RUN, by="ops")
    app.recover()

    app.expect("compensated" if later < 3600 else "needs_attention", effects)


def test_a_window_that_closes_during_an_approval_still_counts(app, world, clock):
    turn_back(app, world, window=60, cost=5)
    clock.advance(61)
    app.grant()
    app.recover()

    app.expect("needs_attention", "+flight")


def test_a_call_approved_while_on_attention_runs_is_made():
    @compensable(compensate=lambda: None, approval=True)
    def pay():
        return "paid"

    def on_attention(report):
        orchestrator.approve(report.todo[0].approval.id, by="support")

    orchestrator = Orchestrator(MemoryLedger(), on_attention=on_attention)
    with orchestrator.scope("r"):
        assert pay() == "paid"
