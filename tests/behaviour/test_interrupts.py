"""Cancellation and KeyboardInterrupt turn a run back, and are then raised again."""

import asyncio
import os
import signal
import sys
import threading
from traceback import extract_stack

import pytest

from amends import DefinitionError, MemoryLedger, Orchestrator, Saga
from support.app import RUN, async_only, sync_only
from support.ledgers import Tapped, on_durable_ledgers
from support.processes import PATIENCE, eventually, exit_code
from support.world import REFUSED, Fault

INTERRUPTED = Fault(raises=KeyboardInterrupt)


def cancel_at(gates, coroutine):
    """Cancel `coroutine` each time it reaches one of `gates`."""

    async def main():
        task = asyncio.create_task(coroutine)
        for gate in gates:
            await asyncio.to_thread(gate.wait_for_caller)
            task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())


@async_only
def test_cancelling_mid_step_compensates_and_the_caller_sees_it(app, world, clock):
    saga = world.saga("flight hotel car", hotel={"lookup": world.lookup, "idempotent": True})
    cancel_at([world.hold("hotel")], app.orchestrator.arun(saga, run_id=RUN))
    app.expect("compensating", "+flight -flight", unresolved="hotel")

    clock.advance(35)  # Until then, the request that was cut off may still land.
    app.recover()
    app.expect("compensated", "+flight -flight")
    assert world.calls == ["flight", "hotel", "undo flight"]


@async_only
def test_a_cancelled_call_is_unknown(app, world):
    cancel_at([world.hold("hotel")], app.orchestrator.arun(world.saga("flight hotel"), run_id=RUN))

    app.expect("needs_attention", "+flight -flight", unresolved="hotel")


@async_only
def test_a_second_cancellation_leaves_at_once_and_recovery_finishes(boot, world, clock):
    flight = {"undo": {"idempotent": True}}
    saga = world.saga("flight hotel", flight=flight, hotel={"lookup": world.lookup})
    gates = [world.hold("hotel"), world.hold("undo flight")]
    cancel_at(gates, boot().orchestrator.arun(saga, run_id=RUN))
    assert world.effects == "+flight"

    clock.advance(3600)
    (other := boot(sagas=[saga])).recover()
    other.expect("compensated", "+flight -flight")


@async_only
def test_a_first_cancellation_does_not_cut_a_compensation_short(app, world):
    world.script("hotel", REFUSED)
    gate = world.hold("undo flight")

    async def main():
        task = asyncio.create_task(app.orchestrator.arun(world.saga("flight hotel"), run_id=RUN))
        await asyncio.to_thread(gate.wait_for_caller)
        task.cancel()
        await asyncio.sleep(0.02)
        gate.open()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    app.expect("compensated", "+flight -flight")


@async_only
def test_a_thread_that_outlives_a_cancellation_is_compensated(app, world):
    world.asynchronous = False
    gate = world.hold("hotel")
    saga = world.saga("hotel", hotel={"settle": 0.03})
    cancel_at([gate], app.orchestrator.arun(saga, run_id=RUN))

    gate.open()
    eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+hotel -hotel")


@async_only
@pytest.mark.parametrize("where", ["in a tool", "between tools"])
def test_cancelling_a_scope_turns_it_back_whatever_else_it_was_told(app, world, clock, where):
    gate = world.hold("hotel")

    async def agent():
        async with app.orchestrator.scope(RUN) as scope:
            await world.tool("flight")()
            if where == "in a tool":
                await world.tool("hotel", lookup=world.lookup)()
            scope.suspend()
            await gate.ahold()

    cancel_at([gate], agent())
    if where == "in a tool":
        app.expect("compensating", "+flight -flight", unresolved="hotel")
        clock.advance(35)  # Until then, the request that was cut off may still land.
        app.recover()
    app.expect("compensated", "+flight -flight")


@async_only
def test_cancelling_recovery_only_lets_go(app, world, clock):
    app.start(world.saga("flight hotel", hotel={"idempotent": True}), run_id=RUN)
    cancel_at([world.hold("hotel")], app.orchestrator.arecover())
    assert world.effects == "+flight"

    eventually(app.recover)  # The run is held until its call in flight has ended.
    app.expect("completed", "+flight +hotel")


@sync_only
def test_keyboard_interrupt_turns_back_and_is_never_retried(app, world):
    world.script("hotel", INTERRUPTED)
    with pytest.raises(KeyboardInterrupt):
        app.play(world.saga("flight hotel car", hotel={"idempotent": True, "lookup": world.lookup}))

    assert sorted(world.calls) == ["flight", "hotel", "undo flight", "undo hotel"]
    assert app.report(RUN).status == "compensated"


@sync_only
def test_a_second_interrupt_during_the_first_ones_write_frees_the_run(boot, ledger, world, request):
    def interrupt_twice(commit):
        if commit == 2:
            raise KeyboardInterrupt
        if commit == 3:  # Another thread may make that write again, while the caller waits for it.
            eventually(lambda: "_take_back" in (each.name for each in extract_stack(sys._current_frames()[caller])))
            signal.pthread_kill(caller, signal.SIGUSR1)
            assert has_left.wait(PATIENCE)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous))
    saga, caller, has_left = world.saga("flight hotel"), threading.get_ident(), threading.Event()
    app = boot(Tapped(ledger, before=interrupt_twice), sagas=[saga])
    with pytest.raises(KeyboardInterrupt):
        app.play(saga)
    has_left.set()

    eventually(lambda: app.orchestrator.ledger.read(RUN).summary.owner is None)
    app.recover()
    app.expect("completed", "+flight +hotel")


