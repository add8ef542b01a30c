"""Ctrl-C strikes wherever the main thread is, inside the library too."""

import gc
import threading

import pytest

from amends import Saga
from amends.testing import FakeClock
from support.app import RUN, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE, eventually

pytestmark = [sync_only, in_memory]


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
            app.play(world.saga("flight", Saga("s", parallel=True)))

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
