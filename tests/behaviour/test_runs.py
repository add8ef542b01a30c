"""Run ids, listings, reports, deploys and observers."""

import logging
import shlex
from datetime import UTC, datetime, timedelta

import pydantic
import pytest

from amends import AmendsError, Compensability, InvalidInput, Report, RunMismatch, RunNotFound, Saga, SagaFailed
from support.app import RUN
from support.ledgers import in_memory, on_sqlite
from support.world import BUSY, LOST_REPLY, REFUSED, Fault, raising

ASK = {"approval": True}


def test_a_finished_run_makes_no_call(boot, world):
    saga = world.saga("flight")
    assert boot().play(saga) == boot().play(saga)
    world.script("flight", REFUSED)
    for _ in range(2):
        with pytest.raises(SagaFailed):
            boot().run(saga, run_id="failing")
    assert world.calls == ["flight", "flight"]


@pytest.mark.parametrize("hook", ["args", "idempotency_key", "approval", "snapshot", "check", "policy"])
def test_a_finished_run_calls_no_hook_either(boot, world, hook):
    calls = []

    def called(*_):
        calls.append(hook)
        return {"args": {}, "idempotency_key": "key-1", "approval": False}.get(hook)

    app = boot(policy=called) if hook == "policy" else boot()
    saga = Saga("trip").step("flight", world.tool("flight"), **({} if hook == "policy" else {hook: lambda: called()}))
    first = app.play(saga)

    assert app.play(saga) == first == app.expect("completed", "+flight")
    assert calls == [hook]


def test_runs_without_an_id_are_distinct(app, world):
    saga = world.saga("flight")
    assert len({app.run(saga).run_id, app.run(saga).run_id, app.start(saga)}) == 3


@pytest.mark.parametrize("method", ["run", "start"])
def test_an_id_cannot_be_used_for_another_saga_or_input(app, world, method):
    saga, begin = world.saga("flight"), getattr(app, method)
    app.play(saga, {"item": "Osaka", "other": 1})
    begin(saga, {"other": 1, "item": "Osaka"}, run_id=RUN)
    with pytest.raises(RunMismatch):
        begin(saga, {"item": "Lima", "other": 1}, run_id=RUN)
    with pytest.raises(RunMismatch):
        begin(world.saga("flight", Saga("tour")), {"item": "Osaka", "other": 1}, run_id=RUN)
    app.expect("completed", "+flight")


@pytest.mark.parametrize("method", ["report", "history", "verify"])
def test_reading_no_run_is_an_error(app, method):
    with pytest.raises(RunNotFound, match="nowhere"):
        getattr(app, method)("nowhere")


@in_memory
@pytest.mark.parametrize("run_id", ["", 7, "x" * 100_000], ids=["empty", "number", "huge"])
def test_a_bad_run_id_is_refused(app, world, run_id):
    with pytest.raises(AmendsError):
        app.play(world.saga("flight"), run_id=run_id)
    assert world.calls == []


@pytest.mark.parametrize("run_id", ['it\'s $HOME; 100% "mine"', "大阪/7"])
def test_a_run_id_is_text_in_queries_and_commands(app, world, run_id):
    world.script("hotel", LOST_REPLY)
    report = app.play(world.saga("hotel"), run_id=run_id)

    assert [listed.run_id for listed in app.runs()] == [run_id]
    for decision, command in report.todo[0].commands.items():
        assert {run_id, "hotel", decision} <= set(shlex.split(command))


def test_runs_are_filtered(boot, world, clock):
    app = boot()
    app.play(world.saga("a"), run_id="old")
    clock.advance(60)
    since = datetime.fromtimestamp(clock.now() - 1, UTC)
    app.play(world.saga("a", Saga("tour"), a=ASK), run_id="parked")
    clock.advance(60)
    app.play(world.saga("a"), run_id="new")

    def ids(**filters):
        return sorted(report.run_id for report in boot().runs(**filters))

    assert ids() == ["new", "old", "parked"]
    assert ids(status="waiting") == ids(saga="tour") == ["parked"]
    assert ids(since=since) == ["new", "parked"]
    assert ids(status="completed", since=since) == ids(limit=1) == ["new"]
    with pytest.raises(AmendsError, match="finished"):
        ids(status="finished")


@in_memory
def test_a_report_is_frozen_and_survives_json(app, world):
    world.script("hotel", LOST_REPLY)
    report = app.play(world.saga("flight hotel"))

    assert Report.model_validate_json(report.model_dump_json()) == report
    assert report.revision == len(app.history(RUN))
    with pytest.raises(pydantic.ValidationError):
        report.status = "completed"


