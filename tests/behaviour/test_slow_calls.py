"""Timeouts, threads that outlive them, and which thread a function runs on."""

import asyncio
import contextvars
import os
import socket
import threading

import pytest

from amends import DecisionError, MemoryLedger, Orchestrator, OutcomeUnknown, Saga, compensable, current
from support.app import RUN, async_only, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE, eventually, in_thread
from support.steps import HASTY
from support.world import REFUSED

request_id = contextvars.ContextVar("request_id")


@pytest.fixture
def threaded(world):
    """A world of sync functions, which no runner can stop."""
    world.asynchronous = False
    return world


def test_a_thread_that_succeeds_after_the_run_turned_back_is_compensated(app, threaded):
    gate = threaded.hold("hotel")
    report = app.play(threaded.saga("flight hotel", hotel=HASTY))
    assert (report.status, threaded.effects) == ("needs_attention", "+flight -flight")

    gate.open()
    eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+flight -flight +hotel -hotel")
    assert app.step("hotel").result == "hotel-1"


@pytest.mark.parametrize("way_out", ["idempotent", "lookup", "on_unknown"])
def test_nothing_overlaps_a_call_that_is_still_running(app, threaded, clock, way_out):
    options = {
        "idempotent": {"idempotent": True},
        "lookup": {"lookup": threaded.lookup},
        "on_unknown": {"on_unknown": "compensate", "compensate": threaded.sweep("hotel")},
    }[way_out]
    gate = threaded.hold("hotel")
    app.play(threaded.saga("hotel", hotel=HASTY | options))
    clock.advance(20)
    app.recover()
    assert threaded.calls == ["hotel"]
    assert app.report(RUN).status not in ("completed", "compensated")

    gate.open()
    eventually(lambda: app.report(RUN).status in ("completed", "compensated"))
    assert (app.report(RUN).status, threaded.effects) in [
        ("completed", "+hotel"),
        ("compensated", "+hotel -hotel"),
    ]


def test_a_thread_that_returns_within_settle_lets_the_run_go_on(boot, threaded):
    gate = threaded.hold("hotel")
    app = boot(clock=None, on_event=lambda entry: entry.type == "outcome" and gate.open())
    app.play(threaded.saga("hotel car", hotel={"timeout": 0.03}))

    app.expect("completed", "+hotel +car")


def test_a_slow_compensation_is_not_called_done_before_it_is(app, threaded):
    threaded.script("hotel", REFUSED)
    gate = threaded.hold("undo flight")
    report = app.play(threaded.saga("flight hotel", flight={"undo": HASTY | {"idempotent": True}}))
    assert report.status != "compensated"

    gate.open()
    eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+flight -flight")
    assert threaded.calls.count("undo flight") == 1


def test_an_async_call_that_times_out_is_cancelled_and_unknown(app, world):
    world.asynchronous = True
    world.hold("hotel")
    app.play(world.saga("flight hotel", hotel=HASTY))

    app.expect("needs_attention", "+flight -flight", unresolved="hotel")


def test_an_async_compensation_that_times_out_is_repeated_under_its_key(app, world):
    world.asynchronous = True
    world.script("hotel", REFUSED)
    world.hold("undo flight")
    app.play(world.saga("flight hotel", flight={"undo": {"timeout": 0.1, "idempotent": True}}))

    app.expect("compensated", "+flight -flight")
    first, second = world.keys("undo flight")
    assert first == second


@in_memory
def test_the_timeout_covers_hooks_too(app, world):
    async def hang():
        await asyncio.sleep(60)

    app.play(world.saga("flight hotel", hotel={"timeout": 0.03, "check": hang}))
    app.expect("compensated", "+flight -flight", failed="hotel")


def observe(app, **options):
    """What a sync step sees of its surroundings."""
    seen = {}

    def look() -> None:
        seen.update(thread=threading.current_thread(), request=request_id.get(), call=current())

    def run():
        request_id.set("request-9")
        app.run(Saga("s").step("look", look, compensability="read_only", **options))

    contextvars.copy_context().run(run)
    assert seen["request"] == "request-9"
    return seen


