"""One run at a time in a context."""

import asyncio
import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from amends import DefinitionError, NestedCall, Orchestrator, Saga, SagaFailed, compensable
from amends.testing import bare
from support.app import sync_only
from support.ledgers import in_memory


@pytest.fixture
def shipped():
    return []


@pytest.fixture
def shipping(shipped):
    return Saga("shipping").step("ship", lambda: shipped.append("parcel"), compensate=shipped.clear)


@pytest.fixture
def orchestrator(tmp_path):
    with Orchestrator(tmp_path / "runs.db") as orchestrator:
        yield orchestrator


def enter(orchestrator, **options):
    with orchestrator.scope("inner", **options):
        pass


def read(run, **options):
    return Saga("outer").step("read", run, compensability="read_only", **options)


def test_no_run_begins_inside_an_open_scope(orchestrator, shipping, shipped):
    async def aenter():
        async with orchestrator.scope("inner"):
            pass

    with orchestrator.scope("outer"):
        for begin in (
            lambda: enter(orchestrator),
            lambda: asyncio.run(aenter()),
            lambda: orchestrator.run(shipping),
            lambda: asyncio.run(orchestrator.arun(shipping)),
        ):
            with pytest.raises(NestedCall, match=r"open scope of run 'outer'.*independent=True"):
                begin()
    assert (shipped, [run.run_id for run in orchestrator.runs()]) == ([], ["outer"])


def test_the_same_id_on_another_ledger_is_another_run(orchestrator, tmp_path):
    with Orchestrator(tmp_path / "other.db") as other, orchestrator.scope("inner"), pytest.raises(NestedCall):
        enter(other)


@pytest.mark.parametrize("where", ["action", "check", "compensate", "policy"])
def test_no_run_begins_inside_a_step(tmp_path, shipping, shipped, where):
    refusals = []

    def nest(_=None):
        with pytest.raises(NestedCall) as refusal:
            orchestrator.run(shipping)
        refusals.append(str(refusal.value))

    def nest_if(here):
        return (lambda: nest()) if where == here else (lambda: None)

    saga = Saga("outer").step("pay", nest_if("action"), check=nest_if("check"), compensate=nest_if("compensate"))
    with Orchestrator(tmp_path / "runs.db", policy=nest if where == "policy" else None) as orchestrator:
        orchestrator.run(saga, run_id="outer")
        orchestrator.undo("outer", by="ops")
        orchestrator.recover()
    assert "of run 'outer'" in refusals[0]
    assert not shipped


def test_an_independent_run_stands_when_the_outer_one_turns_back(orchestrator, shipping, shipped):
    rooms = []
    book = compensable(name="book", compensate=lambda city: rooms.remove(city))(lambda city: rooms.append(city))
    with orchestrator.scope("outer") as outer:
        orchestrator.run(shipping, independent=True)
        with orchestrator.scope("inner", independent=True):
            book("Lima")
        book("Oslo")
        outer.abort()
    assert (shipped, rooms) == (["parcel"], ["Lima"])


def test_independent_must_be_true_or_false(orchestrator, shipping):
    with pytest.raises(DefinitionError, match="independent"):
        orchestrator.run(shipping, independent="no")


def test_a_step_may_start_a_run_for_a_worker(orchestrator, shipping, shipped):
    orchestrator.run(read(lambda: orchestrator.start(shipping)))
    orchestrator.recover()
    assert shipped == ["parcel"]


@pytest.mark.parametrize("observer", ["on_event", "on_attention", "approver"])
def test_an_observer_may_run_a_saga(tmp_path, shipping, shipped, observer):
    def observe(_):
        other.run(shipping, run_id="alert")
        return True

    @compensable(compensability="irreversible", approval=observer == "approver")
    def wire() -> None:
        raise TimeoutError

    with (
        Orchestrator(tmp_path / "alerts.db") as other,
        Orchestrator(tmp_path / "runs.db", **{observer: observe}) as orchestrator,
        suppress(SagaFailed),
        orchestrator.scope(),
        suppress(Exception),
    ):
        wire()
    assert shipped == ["parcel"]


def test_the_context_of_a_scope_or_step_that_has_ended_is_free(orchestrator, shipping, shipped):
    contexts = []
    with orchestrator.scope():
        contexts.append(contextvars.copy_context())
    orchestrator.run(read(lambda: contexts.append(contextvars.copy_context())))
    for context in contexts:
        context.run(orchestrator.run, shipping)
    assert shipped == ["parcel", "parcel"]


def test_a_unit_test_may_run_a_saga_under_bare(orchestrator, shipping):
    with bare():
        assert orchestrator.run(shipping).status == "completed"


@in_memory
@sync_only
@pytest.mark.parametrize("threaded", [False, True])
def test_bind_does_not_let_a_tool_be_called_inside_a_step(app, world, threaded):
    @compensable(compensate=lambda: None)
    def outer() -> None:
        with ThreadPoolExecutor() as threads, pytest.raises(NestedCall):
            threads.submit(scope.bind(inner)).result() if threaded else bound()

    inner = world.tool("mail")
    with app.scope() as scope:
        bound = scope.bind(inner)
        outer()
    assert world.calls == []
