"""A run id names one run, which is made once and can be listed."""

import shlex
from datetime import UTC, datetime, timedelta

import pytest

from amends import AmendsError, InvalidInput, RunMismatch, RunNotFound, Saga, SagaFailed
from support.app import RUN
from support.ledgers import in_memory
from support.steps import ASK
from support.world import LOST_REPLY, REFUSED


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


def test_a_closed_orchestrator_makes_no_call(app, world):
    with app.orchestrator:
        pass
    with pytest.raises(AmendsError):
        app.play(world.saga("flight"))
    assert world.calls == []


@in_memory
def test_an_input_with_a_set_is_the_same_input_in_any_order(app, world):
    for seats in ([0, 8], [8, 0]):
        app.play(world.saga("flight"), {"seats": set(seats)})
    assert world.effects == "+flight"