@in_memory
@sync_only
@pytest.mark.parametrize("options", [{}, {"timeout": None}])
def test_a_sync_function_without_a_timeout_stays_on_the_callers_thread(app, options):
    assert observe(app, **options)["thread"] is threading.current_thread()


@in_memory
def test_a_sync_function_with_a_timeout_runs_on_a_daemon_thread(app, clock):
    seen = observe(app, timeout=7)
    assert seen["thread"].daemon
    assert seen["call"].deadline.timestamp() == pytest.approx(clock.now() + 7, abs=0.01)


@in_memory
@async_only
@pytest.mark.parametrize("options", [{}, {"timeout": None}])
def test_the_async_runner_keeps_sync_functions_off_the_loop(app, options):
    assert observe(app, **options)["thread"] is not threading.current_thread()


@in_memory
@pytest.mark.parametrize("asynchronous", [False, True])
def test_either_runner_takes_sync_and_async_functions_and_hooks(app, world, asynchronous):
    ran = []

    def hook(name, answer):
        def plain():
            ran.append(name)
            return answer

        async def coroutine():
            await asyncio.sleep(0)
            return plain()

        return coroutine if asynchronous else plain

    answers = {
        "idempotency_key": "key-1",
        "approval": False,
        "snapshot": 1,
        "check": True,
        "verify": None,
        "record": "flight-1",
        "external_id": "x",
    }
    undo_answers = {"cost": 0, "reread": "flight-1"}
    flight = {name: hook(name, answer) for name, answer in answers.items()}
    flight["undo"] = {name: hook(name, answer) for name, answer in undo_answers.items()}
    world.asynchronous = asynchronous
    world.script("hotel", REFUSED)
    hotel = {"on_failure": hook("on_failure", "compensate")}
    app.play(world.saga("flight hotel", flight=flight, hotel=hotel))

    app.expect("compensated", "+flight -flight")
    assert set(ran) == {*answers, *undo_answers, "on_failure"}


@sync_only
def test_a_call_on_the_callers_thread_is_only_reported_as_overdue(boot, world, clock):
    gate, reader = world.hold("hotel"), boot()
    running = in_thread(boot(lease=600).play, world.saga("hotel"))
    gate.wait_for_caller()
    clock.advance(29)
    assert reader.report(RUN).todo == []
    clock.advance(2)
    (todo,) = reader.report(RUN).todo
    assert all(word in todo.text for word in ("overdue", socket.gethostname(), str(os.getpid())))

    gate.open()
    running.result(PATIENCE)
    reader.expect("completed", "+hotel")


def test_a_late_result_after_an_aborted_scope_is_compensated(app, threaded):
    gate = threaded.hold("hotel")
    with app.scope() as scope:
        assert isinstance(app.attempt(threaded.tool("hotel", **HASTY)), OutcomeUnknown)
        scope.abort("no")
    assert scope.report.status == "needs_attention"

    gate.open()
    eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+hotel -hotel")


def test_a_late_refusal_settles_the_call(app, threaded):
    gate = threaded.hold("hotel", lands=False, raises=REFUSED.raises)
    app.play(threaded.saga("flight hotel", hotel=HASTY))
    with pytest.raises(DecisionError):
        app.decide("hotel", "did_not_happen")

    gate.open()
    eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+flight -flight", failed="hotel")


def test_a_late_result_is_durable_before_its_tool_returns():
    go, landed = threading.Event(), threading.Event()

    class Slow(MemoryLedger):
        def write(self, writes, now):
            bodies = "".join(record.body for write in writes for record in write.records)
            if '"noticed"' in bodies:  # the call ends during the tool's last commit
                go.set()
                threading.Event().wait(0.2)  # for its thread to record that
            elif '"succeeded"' in bodies:
                landed.wait(0.5)
            return super().write(writes, now)

    @compensable(compensate=lambda: None, timeout=0.01, settle=0)
    def book():
        go.wait(5)
        return "booked"

    orchestrator = Orchestrator(Slow(), on_attention=lambda report: None)
    with orchestrator.scope("r"):
        assert book() == "booked"
        stored = orchestrator.report("r").steps["book"].status
        landed.set()
    assert stored == "succeeded"
