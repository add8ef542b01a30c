"""Entering a scope again: what matches an earlier call or approval, and what does not."""

import pytest

from amends import (
    AmbiguousCall,
    ApprovalRequired,
    MemoryLedger,
    Orchestrator,
    OutcomeUnknown,
    Paused,
    RunBusy,
    RunClosed,
    RunMismatch,
    SagaFailed,
    Transient,
    compensable,
)
from amends.testing import FakeClock
from support.app import RUN
from support.processes import PATIENCE, in_thread
from support.world import PAUSED


def first_entry(app, *calls):
    with app.scope() as scope:
        answers = [app.attempt(tool, item, call_id=call_id) for tool, item, call_id in calls]
        scope.suspend()
    return answers


def test_an_approved_call_is_made_on_re_entry_and_only_once(app, world):
    hotel = world.tool("hotel", approval=True)
    (asked,) = first_entry(app, (hotel, "Ritz", "call-1"))
    assert app.approvals() == [asked.approval]
    app.grant()
    app.recover()
    app.expect("waiting", "")

    with app.scope():
        assert app.call(hotel, item="Ritz", call_id="call-2") == "hotel-1"
        assert isinstance(app.attempt(hotel, "Ritz", call_id="call-3"), ApprovalRequired)
    app.expect("waiting", "+hotel")


def test_other_arguments_inherit_no_approval(app, world):
    hotel = world.tool("hotel", approval=True)
    first_entry(app, (hotel, "Ritz", "call-1"))
    app.grant()
    with app.scope():
        assert isinstance(app.attempt(hotel, "Savoy", call_id="call-1"), ApprovalRequired)

    app.expect("waiting", "")
    assert [approval.arguments for approval in app.approvals()] == [{"item": "Savoy"}]


def test_asking_again_while_an_approval_is_pending_makes_no_second_request(app, world):
    hotel = world.tool("hotel", approval=True)
    first_entry(app, (hotel, "Ritz", None), (hotel, "Ritz", None))
    first_entry(app, (hotel, "Ritz", "call-3"))

    assert len(app.approvals()) == 1


def test_a_call_approved_before_the_exit_but_never_made_is_not_completed(app, world):
    with app.scope():
        app.attempt(world.tool("hotel", approval=True))
        app.grant()

    app.expect("waiting", "")


def test_a_rejected_call_is_an_open_failure(app, world):
    hotel = world.tool("hotel", approval=True)
    first_entry(app, (world.tool("flight"), "", None), (hotel, "Ritz", None))
    app.reject(app.approvals()[0].id, by="ops", note="too dear")
    with pytest.raises(SagaFailed), app.scope():
        answer = app.attempt(hotel, "Ritz")

    assert "too dear" in str(answer)
    app.expect("compensated", "+flight -flight")


def test_approvals_of_one_tool_answered_out_of_order_reach_their_own_calls(app, world):
    hotel = world.tool("hotel", approval=True, on_failure="skip")
    a, b, c = first_entry(app, *[(hotel, item, None) for item in "abc"])
    app.approve(c.approval.id, by="ops")
    app.reject(a.approval.id, by="ops")
    app.approve(b.approval.id, by="ops")
    with app.scope():
        answers = [app.attempt(hotel, item) for item in "cab"]

    assert (answers[0], answers[2]) == ("hotel-1", "hotel-2")
    assert isinstance(answers[1], Exception)
    app.expect("completed", "+hotel +hotel", succeeded="hotel#2 hotel#3")


@pytest.mark.parametrize(
    ("replay", "item", "call_id", "answer"),
    [
        (None, "Osaka", "call-1", "flight-1"),
        (False, "Osaka", "call-1", "flight-1"),
        (True, "Osaka", "call-2", "flight-1"),
        (False, "Osaka", "call-2", "flight-2"),
        (None, "Lima", "call-1", "flight-2"),
        (True, "Lima", "call-1", "flight-2"),
    ],
)
def test_what_matches_an_earlier_call(app, world, replay, item, call_id, answer):
    flight = world.tool("flight")
    first_entry(app, (flight, "Osaka", "call-1"))
    with app.scope(replay=replay):
        assert app.call(flight, item, call_id=call_id) == answer

    app.expect("completed", "+flight" if answer == "flight-1" else "+flight +flight")