@sync_only
def test_a_second_interrupt_leaves_at_once_and_recovery_finishes(app, world):
    saga = world.saga("a b c", b={"undo": {"idempotent": True}}, c={"lookup": world.lookup})
    world.script("c", Fault(lands=False, raises=KeyboardInterrupt))
    world.script("undo b", INTERRUPTED)
    with pytest.raises(KeyboardInterrupt):
        app.play(saga)
    assert world.effects == "+a +b -b"

    app.recover()
    app.expect("compensated", "+a +b -b -a")


@sync_only
def test_interrupting_recovery_only_lets_go(app, world):
    app.start(world.saga("flight hotel", hotel={"idempotent": True}), run_id=RUN)
    world.script("hotel", INTERRUPTED)
    with pytest.raises(KeyboardInterrupt):
        app.recover()
    assert world.calls == ["flight", "hotel"]

    app.recover()
    app.expect("completed", "+flight +hotel")


def test_keyboard_interrupt_in_a_scope_overrides_suspend(app, world):
    with pytest.raises(KeyboardInterrupt), app.scope() as scope:
        app.call(world.tool("flight"))
        scope.suspend()
        raise KeyboardInterrupt

    app.expect("compensated", "+flight -flight")


@on_durable_ledgers
@pytest.mark.parametrize("timeout", [None, 10])
def test_a_real_sigint_turns_the_run_back(boot, world, spawn, timeout):
    saga = world.saga("flight hotel car", hotel={"lookup": world.lookup, "timeout": timeout})

    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world.script("hotel", Fault(then=lambda: os.kill(os.getpid(), signal.SIGINT)))
        world.hold("car")
        with pytest.raises(KeyboardInterrupt):
            boot().play(saga)

    assert exit_code(spawn(interrupted)) == 0
    assert sorted(world.effects.split()) == ["+flight", "+hotel", "-flight", "-hotel"]
    assert boot().report(RUN).status != "completed"


@async_only
@pytest.mark.parametrize("kind", ["saga", "scope"])
def test_compensations_are_shielded_from_an_anyio_cancel_scope(app, world, kind):
    anyio = pytest.importorskip("anyio")
    gate, flight, hotel = world.hold("hotel"), world.tool("flight"), world.tool("hotel", lookup=world.lookup)

    async def book():
        if kind == "saga":
            await app.orchestrator.arun(Saga("trip").step("flight", flight).step("hotel", hotel), run_id=RUN)
        async with app.orchestrator.scope(RUN):
            await flight()
            await hotel()

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(book)
            await asyncio.to_thread(gate.wait_for_caller)
            group.cancel_scope.cancel()
        return world.effects

    assert asyncio.run(main()) == "+flight -flight"


@async_only
def test_a_second_cancellation_leaves_at_once_under_anyio_too(app, world):
    anyio = pytest.importorskip("anyio")
    hotel, undoing = world.hold("hotel"), world.hold("undo flight")
    saga = world.saga("flight hotel", hotel={"lookup": world.lookup})

    async def book(scope):
        with scope:
            await app.orchestrator.arun(saga, run_id=RUN)

    async def main():
        task = asyncio.create_task(book(scope := anyio.CancelScope()))
        await asyncio.to_thread(hotel.wait_for_caller)
        scope.cancel()
        await asyncio.to_thread(undoing.wait_for_caller)
        task.cancel()
        await asyncio.wait([task])
        return world.effects

    assert asyncio.run(main()) == "+flight"


@async_only
@pytest.mark.parametrize("steps", ["async", "sync"])
def test_a_detached_run_records_its_call_in_flight_and_undoes_nothing(app, world, steps):
    world.asynchronous = steps == "async"
    saga, gate = world.saga("flight hotel car"), world.hold("hotel")

    async def main():
        task = asyncio.create_task(app.orchestrator.arun(saga, run_id=RUN, on_cancel="detach"))
        await asyncio.to_thread(gate.wait_for_caller)
        task.cancel()
        await asyncio.sleep(0.02)
        gate.open()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    app.expect("running", "+flight +hotel", succeeded="flight hotel")
    app.recover()
    app.expect("completed", "+flight +hotel +car")


@async_only
def test_an_unknown_on_cancel_is_refused(app, world):
    with pytest.raises(DefinitionError, match="on_cancel must be one of compensate, detach"):
        app.play(world.saga("flight"), on_cancel="leave")
    assert world.calls == []


def test_a_run_cancelled_as_it_is_parked_turns_back_under_its_lease():
    parking, cancelled, taken = threading.Event(), threading.Event(), []

    class Slow(MemoryLedger):
        def write(self, writes, now):
            if writes[0].lease is None and not parking.is_set():
                parking.set()
                assert cancelled.wait(PATIENCE)
            return super().write(writes, now)

    def cancel_flight():
        taken.append(Orchestrator(ledger, sagas=[trip]).recover())

    ledger = Slow()
    trip = Saga("trip").step("flight", lambda: None, compensate=cancel_flight)
    trip = trip.step("mail", lambda: None, compensability="irreversible")

    async def cancel_it():
        running = asyncio.create_task(Orchestrator(ledger).arun(trip, run_id="r"))
        await asyncio.to_thread(parking.wait, PATIENCE)
        running.cancel()
        await asyncio.sleep(0.05)
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(cancel_it())
    assert taken == [[]]
    assert Orchestrator(ledger).report("r").status == "compensated"
