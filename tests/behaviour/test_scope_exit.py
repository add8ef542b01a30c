"""How a scope ends: the ledger decides, whatever errors the framework swallowed."""

import contextlib
import dataclasses
import threading

import pytest

from amends import ApprovalRequired, Paused, RunClosed, SagaFailed
from support.app import RUN, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE, in_thread
from support.world import LOST_REPLY, LOST_REQUEST, PAUSED, REFUSED


class AgentError(Exception):
    pass


@pytest.mark.parametrize(
    ("happens", "status", "effects", "raised"),
    [
        ("", "completed", "+flight", None),
        ("abort", "compensated", "+flight -flight", None),
        ("abort approval suspend failure", "compensated", "+flight -flight", None),
        ("approval", "waiting", "+flight", None),
        ("suspend", "waiting", "+flight", None),
        ("pause", "waiting", "+flight", None),
        ("suspend unknown failure", "waiting", "+flight +car", None),
        ("exception", "compensated", "+flight -flight", AgentError),
        ("exception failure", "compensated", "+flight -flight", AgentError),
        ("exception unknown", "needs_attention", "+flight +car -flight", AgentError),
        ("unknown", "needs_attention", "+flight +car", SagaFailed),
        ("unknown failure", "needs_attention", "+flight +car", SagaFailed),
        ("failure", "compensated", "+flight -flight", SagaFailed),
        ("failure commit", "completed", "+flight", None),
        ("unknown commit", "needs_attention", "+flight +car", SagaFailed),
    ],
)
def test_the_exit_table(app, world, happens, status, effects, raised):
    calls = {"failure": ("hotel", REFUSED), "unknown": ("car", LOST_REPLY), "pause": ("ask", PAUSED)}
    with pytest.raises(raised) if raised else contextlib.nullcontext(), app.scope() as scope:
        app.call(world.tool("flight"))
        for event, (name, fault) in calls.items():
            if event in happens:
                world.script(name, fault)
                app.attempt(world.tool(name))
        if "approval" in happens:
            app.attempt(world.tool("suite", approval=True))
        if "commit" in happens:
            scope.commit()
        if "suspend" in happens:
            scope.suspend()
        if "abort" in happens:
            scope.abort("changed my mind")
        if "exception" in happens:
            raise AgentError

    assert scope.report == app.expect(status, effects)


@pytest.mark.parametrize("signal", [ApprovalRequired, Paused])
def test_a_wait_that_the_framework_lets_through_compensates_nothing(app, world, signal):
    world.script("hotel", PAUSED)
    with contextlib.suppress(signal), app.scope():
        app.call(world.tool("flight"))
        app.call(world.tool("hotel", approval=signal is ApprovalRequired))

    app.expect("waiting", "+flight")
    assert world.calls.count("hotel") == (signal is Paused)


def test_an_exception_goes_on_with_the_report_as_a_note(app, world):
    with pytest.raises(AgentError) as caught, app.scope() as scope:
        app.call(world.tool("flight"))
        raise AgentError

    assert str(scope.report) in "\n".join(caught.value.__notes__)


@pytest.mark.parametrize(
    ("options", "then", "status"),
    [
        ({}, "Ritz", "completed"),
        ({}, "Savoy", "compensated"),
        ({"on_failure": "skip"}, "Savoy", "completed"),
        ({"compensability": "read_only"}, "Savoy", "completed"),
    ],
)
def test_a_failure_is_open_until_an_equal_call_succeeds(app, world, options, then, status):
    hotel = world.tool("hotel", **options)
    world.script("hotel", REFUSED)
    with contextlib.suppress(SagaFailed), app.scope():
        app.attempt(hotel, "Ritz")
        app.call(hotel, then)

    app.expect(status, "+hotel" if status == "completed" else "+hotel -hotel")


@pytest.mark.parametrize(
    ("fault", "decision", "status", "effects"),
    [
        (LOST_REPLY, "happened", "completed", "+flight +hotel +mail"),
        (LOST_REQUEST, "did_not_happen", "compensated", "+flight -flight"),
    ],
)
def test_once_an_unknown_call_is_settled_the_table_goes_on(app, world, fault, decision, status, effects):
    world.script("hotel", fault)
    with pytest.raises(SagaFailed), app.scope():
        for tool in (world.tool("flight"), world.tool("hotel"), world.tool("mail", defer=True)):
            app.attempt(tool)
    app.decide("hotel", decision, result="hotel-1" if decision == "happened" else None)
    app.recover()

    app.expect(status, effects)


@sync_only
@pytest.mark.parametrize("aborted", [False, True])
def test_the_exit_waits_for_calls_in_flight(app, world, aborted):
    gate = world.hold("hotel")
    with app.scope() as scope:
        call = in_thread(world.tool("hotel"))
        gate.wait_for_caller()
        threading.Timer(0.03, gate.open).start()
        if aborted:
            scope.abort("no")

    app.expect(*(("compensated", "+hotel -hotel") if aborted else ("completed", "+hotel")))
    call.exception(PATIENCE)