@pytest.mark.parametrize("ids", [(None, None), ("call-1", "call-2")])
def test_an_equal_call_that_may_be_a_replay_is_ambiguous(app, world, ids):
    flight = world.tool("flight")
    first_entry(app, (flight, "Osaka", ids[0]))
    with app.scope(), pytest.raises(AmbiguousCall, match="flight-1") as caught:
        app.call(flight, "Osaka", call_id=ids[1])

    assert caught.value.result == "flight-1"
    assert world.effects == "+flight"


def test_on_replay_the_nth_equal_call_matches_the_nth_whatever_comes_between(app, world):
    flight = world.tool("flight")
    first_entry(app, *[(flight, item, None) for item in "aba"])
    with app.scope(replay=True):
        answers = [app.call(flight, item) for item in "baaa"]

    assert answers == ["flight-2", "flight-1", "flight-3", "flight-4"]


def test_a_paused_call_goes_on_under_its_key(app, world):
    hotel = world.tool("hotel", retry=1)
    world.script("hotel", PAUSED)
    first_entry(app, (hotel, "Ritz", "call-1"))
    with app.scope():
        app.call(hotel, "Ritz", call_id="call-1")

    step = app.expect("completed", "+hotel", succeeded="hotel").steps["hotel"]
    assert world.keys() == [step.key] * 2


def test_a_later_entry_compensates_what_an_earlier_one_did(boot, world):
    flight = world.tool("flight")
    first_entry(boot(), (flight, "Osaka", None))
    with (app := boot(tools=[flight])).scope() as scope:
        app.call(world.tool("hotel"))
        scope.abort("no")

    app.expect("compensated", "+flight +hotel -hotel -flight")


def test_a_scope_is_not_entered_where_its_earlier_calls_could_not_be_compensated(boot, world):
    first_entry(boot(), (world.tool("flight"), "Osaka", None))
    with pytest.raises(RunMismatch, match="flight"), (app := boot()).scope():
        app.call(world.tool("hotel"))

    app.expect("waiting", "+flight")


def test_a_finished_scope_replays_its_calls_and_refuses_new_ones(app, world):
    flight = world.tool("flight")
    with app.scope():
        app.call(flight, "Osaka")
    with app.scope(replay=True):
        assert app.call(flight, "Osaka") == "flight-1"
        assert isinstance(app.attempt(flight, "Lima"), RunClosed)

    app.expect("completed", "+flight")


def test_a_compensated_call_is_not_replayed_as_if_it_stood(app, world):
    flight = world.tool("flight")
    with app.scope() as scope:
        app.call(flight, "Osaka")
        scope.abort("no")
    with pytest.raises(RunClosed), app.scope(replay=True):
        app.call(flight, "Osaka")

    app.expect("compensated", "+flight -flight")


def test_an_open_scope_has_one_owner(boot, world):
    app, other = boot(), boot()

    def enter():
        with other.scope():
            pass

    with app.scope():
        assert isinstance(in_thread(enter).exception(PATIENCE), RunBusy)
        assert other.recover() == []
        app.call(world.tool("flight"))
    app.expect("completed", "+flight")


def test_a_saga_and_a_scope_cannot_share_an_id(app, world):
    app.play(saga := world.saga("flight"))
    with pytest.raises(RunMismatch), app.scope(RUN):
        pass
    with app.scope("chat"):
        pass
    with pytest.raises(RunMismatch):
        app.run(saga, run_id="chat")


def test_a_call_that_pauses_after_its_scope_has_ended_goes_on_when_that_is_entered_again():
    replies, made = [Paused(), Transient(retry_after=60), ConnectionResetError()], []

    @compensable(compensate=lambda: None, idempotent=True)
    def book():
        if replies:
            raise replies.pop()
        made.append("book")

    clock = FakeClock()
    orchestrator = Orchestrator(MemoryLedger(), clock=clock)
    with orchestrator.scope("r"), pytest.raises(OutcomeUnknown):
        book()
    clock.advance(61)
    (report,) = orchestrator.recover()
    assert [todo.reason for todo in report.todo] == ["caller"]

    with orchestrator.scope("r") as scope:
        pass
    assert (scope.report.status, made) == ("completed", ["book"])


def test_reads_that_need_approval_do_not_ask_in_turn_for_ever(app, world):
    read = world.tool("read", compensability="read_only", approval=True)
    for _ in range(3):
        with app.scope():
            answers = [app.attempt(read, item) for item in ("first", "second")]
        if pending := app.approvals():
            app.approve(pending[0].id, by="support")
    assert (answers[0].result, answers[1]) == ("read-1", "read-2")
    app.expect("completed", "+read +read")
