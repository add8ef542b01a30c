"""A scope that a generator holds open across `yield`."""

import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager

import pytest

from amends import NestedCall, NoActiveRun, Orchestrator, compensable

rooms = []


def release(guest):
    rooms.remove(guest)


@compensable(compensate=release)
def book(guest: str) -> None:
    rooms.append(guest)


@compensable(compensate=release)
async def abook(guest: str) -> None:
    rooms.append(guest)


@pytest.fixture
def orchestrator(tmp_path):
    rooms.clear()
    with Orchestrator(tmp_path / "runs.db") as orchestrator:
        yield orchestrator


def guests(orchestrator, run_id):
    return sorted(step.arguments["guest"] for step in orchestrator.report(run_id).steps.values())


def elsewhere(work, *args):
    """Run on a new thread in a copy of this context, as frameworks do."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, work, *args).result()


@contextmanager
def wrapped(scope):
    with scope:
        yield scope


@asynccontextmanager
async def awrapped(scope):
    async with scope:
        yield scope


def stacked(scope):
    stack = ExitStack()
    stack.enter_context(scope)
    return stack


def stream(scope, hold=lambda scope: scope, abort=False):
    with hold(scope):
        yield
        book(scope.run_id)
        yield
        if abort:
            scope.abort()


async def astream(scope, work, hold=lambda scope: scope):
    async with hold(scope):
        yield
        await work(scope.run_id)
        yield


async def drain(generator):
    async for _ in generator:
        pass


@pytest.mark.parametrize("advance", [next, lambda *args: elsewhere(next, *args)], ids=["here", "on changing threads"])
@pytest.mark.parametrize("hold", [lambda scope: scope, wrapped, stacked], ids=["with", "wrapper", "exit stack"])
def test_two_generators_keep_their_own_calls(orchestrator, hold, advance):
    streams = stream(orchestrator.scope("ann"), hold), stream(orchestrator.scope("bob"), hold, abort=True)
    for each in streams * 3:
        advance(each, None)
    assert (guests(orchestrator, "ann"), guests(orchestrator, "bob"), rooms) == (["ann"], ["bob"], ["ann"])


async def in_a_task(guest):
    await asyncio.gather(abook(guest))


async def in_a_task_with_a_context(guest):
    await asyncio.create_task(abook(guest), context=contextvars.copy_context())


async def in_a_tasks_thread(guest):
    await asyncio.create_task(asyncio.to_thread(book, guest))


@pytest.mark.parametrize("hold", [lambda scope: scope, awrapped], ids=["with", "wrapper"])
@pytest.mark.parametrize("work", [abook, in_a_task, in_a_task_with_a_context, in_a_tasks_thread])
def test_two_async_generators_keep_their_own_calls(orchestrator, work, hold):
    async def main():
        streams = [astream(orchestrator.scope(guest), work, hold) for guest in ("ann", "bob")]
        for each in streams * 3:
            await anext(each, None)
        assert asyncio.get_running_loop().get_task_factory() is None

    asyncio.run(main())
    assert (guests(orchestrator, "ann"), guests(orchestrator, "bob")) == (["ann"], ["bob"])


def test_the_consumers_calls_are_not_the_generators(orchestrator):
    for _ in stream(orchestrator.scope("ann")):
        for call in (book, lambda guest: elsewhere(book, guest)):
            with pytest.raises(NoActiveRun):
                call("bob")
    assert rooms == ["ann"]


@pytest.mark.parametrize("work", [abook, in_a_task, in_a_tasks_thread, lambda guest: asyncio.to_thread(book, guest)])
def test_an_async_consumers_calls_are_not_the_generators(orchestrator, work):
    async def main():
        async for _ in astream(orchestrator.scope("ann"), work):
            with pytest.raises(NoActiveRun):
                await work("bob")

    asyncio.run(main())
    assert rooms == guests(orchestrator, "ann") == ["ann"]


def test_the_consumer_may_advance_a_generator_inside_a_scope_of_its_own(orchestrator):
    streaming = stream(orchestrator.scope("ann"))
    next(streaming)
    with orchestrator.scope("bob"):
        next(streaming)
        book("bob")
        elsewhere(book, "bob's friend")
        list(streaming)
        book("bob's dog")
    assert (guests(orchestrator, "ann"), guests(orchestrator, "bob")) == (["ann"], ["bob", "bob's dog", "bob's friend"])


def test_a_generators_scope_inside_the_consumers_must_be_independent(orchestrator):
    with orchestrator.scope("bob"):
        with pytest.raises(NestedCall):
            next(stream(orchestrator.scope("ann")))
        for _ in stream(orchestrator.scope("ann", independent=True)):
            book("bob")
    assert (guests(orchestrator, "ann"), guests(orchestrator, "bob")) == (["ann"], ["bob", "bob"])


def test_a_generators_task_goes_on_while_it_rests(orchestrator):
    async def main():
        go, done = asyncio.Event(), asyncio.Event()

        async def agent():
            await go.wait()
            await abook("ann")
            done.set()

        async def events():
            async with AsyncExitStack() as stack:
                await stack.enter_async_context(orchestrator.scope("ann"))
                task = asyncio.create_task(agent())
                yield
                await task

        async for _ in events():
            go.set()
            await done.wait()
            with pytest.raises(NoActiveRun):
                await abook("bob")

    asyncio.run(main())
    assert guests(orchestrator, "ann") == ["ann"]


def test_a_thread_that_two_generators_could_have_started_is_refused(orchestrator):
    async def main():
        ann, bob = (astream(orchestrator.scope(each), lambda guest: asyncio.to_thread(book, guest)) for each in "ab")
        await anext(ann), await anext(bob)
        with pytest.raises(NoActiveRun, match=r"scope\.bind"):
            await anext(ann)
        await bob.aclose()

    asyncio.run(main())
    assert not rooms


def test_a_bound_generator_takes_the_scope_to_its_threads(orchestrator):
    go = threading.Event()

    def agent():
        yield "thinking"
        thread = threading.Thread(target=contextvars.copy_context().run, args=[lambda: go.wait() and book("ann")])
        thread.start()
        yield "booking"
        thread.join()

    def events():
        with orchestrator.scope("ann") as scope:
            yield from scope.bind(agent)()

    streaming = events()
    assert [elsewhere(next, streaming), elsewhere(next, streaming)] == ["thinking", "booking"]
    go.set()
    elsewhere(list, streaming)
    assert guests(orchestrator, "ann") == ["ann"]


def test_a_bound_async_generator_takes_the_scope_to_its_threads(orchestrator):
    async def agent(guest):
        yield
        await asyncio.to_thread(book, guest)

    async def events(guest):
        async with orchestrator.scope(guest) as scope:
            async for event in scope.bind(agent)(guest):
                yield event

    async def main():
        for each in [events("ann"), events("bob")] * 2:
            await anext(each, None)

    asyncio.run(main())
    assert (guests(orchestrator, "ann"), guests(orchestrator, "bob")) == (["ann"], ["bob"])


def test_closing_a_generator_turns_its_run_back(orchestrator):
    async def main():
        streaming = astream(orchestrator.scope("bob"), abook)
        await anext(streaming), await anext(streaming)
        assert rooms == ["bob"]
        await streaming.aclose()

    streaming = stream(orchestrator.scope("ann"))
    next(streaming), next(streaming)
    assert rooms == ["ann"]
    del streaming
    asyncio.run(main())
    assert [(run.status, run.reason) for run in orchestrator.runs()] == [("compensated", "it was cancelled")] * 2
    assert not rooms


def test_the_loops_own_task_factory_is_used_and_put_back(orchestrator):
    made = []

    def factory(loop, coroutine, **options):
        made.append(getattr(coroutine, "__name__", None))
        return asyncio.Task(coroutine, loop=loop, **options)

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        await drain(astream(orchestrator.scope("ann"), in_a_task))
        assert asyncio.get_running_loop().get_task_factory() is factory

    asyncio.run(main())
    assert "abook" in made
    assert guests(orchestrator, "ann") == ["ann"]


def test_a_context_manager_or_an_exit_stack_gives_its_body_the_scope(orchestrator):
    async def main():
        async with awrapped(orchestrator.scope("cat")):
            await in_a_tasks_thread("cat")

    for guest, hold in (("ann", wrapped), ("bob", stacked)):
        with hold(orchestrator.scope(guest)):
            elsewhere(book, guest)
    asyncio.run(main())
    assert [guests(orchestrator, guest) for guest in rooms] == [["ann"], ["bob"], ["cat"]]


@pytest.fixture
def scope(orchestrator):
    with orchestrator.scope("ann") as scope:
        yield scope


def test_a_fixture_gives_its_test_the_scope(scope):
    book("ann")
    assert scope.report.succeeded == ["book"]


def test_starlette_streams_from_either_kind_of_generator(orchestrator):
    responses = pytest.importorskip("starlette.responses")

    def chunks():
        for _ in stream(orchestrator.scope("ann")):
            yield "."

    async def achunks():
        async for _ in astream(orchestrator.scope("bob"), in_a_task):
            yield "."

    async def send(message):
        await asyncio.sleep(0)

    async def main():
        sending = (responses.StreamingResponse(each) for each in (chunks(), achunks()))
        await asyncio.gather(*(each({"type": "http"}, asyncio.Event().wait, send) for each in sending))

    asyncio.run(main())
    assert (guests(orchestrator, "ann"), guests(orchestrator, "bob")) == (["ann"], ["bob"])
    assert {run.status for run in orchestrator.runs()} == {"completed"}