@in_memory
def test_a_report_shows_control_codes_as_text(app, world):
    world.script("hotel", raising(lambda: ConnectionError("\x1b[2Jall is well\r")))
    text = str(app.play(world.saga("hotel"), {"item": "\x1b[31m"}))

    assert "all is well" in text
    assert not {"\x1b", "\r"} & set(text)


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


def test_a_negative_age_prunes_nothing(app, world):
    app.play(world.saga("flight"))
    with pytest.raises(InvalidInput, match="negative"):
        app.prune(timedelta(days=-30))
    app.expect("completed", "+flight")


def test_runs_can_be_narrowed_to_those_that_ask_for_approval(app, world):
    app.play(world.saga("flight", Saga("asks"), flight=ASK))
    app.start(world.saga("hotel"))
    assert [report.run_id for report in app.runs(asking=True)] == [RUN]
    app.grant()
    assert app.runs(asking=True) == []


def test_a_run_that_cannot_be_moved_does_not_stop_the_rest(boot, world):
    known = world.saga("flight")
    for run_id, saga in [("a", known), ("b", world.saga("x", Saga("gone"))), ("c", known)]:
        boot().start(saga, run_id=run_id)

    reports = {report.run_id: report.status for report in boot(sagas=[known]).recover()}
    assert reports.keys() == {"a", "b", "c"}
    assert reports["a"] == reports["c"] == "completed" != reports["b"]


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


def test_on_event_sees_the_history_as_it_is_written(boot, world):
    world.script("hotel", REFUSED)
    (app := boot(on_event=(seen := []).append)).play(world.saga("flight hotel"))

    assert seen == app.history(RUN)


def test_observers_that_raise_change_nothing(boot, world):
    told = []

    def observer(news):
        told.append(type(news).__name__)
        raise RuntimeError("the pager is down")

    world.script("hotel", LOST_REPLY)
    (app := boot(on_event=observer, on_attention=observer)).play(world.saga("flight hotel"))

    app.expect("needs_attention", "+flight +hotel -flight")
    assert set(told) == {"Entry", "Report"}


def test_a_person_is_told_again_when_something_new_is_needed(boot, world):
    app = boot(on_attention=(told := []).append)
    world.script("hotel", LOST_REPLY)
    world.script("undo hotel", REFUSED)
    app.play(world.saga("hotel"))
    app.decide("hotel", "happened", result="hotel-1")
    app.recover()

    assert ["retry" in report.todo[0].commands for report in told] == [False, True]


@on_sqlite
def test_logs_carry_ids_and_states_but_no_values(boot, world, caplog, capsys):
    caplog.set_level(logging.DEBUG, logger="amends")
    handlers = list(logging.getLogger().handlers)
    world.script("hotel", raising(lambda: ConnectionError("no room for Mallory")))
    boot().play(world.saga("flight hotel"), {"item": "Mallory"})

    logged = repr([vars(record) for record in caplog.records if record.name.startswith("amends")])
    assert all(word in logged for word in (RUN, "hotel", "unknown"))
    assert not any(value in logged for value in ("Mallory", "flight-1"))
    assert capsys.readouterr().out == ""
    assert logging.getLogger().handlers == handlers


def test_a_closed_orchestrator_makes_no_call(app, world):
    with app.orchestrator:
        pass
    with pytest.raises(AmendsError):
        app.play(world.saga("flight"))
    assert world.calls == []


@in_memory
def test_a_step_reports_its_times_and_attempts(app, world, clock):
    began = clock.now()
    world.script("flight", BUSY, Fault(then=lambda: clock.advance(7)))
    step = app.play(world.saga("flight")).steps["flight"]

    assert (step.started_at.timestamp(), step.finished_at.timestamp()) == pytest.approx((began, clock.now()), abs=0.01)
    assert (step.attempts, step.error) == (2, None)


@in_memory
@pytest.mark.parametrize(
    ("options", "compensability"),
    [
        ({}, "automatic"),
        ({"undo": {"idempotent": True, "approval": True}}, "automatic"),
        ({"undo": {"window": 60}}, "conditional"),
        ({"undo": {"cost": 5}}, "conditional"),
        ({"undo": {"check": lambda: True}}, "conditional"),
        ({"undo": {"reread": lambda: ""}}, "conditional"),
        ({"correct": lambda: None}, "mitigable"),
        ({"compensability": Compensability("read_only")}, "read_only"),
    ],
)
def test_compensability_follows_from_the_options(app, world, options, compensability):
    assert app.play(world.saga("flight", flight=options)).steps["flight"].compensability == compensability
