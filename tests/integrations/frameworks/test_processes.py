"""Scenarios that cross from one process to another. Each child starts afresh, with none of the parent's threads."""

import multiprocessing
import os
import pickle
import signal

import pytest

from amends import Orchestrator
from frameworks.rig import YES, call, rig_for
from frameworks.travel import Travel
from support.processes import exit_code
from support.world import Fault

FRESH = multiprocessing.get_context("forkserver")
FRESH.set_forkserver_preload(["pytest", "amends", "langchain.agents", "agents", "pydantic_ai"])


def _child(work, framework, mode, folder):
    travel = Travel(folder, mode == "async")
    with Orchestrator(travel.ledger, tools=travel.tools) as orchestrator:
        work(rig_for(framework, mode), travel, orchestrator)


@pytest.fixture
def in_new_process(rig, travel):
    def in_new_process(work):
        child = FRESH.Process(target=_child, args=(work, rig.framework, rig.mode, travel.folder), daemon=True)
        child.start()
        child.join(90)  # the first one waits for the frameworks to be imported
        return exit_code(child)

    return in_new_process


def pause(rig, travel, orchestrator):
    chat = rig.talk(orchestrator.scope("trip"), travel.tools, call("flight"), call("mail"))
    (travel.folder / "chat").write_bytes(pickle.dumps(chat))


def resume(rig, travel, orchestrator, answers=None):
    paused = pickle.loads((travel.folder / "chat").read_bytes())
    return rig.talk(orchestrator.scope("trip"), travel.tools, after=paused, answers=answers)


def approve_and_resume(rig, travel, orchestrator):
    resume(rig, travel, orchestrator, {"mail": YES})


def approve_in_the_ledger(rig, travel, orchestrator):
    orchestrator.approve(orchestrator.approvals()[0].id, by="finance")


def _kill_after(travel, service):
    travel.world.script(service, Fault(then=lambda: os.kill(os.getpid(), signal.SIGKILL)))


def _bookings(rig, travel):
    world = travel.world
    options = {name: {"compensate": world.undo(name), "lookup": world.lookup} for name in ("flight", "hotel")}
    return rig.integration.protect([rig.tool(travel.plain(name)) for name in options], options)


def die_after_the_hotel(rig, travel, orchestrator):
    _kill_after(travel, "hotel")
    rig.talk(orchestrator.scope("trip"), _bookings(rig, travel), call("flight"), call("hotel"))


def test_an_approval_is_answered_from_a_new_process(rig, travel, orchestrator, in_new_process):
    assert in_new_process(pause) == 0
    assert travel.world.effects == "+flight"

    assert in_new_process(approve_and_resume) == 0
    assert in_new_process(approve_and_resume) == 0

    report = orchestrator.report("trip")
    assert travel.world.effects == "+flight +mail"
    assert (report.status, report.steps["mail"].approver) == ("completed", "support")


def test_an_approval_given_in_the_ledger_by_another_process_lets_the_agent_go_on(rig, travel, in_new_process):
    with Orchestrator(travel.ledger) as orchestrator:
        pause(rig, travel, orchestrator)
        assert in_new_process(approve_in_the_ledger) == 0

        chat = resume(rig, travel, orchestrator)

        assert (travel.world.effects, chat.told["mail"]) == ("+flight +mail", "mail-1")
        assert orchestrator.report("trip").steps["mail"].approver == "finance"


def test_a_killed_agent_is_turned_back_by_recovery(rig, travel, in_new_process):
    assert in_new_process(die_after_the_hotel) == -signal.SIGKILL
    assert travel.world.effects == "+flight +hotel"

    with Orchestrator(travel.ledger, tools=_bookings(rig, travel)) as orchestrator:
        (report,) = orchestrator.recover()

    assert (travel.world.effects, report.status) == ("+flight +hotel -hotel -flight", "compensated")


def test_a_killed_agent_that_is_run_again_repeats_nothing(rig, travel, in_new_process):
    assert in_new_process(die_after_the_hotel) == -signal.SIGKILL

    tools = _bookings(rig, travel)
    with Orchestrator(travel.ledger, tools=tools) as orchestrator:
        chat = rig.talk(scope := orchestrator.scope("trip"), tools, call("flight"), call("hotel"))

    assert (travel.world.effects, scope.report.status) == ("+flight +hotel", "completed")
    assert chat.told == {"flight": "flight-1", "hotel": "hotel-1"}
