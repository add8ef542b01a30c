"""Ordinary ways of writing Python that must not change what a run does."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from amends import DefinitionError, Failed, InvalidInput, NestedCall, Saga, Transient, compensable
from support.app import RUN, sync_only
from support.ledgers import in_memory
from support.world import LOST_REQUEST, REFUSED, raising

pytestmark = in_memory


def test_a_saga_built_for_each_request_serves_only_its_own_run(app):
    def saga_for(user):
        return Saga("s").step("pay", lambda: made.append(f"+{user}"), compensate=lambda: made.append(f"-{user}"))

    made = []
    for user in ("a", "b", "c"):
        app.start(saga_for(user), run_id=user)
    app.recover()
    app.undo("b", by="ops")
    app.recover()
    assert sorted(made) == ["+a", "+b", "+c", "-b"]


@pytest.mark.parametrize("undone", ["a", "b", "c"])
def test_a_tool_built_for_each_request_undoes_only_its_own_run(app, undone):
    def tool_for(user):
        return compensable(name="pay", compensate=lambda: refunded.append(user))(lambda: None)

    refunded = []
    for user in ("a", "b", "c"):
        with app.scope(user):
            app.call(tool_for(user))
    app.undo(undone, by="ops")
    app.recover()
    assert refunded == [undone]


def test_an_error_that_the_caller_is_handling_is_no_cause_of_a_steps_error(app, world):
    world.script("flight", raising(KeyError))
    try:
        raise TimeoutError("the model was slow")
    except TimeoutError:
        app.play(world.saga("flight", flight={"fails_on": KeyError}))

    assert "slow" not in app.expect("compensated", "", failed="flight").steps["flight"].error


@pytest.mark.parametrize(
    ("after", "status"),
    [("120", "waiting"), (Decimal(120), "waiting"), ("soon", "completed"), (1e12, "compensated")],
)
def test_no_retry_after_makes_a_refusal_unknown_or_a_run_unreadable(app, world, after, status):
    world.script("flight", raising(lambda: Transient("busy", retry_after=after)))
    app.play(world.saga("flight"))
    assert [report.status for report in app.runs()] == [status]


def test_a_call_that_was_returned_unawaited_is_made(app, world):
    async def cancel():
        cancelled.append(True)

    async def undo():
        return cancel()

    cancelled = []
    world.script("hotel", REFUSED)
    assert app.play(world.saga("flight hotel", flight={"compensate": undo})).status == "compensated"
    assert cancelled == [True]


def test_a_frozen_exception_leaves_its_scope_with_the_report(app):
    @dataclasses.dataclass(frozen=True)
    class Declined(Exception):
        code: int

    with pytest.raises(Declined, match=RUN), app.orchestrator.scope(RUN):
        raise Declined(51)


@pytest.mark.parametrize("option", [{"sagas": Saga("s")}, {"tools": len}, {"provide": len}, {"clock": time.time}])
def test_an_option_of_the_wrong_kind_is_named(boot, option):
    with pytest.raises(DefinitionError, match=next(iter(option))):
        boot(**option)


def test_an_argument_of_the_wrong_kind_is_named(app):
    with pytest.raises(InvalidInput, match="saga's name"):
        app.runs(saga=Saga("s"))
    with pytest.raises(DefinitionError, match="stop must be an event"):
        app.work(lambda: True)


def test_a_failure_that_a_lookup_finds_is_no_success(app, world):
    def verify(result):
        if result == "declined":
            raise Failed("declined")

    world.script("pay", LOST_REQUEST)
    app.play(world.saga("pay", pay={"verify": verify, "lookup": lambda: "declined"}))
    app.expect("needs_attention", "", unresolved="pay")


@sync_only
@pytest.mark.parametrize("threaded", [False, True])
def test_bind_does_not_let_a_tool_be_called_inside_a_step(app, world, threaded):
    @compensable(compensate=lambda: None)
    def outer() -> None:
        with ThreadPoolExecutor() as threads, pytest.raises(NestedCall):
            threads.submit(scope.bind(inner)).result() if threaded else bound()

    inner = world.tool("mail")
    with app.scope() as scope:
        bound = scope.bind(inner)
        outer()
    assert world.calls == []


@pytest.mark.parametrize("name", ["policy", "approver", "on_event", "on_attention"])
def test_an_observer_that_could_never_be_called_is_refused(boot, name):
    with pytest.raises(DefinitionError, match=f"'{name}' must take one argument"):
        boot(**{name: lambda: None})
