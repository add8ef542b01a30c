"""Runs under `recover` and `work`, where no caller would notice a call that hangs or exits."""

import sys
import threading

import pytest

from amends import Saga
from support.app import RUN, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE, eventually, in_thread
from support.world import Fault

pytestmark = in_memory


def move_all(app, way, until):
    if way == "recover":
        in_thread(app.recover).result(PATIENCE)
        return
    stop = threading.Event()
    worker = in_thread(app.work, stop, concurrency=1)
    eventually(lambda: until() or worker.done())
    stop.set()
    worker.result(PATIENCE)


@pytest.mark.parametrize("way", ["recover", "work"])
def test_a_hung_call_meets_the_default_timeout_and_a_person_is_told(boot, world, monkeypatch, way):
    monkeypatch.setattr("amends.define.call.DEFAULT_TIMEOUT", 0.2)
    told, world.asynchronous = [], False
    app = boot(on_attention=told.append)
    world.hold("flight")
    app.start(world.saga("flight"), run_id=RUN)
    app.start(world.saga("hotel", Saga("stay")), run_id="stay")
    move_all(app, way, lambda: told and app.report("stay").status == "completed")

    assert [(report.run_id, report.unresolved) for report in told] == [(RUN, ["flight"])]
    assert world.effects == "+hotel"


def test_recovery_moves_runs_side_by_side(app):
    everyone = threading.Barrier(40)
    saga = Saga("meet").step("meet", lambda: everyone.wait(PATIENCE), compensate=lambda: None)
    run_ids = [app.start(saga, run_id=f"run-{number:02}") for number in range(40)]

    assert sorted((report.run_id, report.status) for report in app.recover()) == [(id, "completed") for id in run_ids]


def test_recovery_puts_one_question_at_a_time_to_an_approver(boot, world):
    def approver(approval):
        if not at_the_prompt.acquire(blocking=False):
            return False
        threading.Event().wait(0.01)
        at_the_prompt.release()
        return True

    at_the_prompt, app = threading.Lock(), boot(approver=approver)
    saga = world.saga("flight", flight={"approval": True})
    for _ in range(4):
        app.start(saga)
    assert [report.status for report in app.recover()] == ["completed"] * 4


@pytest.mark.parametrize("way", ["recover", "work"])
def test_a_step_that_exits_is_unknown_and_stops_no_other_run(app, world, way):
    world.asynchronous = False
    world.script("flight", Fault(then=lambda: sys.exit(2)))
    app.start(world.saga("flight", flight={"fails_on": Exception}), run_id=RUN)
    app.start(world.saga("hotel", Saga("stay")), run_id="stay")
    move_all(app, way, lambda: {app.report(id).status for id in (RUN, "stay")} == {"needs_attention", "completed"})

    assert (app.report(RUN).unresolved, app.report("stay").status) == (["flight"], "completed")
    assert "SystemExit: 2" in str(app.report(RUN))


@sync_only
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_step_that_exits_on_our_thread_does_not_end_its_caller(app, world, asynchronous):
    world.asynchronous = asynchronous
    world.script("flight", Fault(then=sys.exit))
    app.play(world.saga("flight", flight={"timeout": 60, "lookup": world.lookup}))
    app.expect("completed", "+flight")
