"""A run outlives a deploy, on its own version and under any gate that was added."""

import pytest

from amends import Saga, SagaFailed
from support.app import RUN
from support.steps import ASK
from support.world import SHUT_DOWN, raising


@pytest.mark.parametrize("resumed_by", ["recover", "run"])
def test_a_run_stays_on_the_version_it_began_with(boot, world, resumed_by):
    old = world.saga("flight hotel", hotel=ASK)
    new = world.saga("train tent", Saga("trip", version=2))
    boot().play(old)
    (app := boot(sagas=[old, new])).grant()
    app.recover() if resumed_by == "recover" else app.play(new)

    app.expect("completed", "+flight +hotel")


@pytest.mark.parametrize(
    ("deployed", "cause"),
    [
        (None, "trip"),
        ("version 2", "version"),
        ("plane hotel car", "flight"),
        ("flight hotel", "car"),
        ("flight visa hotel car", "visa"),
        ("hotel flight car", "flight"),
    ],
)
def test_a_deploy_that_changes_the_steps_blocks_the_run_visibly(boot, world, deployed, cause):
    old = world.saga("flight hotel car", hotel=ASK)
    boot().play(old)
    boot().grant()
    if deployed == "version 2":
        sagas = [world.saga("flight hotel car", Saga("trip", version=2))]
    else:
        sagas = [world.saga(deployed)] if deployed else []

    (report,) = boot(sagas=sagas).recover()
    assert cause in " ".join(todo.text for todo in report.todo)
    assert world.effects == "+flight"

    (app := boot(sagas=[old])).recover()
    app.expect("completed", "+flight +hotel +car")


@pytest.mark.parametrize(
    ("gate", "status"),
    [
        ({"approval": True}, "waiting"),
        ({"cost": 20}, "waiting"),
        ({"check": lambda: False}, "needs_attention"),
        ({"reread": lambda: "edited"}, "needs_attention"),
        ({"window": 60}, "needs_attention"),
    ],
)
def test_a_gate_added_by_a_deploy_guards_a_run_that_began_before_it(boot, world, clock, gate, status):
    boot().play(world.saga("flight"))
    clock.advance(61)
    boot().undo(RUN, by="ops")

    (app := boot(sagas=[world.saga("flight", flight={"undo": gate})])).recover()
    app.expect(status, "+flight")


def test_an_approval_added_to_a_tool_guards_its_queued_call(boot, world):
    with (app := boot()).scope() as scope:
        app.call(world.tool("mail", defer=True))
        scope.suspend()

    with (app := boot(tools=[world.tool("mail", defer=True, approval=True)])).scope():
        pass
    app.expect("waiting", "")
    app.grant()
    app.recover()
    app.expect("completed", "+mail")


def test_an_approval_for_a_call_that_a_person_left_does_not_keep_its_scope_waiting(boot, world, clock):
    def pay(**gate):
        tool = world.tool("pay", idempotent=True, retry=3, **gate)
        with (app := boot(tools=[tool])).scope():
            app.attempt(tool, call_id="1")
        return app

    world.script("pay", SHUT_DOWN)
    with pytest.raises(SystemExit):
        pay()
    clock.advance(3600)
    app = pay(approval=True)
    app.decide("pay", "leave")
    with pytest.raises(SagaFailed):
        pay(approval=True)

    assert (app.report(RUN).status, world.effects) == ("closed", "+pay")


def test_an_error_whose_class_is_gone_can_be_read_and_recovered(boot, world):
    class VendorError(Exception):
        def __reduce__(self):
            raise AssertionError("errors are stored as text")

    world.script("hotel", raising(lambda: VendorError("no rooms")))
    boot().play(world.saga("flight hotel", flight={"undo": ASK}, hotel={"fails_on": VendorError}))

    app = boot(sagas=[world.saga("flight hotel", flight={"undo": ASK})])
    assert "VendorError: no rooms" in app.step("hotel").error
    app.grant()
    app.recover()
    app.expect("compensated", "+flight -flight")
