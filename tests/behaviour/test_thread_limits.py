"""Threads are bounded, and having none only delays work."""

import asyncio
import threading

import pytest

from amends import Saga
from support.app import RUN, async_only, sync_only
from support.ledgers import in_memory
from support.processes import PATIENCE, eventually, in_thread
from support.world import REFUSED

pytestmark = in_memory


class ThreadLimit:
    """Refuses to start more than `most` of the orchestrator's threads, as a system at its limit does."""

    def __init__(self, monkeypatch):
        self.most, self.started, self.refused = float("inf"), [], 0
        self.peak = 0
        start = threading.Thread.start

        def limited(thread):
            if thread.name.startswith("amends"):
                self.started = [each for each in self.started if each.is_alive()]
                if len(self.started) >= self.most:
                    self.refused += 1
                    raise RuntimeError("can't start new thread")
                self.started.append(thread)
                self.peak = max(self.peak, len(self.started))
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", limited)


@pytest.fixture
def limit(monkeypatch):
    return ThreadLimit(monkeypatch)


def one_step(action, **options):
    return Saga(action.__name__).step("act", action, compensate=lambda: None, **options)


async def run_many(orchestrator, saga, count):
    runs = [orchestrator.arun(saga, {"number": number}, run_id=f"run-{number}") for number in range(count)]
    return {report.status for report in await asyncio.gather(*runs)}


@async_only
@pytest.mark.parametrize("most", [4, float("inf")], ids=["at the system's limit", "with no limit"])
def test_a_burst_of_runs_shares_few_threads(app, limit, most):
    def book(number: int) -> None:
        threading.Event().wait(0.005)
        booked.append(number)

    booked, limit.most = [], most
    assert asyncio.run(run_many(app.orchestrator, one_step(book), 600)) == {"completed"}
    assert sorted(booked) == list(range(600))
    assert limit.peak < 100


@async_only
def test_hung_calls_hold_up_no_other_run_and_no_compensation(app, world):
    def hang(number: int) -> None:
        assert freed.wait(PATIENCE)

    async def main():
        hanging = asyncio.create_task(run_many(app.orchestrator, one_step(hang), 150))
        await asyncio.sleep(0.1)
        report = await app.orchestrator.arun(world.saga("flight hotel"), run_id=RUN, check=False)
        freed.set()
        return report.status, await hanging

    freed, world.asynchronous = threading.Event(), False
    world.script("hotel", REFUSED)
    assert asyncio.run(main()) == ("compensated", {"completed"})
    assert world.effects == "+flight -flight"


@async_only
def test_async_steps_need_no_thread(app, world, limit):
    limit.most = 0
    app.play(world.saga("flight hotel"))
    app.expect("completed", "+flight +hotel")
    assert limit.refused


@async_only
def test_a_call_that_gets_no_thread_in_time_is_made_later_and_is_not_unknown(app, world, limit):
    async def main():
        running = asyncio.create_task(app.orchestrator.arun(saga, run_id=RUN))
        while not (app.orchestrator.runs() and "flight action withdrawn" in app_outcomes()):
            await asyncio.sleep(0.01)
        limit.most = 10
        await running

    def app_outcomes():
        return type(app)(app.orchestrator, "sync", world).outcomes()

    limit.most, world.asynchronous = 0, False
    saga = world.saga("flight", flight={"timeout": 0.6})
    asyncio.run(main())
    app.expect("completed", "+flight")
    assert world.calls == ["flight"]


@sync_only
def test_the_sync_runner_does_the_work_itself(app, world, limit):
    limit.most = 0
    saga = world.saga("flight hotel", Saga("trip", parallel=True), hotel={"timeout": 60})
    for run_id in (RUN, "trip-2"):
        app.start(saga, run_id=run_id)
    assert [report.status for report in in_thread(app.recover).result(PATIENCE)] == ["completed"] * 2
    assert limit.refused


@sync_only
def test_an_async_step_under_the_sync_runner_waits_for_a_thread(app, world, limit):
    limit.most, world.asynchronous = 0, True
    running = in_thread(app.play, world.saga("flight"))
    eventually(lambda: limit.refused > 14)
    limit.most = 10
    running.result(PATIENCE)
    app.expect("completed", "+flight")
    assert app.outcomes() == ["flight action withdrawn", "flight action succeeded"]
