"""Four no-op steps on Temporal: a saga against a hand-written workflow, on one dev server and one worker."""

import asyncio
import os
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial

from amends import Failed, Saga
from benchmarks import measure

try:
    from temporalio import activity, workflow
    from temporalio.exceptions import ActivityError, ApplicationError, ApplicationErrorCategory
    from temporalio.testing import WorkflowEnvironment
    from temporalio.worker import Worker

    from amends.integrations.temporal import AmendsPlugin, TemporalOrchestrator
except ImportError:
    measure.unavailable("amends[temporal]")

STEPS = 4
QUEUE = "benchmark"
AT_ONCE = 16
# By default the dev server looks for new tasks 20 times a second, and those pauses would hide any overhead of ours.
UNTHROTTLED = "history.transferProcessorMaxPollRPS=10000"


@activity.defn
async def act(fails: bool) -> None:
    if fails:
        raise ApplicationError("refused", non_retryable=True, category=ApplicationErrorCategory.BENIGN)


@activity.defn
async def undo() -> None:
    pass


@workflow.defn(sandboxed=False)  # as ours is; the sandbox would only slow it
class HandWritten:
    @workflow.run
    async def run(self, last_fails: bool) -> str:
        limit, done = timedelta(seconds=30), 0
        try:
            for number in range(1, STEPS + 1):
                await workflow.execute_activity(act, last_fails and number == STEPS, start_to_close_timeout=limit)
                done += 1
        except ActivityError:
            for _ in range(done):
                await workflow.execute_activity(undo, start_to_close_timeout=limit)
            return "compensated"
        return "completed"


async def nothing() -> None:
    pass


async def refuse() -> None:
    raise Failed("refused")


def saga(last_fails: bool) -> Saga:
    result = Saga("failing" if last_fails else "passing")
    for number in range(1, STEPS + 1):
        result = result.step(f"step{number}", refuse if last_fails and number == STEPS else nothing, compensate=nothing)
    return result


async def seconds_each(run: Callable[[bool], Awaitable[str]], last_fails: bool, runs: int, at_once: int) -> float:
    async def in_turn() -> None:
        for _ in range(runs // at_once):
            status = await run(last_fails)
            assert status == ("compensated" if last_fails else "completed"), status

    start = time.perf_counter()
    await asyncio.gather(*(in_turn() for _ in range(at_once)))
    return (time.perf_counter() - start) / runs


def compare(runner: asyncio.Runner, server: WorkflowEnvironment, options: measure.Options) -> list[list[str]]:
    sagas = {last_fails: saga(last_fails) for last_fails in (False, True)}
    orchestrator = TemporalOrchestrator(server.client, QUEUE)

    async def ours(last_fails: bool) -> str:
        return (await orchestrator.arun(sagas[last_fails], check=False)).status

    async def by_hand(last_fails: bool) -> str:
        return await server.client.execute_workflow(HandWritten.run, last_fails, id=uuid.uuid4().hex, task_queue=QUEUE)

    async def start_worker() -> Worker:
        plugin = AmendsPlugin(sagas.values())
        worker = Worker(
            server.client, task_queue=QUEUE, workflows=[HandWritten], activities=[act, undo], plugins=[plugin]
        )
        return await worker.__aenter__()

    def timed(*arguments: object) -> float:
        return runner.run(seconds_each(*arguments))

    cases = {
        "one at a time": (False, options.size(14, 1), 1),
        "last step fails, three compensations": (True, options.size(12, 1), 1),
        f"{AT_ONCE} at once": (False, AT_ONCE, AT_ONCE),
    }
    worker, rows = runner.run(start_worker()), []
    try:
        for name, case in cases.items():
            contenders = {run: partial(timed, run, *case) for run in (by_hand, ours)}
            measure.warm_up(contenders, options)
            times = measure.medians(contenders, options.rounds)
            rows.append([name, *map(measure.duration, times.values()), measure.ratio(times[ours], times[by_hand])])
    finally:
        runner.run(worker.shutdown())
    return rows


async def start_server(program: str) -> WorkflowEnvironment:
    stdout = os.dup(1)
    os.dup2(2, 1)  # its banner must stay out of the table
    try:
        return await WorkflowEnvironment.start_local(
            dev_server_existing_path=program,
            ip="127.0.0.1",
            dev_server_log_level="never",
            dev_server_extra_args=[f"--dynamic-config-value={UNTHROTTLED}"],
        )
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def main() -> None:
    options = measure.options(__doc__)
    if (program := shutil.which("temporal")) is None:
        measure.unavailable("the program `temporal` on PATH")
    with asyncio.Runner() as runner:
        server = runner.run(start_server(program))
        try:
            rows = compare(runner, server, options)
        finally:
            runner.run(server.shutdown())
    measure.table(
        "On Temporal",
        ["four no-op steps, time per saga", "hand-written", "amends", "amends / hand-written"],
        rows,
        "The dev server is in memory and unthrottled, and neither workflow is sandboxed.",
    )


if __name__ == "__main__":
    main()
