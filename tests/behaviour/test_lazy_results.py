"""Functions that return before their work is done, and decorators that hide what kind of function they wrap."""

import asyncio
import functools
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from amends import Saga, compensable
from support.app import async_only, sync_only
from support.ledgers import in_memory
from support.steps import refuse
from support.world import REFUSED


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def one_step(run, **options):
    return Saga("trip").step("book", run, **{"compensate": lambda: None, **options})


def undone_by(compensate):
    return one_step(lambda: None, compensate=compensate).step("pay", refuse, compensate=lambda: None)


@async_only
@pytest.mark.parametrize("hide", [logged, lambda fn: lambda city: fn(city)], ids=["wraps", "lambda"])
def test_a_tool_that_hides_an_async_function_is_awaited(app, hide):
    rooms = []

    async def book(city: str) -> str:
        await asyncio.sleep(0)
        rooms.append(city)
        return "R1"

    tool = compensable(name="book", compensate=lambda city: rooms.remove(city))(hide(book))

    async def main():
        async with app.orchestrator.scope():
            return await tool("Lima"), await tool("Oslo")

    assert (asyncio.run(main()), rooms) == (("R1", "R1"), ["Lima", "Oslo"])


@sync_only
def test_a_decorator_that_runs_an_async_function_leaves_a_sync_tool(app):
    async def book() -> str:
        return "R1"

    tool = compensable(compensate=lambda: None)(functools.wraps(book)(lambda: asyncio.run(book())))
    with app.scope():
        assert tool() == "R1"


@pytest.fixture(params=["future", "future from a coroutine", "task", "coroutine from a coroutine"])
def later(request):
    """Makes a function that only sets some work going."""

    async def call(work):
        return work()

    async def from_coroutine(begin):
        return begin()

    with ThreadPoolExecutor(1) as pool:
        yield {
            "future": lambda work: lambda: pool.submit(work),
            "future from a coroutine": lambda work: lambda: from_coroutine(lambda: pool.submit(work)),
            "task": lambda work: lambda: from_coroutine(lambda: asyncio.create_task(call(work))),
            "coroutine from a coroutine": lambda work: lambda: from_coroutine(lambda: call(work)),
        }[request.param]


def test_work_that_was_set_going_gives_the_result(app, later):
    assert app.play(one_step(later(lambda: "R1"))).steps["book"].result == "R1"


def test_work_that_was_set_going_can_fail_an_action(app, later):
    assert app.play(one_step(later(refuse))).failed == ["book"]


def test_work_that_was_set_going_can_fail_a_compensation(app, later):
    assert app.play(undone_by(later(refuse))).status == "needs_attention"


def generator():
    yield pytest.fail("the body ran")


async def async_generator():
    yield pytest.fail("the body ran")


@pytest.mark.parametrize("hidden", [logged(generator), logged(async_generator), contextmanager(generator)])
def test_a_hidden_generator_function_fails_with_no_effect(app, hidden):
    report = app.play(one_step(hidden))
    assert (report.status, report.failed) == ("compensated", ["book"])
    assert "its work was not done" in str(report)


def test_an_iterator_leaves_the_outcome_unknown_whatever_fails_on_says(app):
    report = app.play(one_step(lambda: map(print, "ab"), fails_on=Exception))
    assert app.outcomes()[0] == "book action unknown"
    assert (report.status, report.unresolved) == ("needs_attention", ["book"])


@pytest.mark.parametrize("lazy", [logged(generator), lambda: (print(each) for each in "ab")])
def test_a_lazy_compensation_has_undone_nothing(app, lazy):
    report = app.play(undone_by(lazy))
    assert (report.status, report.compensated) == ("needs_attention", [])


def test_a_lazy_check_lets_no_call_through(app):
    calls = []
    report = app.play(one_step(lambda: calls.append(1), check=logged(generator)))
    assert (report.succeeded, calls) == ([], [])


def test_a_decorator_may_run_the_generator_itself(app):
    def rooms():
        yield from ("R1", "R2")

    assert app.play(one_step(functools.wraps(rooms)(lambda: list(rooms())))).steps["book"].result == ["R1", "R2"]


def test_a_database_cursor_is_work_done(app):
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as db:
        db.executescript("create table rooms (city); insert into rooms values ('Lima')")
        assert app.play(undone_by(lambda: db.execute("delete from rooms"))).status == "compensated"
        assert db.execute("select * from rooms").fetchall() == []


@pytest.mark.xfail(
    sys.version_info < (3, 14), raises=NameError, reason="annotations are evaluated at once before Python 3.14"
)
@sync_only
def test_an_annotation_may_name_a_class_that_is_defined_later(app):
    from pydantic import BaseModel

    released = []

    def release(result: Room, others: list[Room] | None = None) -> None:  # noqa: F821
        released.append(result)

    @compensable(compensate=release)
    def book(city: str) -> list[Room] | Room:  # noqa: F821
        return Room(city=city)

    class Room(BaseModel):
        city: str

    with app.scope() as scope:
        book("Lima")
        scope.abort()
    assert released == [Room(city="Lima")]


@in_memory
def test_a_call_that_was_returned_unawaited_is_made(app, world):
    async def cancel():
        cancelled.append(True)

    async def undo():
        return cancel()

    cancelled = []
    world.script("hotel", REFUSED)
    assert app.play(world.saga("flight hotel", flight={"compensate": undo})).status == "compensated"
    assert cancelled == [True]
