"""A worker that runs for long: its memory and threads as runs go by, and its cost while there is nothing to do."""

import asyncio
import gc
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from amends import Orchestrator
from benchmarks import measure, planting

PATIENCE = 120  # seconds for one batch


@contextmanager
def working(orchestrator: Orchestrator) -> Iterator[Future[None]]:
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(orchestrator.work, stop)
        try:
            yield worker
        finally:
            stop.set()
        worker.result()


def busy(options: measure.Options) -> None:
    batch, marks = options.size(5_000, 10), (options.size(10_000, 10), options.size(100_000, 20))
    (world, saga), rows = planting.one_step(), []
    with options.folder() as folder, Orchestrator(folder / "ledger", sagas=[saga]) as orchestrator:
        start, since = time.perf_counter(), 0
        with working(orchestrator) as worker:
            for done in range(batch, marks[-1] + 1, batch):
                planting.plant(folder / "ledger", range(done - batch, done), lambda other: other.start(saga), [saga])
                give_up_at = time.monotonic() + PATIENCE
                while len(world.actions) < batch or orchestrator.runs(status="running", limit=1):
                    if worker.done() or time.monotonic() > give_up_at:
                        raise AssertionError("the worker stopped moving runs")
                    time.sleep(0.05)
                world.check(batch)
                if done in marks:
                    speed = measure.number((done - since) / (time.perf_counter() - start))
                    gc.collect()
                    memory = f"{measure.number(measure.peak_megabytes())} MB", f"{sys.getallocatedblocks():,}"
                    rows.append([f"{done:,}", *memory, threading.active_count(), speed])
                    start, since = time.perf_counter(), done
    measure.table(
        "A busy worker",
        ["after runs", "peak memory", "live allocations", "threads", "runs a second"],
        rows,
        f"One worker, one pass. It is handed one-step runs {batch:,} at a time, and that counts towards its time.",
    )


async def _park(orchestrator: Orchestrator, count: int) -> None:
    gated, left = planting.gated(), iter(range(count))

    async def caller() -> None:
        for _ in left:
            await orchestrator.arun(gated)

    await asyncio.gather(*(caller() for _ in range(64)))


def idle(options: measure.Options) -> None:
    parked, seconds = options.size(10_000, 10), 0.05 if options.quick else 2.0

    def share_of_a_core() -> float:
        cpu, start = time.process_time(), time.perf_counter()
        time.sleep(seconds)
        return (time.process_time() - cpu) / (time.perf_counter() - start)

    with options.folder() as folder:
        with Orchestrator(folder / "ledger") as orchestrator:
            asyncio.run(_park(orchestrator, parked))
        with Orchestrator(folder / "ledger", sagas=[planting.gated()]) as orchestrator, working(orchestrator):
            share = statistics.median(share_of_a_core() for _ in range(options.rounds))
            threads = threading.active_count()
            if (waiting := len(orchestrator.approvals())) != parked:
                raise AssertionError(f"{waiting} of {parked} runs are parked")
    measure.table(
        "An idle worker",
        ["runs that wait for approval", "share of a core", "threads"],
        [[f"{parked:,}", f"{share:.2%}", threads]],
    )


def main() -> None:
    options = measure.options(__doc__)
    busy(options)
    idle(options)


if __name__ == "__main__":
    main()