@pytest.mark.parametrize("trouble", ["failure", "exception"])
def test_in_a_chat_successes_stand(app, world, trouble):
    world.script("hotel", REFUSED)
    with contextlib.suppress(AgentError), app.scope(atomic=False):
        app.call(world.tool("flight"))
        app.attempt(world.tool("hotel"))
        if trouble == "exception":
            raise AgentError

    app.expect("completed", "+flight", succeeded="flight", failed="hotel")


@pytest.mark.parametrize("how", ["abort", "undo"])
def test_only_abort_and_undo_turn_a_chat_back(app, world, how):
    with app.scope(atomic=False) as scope:
        app.call(world.tool("flight"))
        if how == "abort":
            scope.abort("no")
    if how == "undo":
        app.undo(RUN, by="traveller")
        app.recover()

    app.expect("compensated", "+flight -flight")


def test_recovery_makes_a_chats_call_that_is_approved_later(boot, world):
    hotel = world.tool("hotel", approval=True)
    with (app := boot()).scope(atomic=False):
        app.attempt(hotel, "Ritz")
    app.grant()
    boot(tools=[hotel]).recover()

    assert world.effects == "+hotel"
    assert (app.step("hotel").status, app.step("hotel").arguments) == ("succeeded", {"item": "Ritz"})


@pytest.mark.parametrize(("deadline", "seconds"), [(None, 72 * 3600), (600, 600)])
@pytest.mark.parametrize("atomic", [True, False])
def test_a_waiting_scope_is_left_alone_until_its_deadline(app, world, clock, atomic, deadline, seconds):
    with app.scope(atomic=atomic, deadline=deadline) as scope:
        app.call(world.tool("flight"))
        scope.suspend()
    clock.advance(seconds - 1)
    assert app.recover() == []
    app.expect("waiting", "+flight")

    clock.advance(2)
    app.recover()
    app.expect(*(("compensated", "+flight -flight") if atomic else ("completed", "+flight")))


def test_a_scope_past_its_deadline_takes_no_more_calls(app, world, clock):
    with pytest.raises(SagaFailed), app.scope(deadline=60):
        app.call(world.tool("flight"))
        clock.advance(61)
        assert isinstance(app.attempt(world.tool("hotel")), RunClosed)

    app.expect("compensated", "+flight -flight")


def test_on_unknown_compensate_turns_a_scope_back(app, world):
    world.script("hold", LOST_REPLY)
    with pytest.raises(SagaFailed), app.scope():
        app.call(world.tool("flight"))
        app.attempt(world.tool("hold", compensate=world.sweep("hold"), on_unknown="compensate"))

    assert app.report(RUN).status == "compensated"
    assert sorted(world.effects.split()) == ["+flight", "+hold", "-flight", "-hold"]


def test_a_chat_with_an_unknown_call_is_not_completed(app, world):
    world.script("hotel", LOST_REPLY)
    with pytest.raises(SagaFailed), app.scope(atomic=False):
        app.call(world.tool("flight"))
        app.attempt(world.tool("hotel"))

    app.expect("needs_attention", "+flight +hotel", succeeded="flight", unresolved="hotel")


def test_an_abort_past_a_pivot_compensates_nothing(app, world):
    with app.scope() as scope:
        app.call(world.tool("flight"))
        app.call(world.tool("hotel", pivot=True))
        scope.abort("no")

    app.expect("needs_attention", "+flight +hotel")


def test_a_scope_whose_approval_expires_turns_back(app, world, clock):
    with app.scope():
        app.call(world.tool("flight"))
        app.attempt(world.tool("hotel", approval=True))
    clock.advance(72 * 3600 + 1)
    app.recover()

    app.expect("compensated", "+flight -flight")


@pytest.mark.parametrize(("gate", "status"), [("approver", "completed"), ("policy", "compensated")])
def test_a_scopes_calls_pass_the_orchestrators_gates(boot, world, gate, status):
    app = boot(approver=lambda approval: True, policy=lambda proposal: "deny" if gate == "policy" else "ask")
    with contextlib.suppress(SagaFailed), app.scope():
        app.attempt(world.tool("hotel"))

    app.expect(status, "+hotel" if status == "completed" else "")


@in_memory
def test_a_frozen_exception_leaves_its_scope_with_the_report(app):
    @dataclasses.dataclass(frozen=True)
    class Declined(Exception):
        code: int

    with pytest.raises(Declined, match=RUN), app.orchestrator.scope(RUN):
        raise Declined(51)


def test_a_paused_call_that_its_framework_refuses_is_a_failure(app, world):
    world.script("hotel", PAUSED)
    with pytest.raises(SagaFailed), app.scope() as scope:
        app.call(world.tool("flight"))
        assert isinstance(app.attempt(world.tool("hotel"), call_id="call-2"), Paused)
        scope.refuse("call-2", "the user said no")
    assert "the user said no" in str(app.expect("compensated", "+flight -flight", failed="hotel"))
