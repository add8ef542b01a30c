"""Decorated tools called inside a scope."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from amends import (
    AmendsError,
    Deferred,
    Failed,
    InvalidInput,
    MemoryLedger,
    NestedCall,
    NoActiveRun,
    Orchestrator,
    OutcomeUnknown,
    RunClosed,
    SagaFailed,
    compensable,
    current,
    tool_call,
)
from amends.testing import FakeClock, bare
from support.app import RUN, async_only, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE, exit_code, fork, in_thread
from support.steps import TICKET
from support.world import LOST_REPLY, REFUSED, raising


@in_memory
def test_a_tool_outside_a_run_is_refused(app, world):
    with pytest.raises(NoActiveRun, match="flight"):
        app.call(world.tool("flight"))
    assert world.calls == []


@in_memory
def test_bare_lets_a_unit_test_call_a_tool(app, world):
    with bare(key="key-1", context={"tenant": "acme"}):
        assert app.call(world.tool("flight")) == "flight-1"
        assert compensable(compensability="read_only", name="who")(lambda: current().context)() == {"tenant": "acme"}
    assert (world.keys(), app.runs()) == (["key-1"], [])


@sync_only
def test_a_tool_called_after_its_scope_ended_is_refused(app, world):
    with app.scope():
        straggler = contextvars.copy_context()
    with pytest.raises(RunClosed):
        straggler.run(world.tool("flight"))
    app.expect("completed", "")


def test_each_call_is_a_step_and_is_durable_before_the_tool_returns(boot, world):
    app, reader, flight = boot(), boot(), world.tool("flight")
    with app.scope() as scope:
        assert app.call(flight, "Osaka") == "flight-1"
        assert reader.step("flight").status == "succeeded"
        assert app.call(flight, item="Osaka") == "flight-2"

    assert scope.report == app.expect("completed", "+flight +flight", succeeded="flight flight#2")
    assert [step.arguments for step in scope.report.steps.values()] == [{"item": "Osaka"}] * 2


def test_calls_with_one_custom_key_are_one_step(app, world):
    flight = world.tool("flight", idempotency_key=lambda: "order-7")
    with app.scope():
        assert [app.call(flight, "Osaka"), app.call(flight, item="Osaka")] == ["flight-1"] * 2
        with pytest.raises(AmendsError, match="order-7"):
            app.call(flight, "Lima")

    assert (world.effects, world.keys()) == ("+flight", ["order-7"])


def test_a_failing_tool_raises_its_own_exception_and_nothing_turns_back_yet(app, world):
    error, hotel = LookupError("sold out"), world.tool("hotel", fails_on=LookupError)
    world.script("hotel", raising(lambda: error))
    with app.scope():
        app.call(world.tool("flight"))
        assert app.attempt(hotel) is error
        assert world.effects == "+flight"
        app.call(hotel)

    app.expect("completed", "+flight +hotel")


def test_asking_again_for_a_call_whose_reply_was_lost_makes_no_second_effect(app, world):
    hotel = world.tool("hotel")
    world.script("hotel", LOST_REPLY)
    with pytest.raises(SagaFailed), app.scope():
        answers = [app.attempt(hotel, "Ritz"), app.attempt(hotel, item="Ritz")]

    assert all(isinstance(answer, OutcomeUnknown) and "hotel" in str(answer) for answer in answers)
    app.expect("needs_attention", "+hotel", unresolved="hotel")


@pytest.mark.parametrize("safety", ["lookup", "idempotent"])
def test_a_lost_reply_that_can_be_settled_never_reaches_the_agent(app, world, safety):
    world.script("hotel", LOST_REPLY)
    with app.scope():
        hotel = world.tool("hotel", **{safety: world.lookup if safety == "lookup" else True})
        assert app.call(hotel) == "hotel-1"

    app.expect("completed", "+hotel")


def test_bad_arguments_from_a_model_are_refused_before_the_call(app, world):
    with app.scope() as scope:
        with pytest.raises(InvalidInput, match="item"):
            app.call(world.tool("flight"), item=["Osaka"])
        scope.commit()
    assert world.calls == []


@pytest.mark.parametrize("way_in", ["saga", "scope"])
@pytest.mark.parametrize("inner", ["irreversible", "read_only"])
def test_only_a_read_only_tool_may_be_called_inside_a_step(app, world, inner, way_in):
    world.asynchronous = False
    tool, answers = world.tool("inner", compensability=inner), []

    @compensable(compensate=lambda: None)
    def outer() -> None:
        try:
            answers.append(tool())
        except NestedCall as refusal:
            answers.append(refusal)

    if way_in == "saga":
        app.play(world.saga("").step("outer", outer))
    else:
        with app.scope():
            app.call(outer)

    if inner == "read_only":
        assert answers == ["inner-1"]
    else:
        assert isinstance(answers[0], NestedCall)
        assert world.calls == []


@sync_only
def test_bind_carries_the_scope_to_foreign_threads(app, world):
    flight = world.tool("flight")
    with app.scope() as scope, ThreadPoolExecutor(4) as pool:
        assert isinstance(pool.submit(flight).exception(), NoActiveRun)
        results = dict(zip("abcdefgh", pool.map(scope.bind(flight), "abcdefgh"), strict=True))

    steps = app.expect("completed", " ".join(["+flight"] * 8)).steps.values()
    assert {step.arguments["item"]: step.result for step in steps} == results
    assert len(set(world.keys())) == 8


@async_only
def test_concurrent_scopes_and_tasks_keep_their_calls_apart(app, world):
    flight = world.tool("flight")

    async def chat(name):
        async with app.orchestrator.scope(name) as scope:
            results = await asyncio.gather(*(flight(f"{name}{n}") for n in range(3)))
        steps = scope.report.steps.values()
        assert {step.arguments["item"]: step.result for step in steps} == {
            f"{name}{n}": result for n, result in enumerate(results)
        }

    async def main():
        await asyncio.gather(*map(chat, "abc"))

    asyncio.run(main())
    assert len(set(world.keys())) == 9


@async_only
def test_parallel_calls_with_one_custom_key_make_one_effect(app, world):
    flight = world.tool("flight", idempotency_key=lambda: "order-7")

    async def main():
        async with app.orchestrator.scope(RUN):
            return await asyncio.gather(flight(), flight(), flight())

    assert asyncio.run(main()) == ["flight-1"] * 3
    app.expect("completed", "+flight")


@sync_only
def test_a_pivot_waits_for_calls_in_flight(app, world):
    gate = world.hold("hotel", lands=False, raises=Failed)
    with pytest.raises(SagaFailed), app.scope():
        hotel = in_thread(world.tool("hotel"))
        gate.wait_for_caller()
        ticket = in_thread(world.tool("ticket", **TICKET))
        with pytest.raises(TimeoutError):
            ticket.result(0.05)
        gate.open()
        assert isinstance(hotel.exception(PATIENCE), Failed)
        assert isinstance(ticket.exception(PATIENCE), AmendsError)

    app.expect("compensated", "")


@pytest.mark.parametrize(
    ("fault", "atomic", "allowed"),
    [(LOST_REPLY, True, False), (LOST_REPLY, False, False), (REFUSED, True, False), (REFUSED, False, True)],
)
def test_a_pivot_is_refused_while_something_is_amiss(app, world, fault, atomic, allowed):
    world.script("hotel", fault)
    with app.scope(atomic=atomic) as scope:
        app.attempt(world.tool("hotel"))
        answer = app.attempt(world.tool("ticket", **TICKET))
        scope.suspend()

    assert ("ticket" in world.calls) == allowed
    assert answer == "ticket-1" if allowed else "hotel" in str(answer)


@pytest.mark.parametrize("turned_back_by", ["abort", "undo"])
def test_an_agent_that_carries_on_after_the_run_turned_back_is_refused(boot, world, turned_back_by):
    app, ops = boot(), boot()
    with contextlib.suppress(SagaFailed), app.scope() as scope:
        app.call(world.tool("flight"))
        scope.abort("no") if turned_back_by == "abort" else ops.undo(RUN, by="ops")
        assert isinstance(app.attempt(world.tool("hotel")), RunClosed)
        with contextlib.suppress(AmendsError):
            scope.commit()

    app.expect("compensated", "+flight -flight")


def test_depends_on_names_tools(app, world):
    world.script("undo hotel", REFUSED)
    with app.scope() as scope:
        flight = world.tool("flight")
        for tool in (world.tool("car"), flight, flight, world.tool("hotel", depends_on=["flight"])):
            app.call(tool)
        scope.abort("no")

    effects = "+car +flight +flight +hotel -car"
    app.expect("needs_attention", effects, unresolved="flight flight#2 hotel")


@pytest.mark.parametrize("commits", [True, False])
def test_a_deferred_call_is_made_only_if_the_scope_commits(app, world, commits):
    with app.scope() as scope:
        receipt = app.call(world.tool("mail", defer=True, **TICKET), "itinerary")
        app.call(world.tool("flight"))
        if not commits:
            scope.abort("no")

    assert isinstance(receipt, Deferred)
    assert "mail" in str(receipt)
    app.expect(*(("completed", "+flight +mail") if commits else ("compensated", "+flight -flight")))


def test_a_deferred_call_that_fails_turns_the_run_back(app, world):
    world.script("b", REFUSED)
    with pytest.raises(SagaFailed), app.scope():
        for name in "abc":
            app.call(world.tool(name, defer=True))
        app.call(world.tool("flight"))

    app.expect("compensated", "+flight +a -a -flight", failed="b")


def test_a_deferred_call_is_approved_after_the_commit(boot, world):
    mail = world.tool("mail", defer=True, compensability="irreversible")
    with (app := boot()).scope():
        app.call(mail, "itinerary")
        assert app.approvals() == []
    app.expect("waiting", "")

    app.grant()
    boot(tools=[mail]).recover()
    assert app.expect("completed", "+mail").steps["mail"].arguments == {"item": "itinerary"}


def test_proposing_a_pivot_waits_for_the_calls_in_flight():
    async def chat():
        booking = asyncio.Event()

        @compensable(compensate=lambda: None)
        async def book():
            booking.set()
            await asyncio.sleep(0.01)

        @compensable(compensability="irreversible", approval=False)
        async def mail(): ...

        async def propose():
            await booking.wait()
            with tool_call("call-2", proposal=True):
                await mail()

        async with Orchestrator(MemoryLedger()).scope("r"):
            await asyncio.gather(book(), propose())

    assert exit_code(fork(lambda: asyncio.run(chat()))) == 0  # in a child, because it would block its loop for good


def test_an_equal_call_that_comes_while_an_outcome_is_being_stored_is_its_own_step():
    seats, storing, stored = [], threading.Event(), threading.Event()

    class Slow(MemoryLedger):
        def write(self, writes, now):
            if seats:
                storing.set()
                stored.wait(5)
            return super().write(writes, now)

    @compensable(compensate=lambda: None)
    async def book() -> int:
        seats.append(None)
        return len(seats)

    async def agent():
        async with Orchestrator(Slow()) as orchestrator, orchestrator.scope():
            first = asyncio.create_task(book())
            await asyncio.to_thread(storing.wait, 5)
            second = asyncio.create_task(book())
            await asyncio.sleep(0)
            stored.set()
            return await first, await second

    assert asyncio.run(agent()) == (1, 2)


@sync_only
def test_proposing_a_deferred_call_does_not_queue_it(app, world):
    with app.scope(), tool_call("call-1", proposal=True):
        assert compensable(compensate=lambda: None, defer=True, name="mail")(lambda: None)() is None
    assert app.expect("completed", "").steps == {}


@pytest.mark.parametrize(("idempotent", "retry", "attempts"), [(True, 2, 2), (True, 1, 1), (False, 2, 1)])
def test_a_cancelled_call_that_is_asked_for_again_is_repeated_only_if_that_is_safe(idempotent, retry, attempts):
    keys, reached = [], asyncio.Event()

    @compensable(compensate=lambda: None, idempotent=idempotent, retry=retry)
    async def pay() -> str:
        keys.append(current().key)
        if len(keys) == 1:
            reached.set()
            await asyncio.Event().wait()
        return "paid"

    async def agent():
        async with Orchestrator(MemoryLedger(), clock=FakeClock()).scope():
            first = asyncio.create_task(pay())
            await reached.wait()
            first.cancel()
            await asyncio.wait([first])
            await pay()

    with contextlib.nullcontext() if attempts == 2 else pytest.raises(OutcomeUnknown):
        asyncio.run(agent())
    assert keys == keys[:1] * attempts
