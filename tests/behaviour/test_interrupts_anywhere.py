"""Ctrl-C strikes wherever the main thread is, inside the library too."""

import gc
import inspect
import itertools
import sys
import threading
from contextvars import copy_context
from functools import partial

import pytest

import amends
from amends import Compensation, RunNotFound, Saga, compensable, current
from amends.testing import FakeClock
from support.app import RUN, sync_only
from support.interrupts import can_take_a_signal
from support.ledgers import in_memory
from support.processes import PATIENCE, eventually

pytestmark = [sync_only, in_memory]
UNGUARDED = ("__del__", "__exit__")  # Python runs a handler before their first line, where no code can catch it.


@pytest.fixture
def interrupt_a_threads_start(monkeypatch):
    """Interrupts the next start of a thread, before it begins or once `begun` says that it has."""
    start = threading.Thread.start

    def arm(begun=None):
        def interrupted(thread):
            monkeypatch.setattr(threading.Thread, "start", start)
            if begun:
                start(thread)
                begun()
            raise KeyboardInterrupt

        monkeypatch.setattr(threading.Thread, "start", interrupted)

    return arm


def interrupted(work):
    """Runs `work` on a thread, so that a hang fails the test."""

    def run():
        with pytest.raises(KeyboardInterrupt):
            work()
        ended.set()

    ended = threading.Event()
    threading.Thread(target=run, daemon=True).start()
    assert ended.wait(PATIENCE), "it hangs"


def test_a_call_whose_thread_had_just_begun_is_watched(boot, world, interrupt_a_threads_start):
    def policy(proposal):
        if proposal.kind == "action":
            interrupt_a_threads_start(gate.wait_for_caller)

    gate = world.hold("flight")
    app = boot(policy=policy)
    interrupted(lambda: app.play(world.saga("flight", flight={"timeout": 60, "lookup": world.lookup})))
    assert app.report(RUN).status != "compensated"

    gate.open()
    eventually(lambda: app.report(RUN).status == "compensated")
    app.expect("compensated", "+flight -flight")


def test_a_call_whose_thread_never_began_is_not_unknown(boot, world, interrupt_a_threads_start):
    app = boot(policy=lambda proposal: interrupt_a_threads_start())
    interrupted(lambda: app.play(world.saga("flight", flight={"timeout": 60})))
    app.expect("compensated", "")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_parallel_step_that_never_began_is_not_waited_for(app, world, interrupt_a_threads_start):
    def play():
        with app.scope("starts the thread that renews leases"):
            interrupt_a_threads_start()
            app.play(world.saga("flight", Saga("s", parallel=True)), independent=True)

    interrupted(play)
    gc.collect()
    assert world.effects == ""


def test_an_interrupt_between_a_call_and_its_outcome_leaves_nothing_to_wait_for(boot, world):
    class Interrupting(FakeClock):
        struck = False

        def now(self):
            if world.effects and not self.struck:
                self.struck = True
                raise KeyboardInterrupt
            return super().now()

    def agent():
        with app.scope():
            app.call(world.tool("flight", lookup=world.lookup))

    app = boot(clock=Interrupting())
    interrupted(agent)
    app.expect("compensated", "+flight -flight")


def interrupt_at(moment, work):
    """Interrupts `work` at one of the moments where Python runs signal handlers. Returns False if it had fewer."""
    moments, package = itertools.count(), amends.__path__[0]

    def strike(frame, event, argument):
        is_ours = frame.f_code.co_filename.startswith(package) and frame.f_code.co_name not in UNGUARDED
        if is_ours and can_take_a_signal(event, argument) and not is_closing(frame, event) and next(moments) == moment:
            raise KeyboardInterrupt

    def is_closing(frame, event):
        """Python reports a generator's or a coroutine's resumption as a call, even to close it."""
        return event == "call" and frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)

    sys.setprofile(strike)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("way", ["run", "run with a timeout", "resume", "recover", "scope"])
def test_an_interrupt_at_any_moment_leaves_a_run_that_recovery_ends(boot, clock, way):
    booked, timeout = set(), 60 if way == "run with a timeout" else None

    @compensable(
        compensate=Compensation(lambda: booked.discard(current().run_id), idempotent=True),
        idempotent=True,
        lookup=lambda: current().run_id in booked or None,
        timeout=timeout,
    )
    def room() -> None:
        booked.add(current().run_id)

    def play(run_id):
        if way == "scope":
            with orchestrator.scope(run_id):
                room()
        elif way == "recover":
            orchestrator.recover()
        else:
            orchestrator.run(saga, run_id=run_id)

    saga = Saga("trip").step("room", room)
    orchestrator = boot(sagas=[saga], tools=[room]).orchestrator

    def has_ended(run_id):
        clock.advance(3600)
        orchestrator.recover()
        try:
            status = orchestrator.report(run_id).status
        except RunNotFound:
            status = "compensated"
        return status == ("completed" if run_id in booked else "compensated")

    for moment in itertools.count():
        run_id = f"trip-{moment}"
        if way in ("resume", "recover"):
            orchestrator.start(saga, run_id=run_id)
        context = copy_context()
        if not context.run(interrupt_at, moment, partial(play, run_id)):
            break
        assert (
            context.run(orchestrator.run, Saga("next").step("s", lambda: 1, compensate=lambda: None)).status
            == "completed"
        )
        eventually(partial(has_ended, run_id))
    assert moment > 100
