"""A run that no definition can move says so to everyone, once, and goes on when one can."""

import queue
import threading

import pytest

from amends import RunMismatch
from support.app import RUN, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE


@pytest.fixture
def saga(boot, world):
    """The definition of a run that has booked its flight, and has just been approved to go on."""
    saga = world.saga("flight hotel", hotel={"approval": True})
    (app := boot(sagas=[saga])).play(saga)
    app.grant()
    return saga


def test_a_blocked_run_needs_attention_and_goes_on_once_a_worker_has_its_definition(boot, world, saga):
    told = []
    boot(sagas=[world.saga("flight car")], on_attention=told.append).recover()

    reader = boot()
    (report,) = reader.runs(status="needs_attention")
    assert (report.todo[0].reason, "now has flight, car" in report.todo[0].text) == ("definition", True)
    assert [(each.status, each.todo[0].text) for each in told] == [("needs_attention", report.todo[0].text)]

    boot(sagas=[saga]).recover()
    reader.expect("completed", "+flight +hotel")


def test_workers_record_and_tell_of_a_blocked_run_once(boot, world, saga, clock):
    told = []
    workers = [boot(sagas=sagas, on_attention=told.append) for sagas in ([world.saga("car")], [world.saga("bus")], [])]
    workers[0].recover()
    revision = workers[0].report(RUN).revision
    for worker in workers * 2:
        clock.advance(60)
        assert [report.status for report in worker.recover()] == ["needs_attention"]

    assert (len(told), workers[0].report(RUN).revision) == (1, revision)


@in_memory
def test_a_later_worker_tells_of_a_run_that_one_without_on_attention_found_blocked(boot, world, saga):
    told = []
    boot(sagas=[world.saga("car")]).recover()
    boot(on_attention=told.append).recover()

    assert [report.todo[0].reason for report in told] == ["definition"]


def test_a_saga_that_a_worker_does_not_know_is_left_to_others_for_one_lease(boot, saga, clock):
    told = []
    stranger = boot(lease=30, on_attention=told.append)
    clock.advance(29)
    (report,) = stranger.recover()
    assert (report.todo[0].reason, stranger.report(RUN).status, told) == ("definition", "running", [])

    clock.advance(2)
    stranger.recover()
    assert (stranger.report(RUN).status, len(told)) == ("needs_attention", 1)


@in_memory
def test_a_definition_that_does_not_fit_leaves_no_gate_behind(boot, world, saga):
    boot(sagas=[world.saga("flight hotel car", hotel={"approval": True, "check": lambda: True})]).recover()
    boot(sagas=[saga]).recover()

    boot().expect("completed", "+flight +hotel")


@sync_only
def test_a_worker_loop_tells_of_a_blocked_run(boot, world, saga):
    told, stop = queue.Queue(), threading.Event()
    worker = threading.Thread(target=boot(sagas=[world.saga("car")], on_attention=told.put).work, args=[stop])
    worker.start()
    try:
        assert told.get(timeout=PATIENCE).status == "needs_attention"
    finally:
        stop.set()
        worker.join()


def test_a_run_that_began_under_a_policy_is_not_moved_by_a_worker_without_one(boot, world):
    saga = world.saga("flight")
    boot(policy=lambda proposal: "deny").start(saga, run_id=RUN)
    lax = boot(sagas=[saga])
    (report,) = lax.recover()
    assert (report.status, [todo.reason for todo in report.todo]) == ("needs_attention", ["definition"])
    with pytest.raises(RunMismatch, match="began under a policy"):
        lax.play(saga)

    strict = boot(sagas=[saga], policy=lambda proposal: "deny")
    strict.recover()
    strict.expect("compensated", "", failed="flight")
