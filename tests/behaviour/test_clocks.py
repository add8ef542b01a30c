"""Clocks that jump forward, and clocks that an application's tests have frozen."""

import threading
import time

import pytest

from amends import RunBusy
from support.app import RUN, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE, in_thread
from support.world import BUSY

pytestmark = in_memory


class SteppingClock:
    offset = 0.0

    def now(self):
        return time.time() + self.offset

    def pause(self, seconds):
        return seconds


def expect_to_be_left_alone(owner, other, world, jump):
    saga, gate = world.saga("flight", flight={"idempotent": True}), world.hold("flight")
    running = in_thread(owner.play, saga)
    gate.wait_for_caller()
    jump()
    with pytest.raises(RunBusy):
        other.play(saga)
    assert other.recover() == []

    gate.open()
    running.result(PATIENCE)
    owner.expect("completed", "+flight")
    assert world.calls == ["flight"]


def test_an_orchestrator_never_takes_a_run_that_it_is_driving(app, world, clock):
    expect_to_be_left_alone(app, app, world, lambda: clock.advance(3600))


@sync_only
def test_nor_does_another_in_that_process_even_if_no_lease_can_be_renewed(boot, world, ledger, monkeypatch):
    time_machine = pytest.importorskip("time_machine")
    monkeypatch.setattr(ledger, "renew", lambda *arguments: None)
    with time_machine.travel(time.time()) as traveller:
        expect_to_be_left_alone(boot(clock=None), boot(clock=None), world, lambda: traveller.shift(3600))


@sync_only
def test_an_owner_whose_machine_has_just_woken_gets_a_moment_to_renew(boot, world):
    clock = SteppingClock()
    expect_to_be_left_alone(boot(clock=clock), boot(clock=clock), world, lambda: setattr(clock, "offset", 3600))


@pytest.mark.parametrize("library", ["freezegun", "time_machine"])
def test_a_back_off_ends_under_a_frozen_clock(boot, world, library):
    freezer = pytest.importorskip(library)
    frozen = freezer.freeze_time("2030-01-01") if library == "freezegun" else freezer.travel(1.9e9, tick=False)
    app, ended = boot(clock=None), threading.Event()
    world.script("flight", BUSY)
    with frozen:
        in_thread(app.play, world.saga("flight")).add_done_callback(lambda _: ended.set())
        assert ended.wait(PATIENCE)
    assert (app.report(RUN).status, world.calls) == ("completed", ["flight", "flight"])
