"""Threads and memory while many async runs with ids are under way at once, on one SQLite file."""

import asyncio
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from amends import Orchestrator
from benchmarks import measure
from benchmarks.workload import Work, World, saga_of

IO = 0.02


async def _crowd(path: Path, runs: int) -> tuple[float, int, float]:
    """Return the seconds that the runs took, the most threads seen, and the megabytes that they added at the peak."""
    world, most_threads, done = World(Work(asynchronous=True, io=IO)), 0, threading.Event()
    saga = saga_of(world)

    def count_threads() -> None:
        nonlocal most_threads
        while not done.wait(0.005):
            most_threads = max(most_threads, threading.active_count() - 1)

    async with Orchestrator(path) as orchestrator:
        await orchestrator.arun(saga, run_id="first")
        counter, before = threading.Thread(target=count_threads), measure.peak_megabytes()
        counter.start()
        try:
            start = time.perf_counter()
            await asyncio.gather(*(orchestrator.arun(saga, run_id=f"run-{number}") for number in range(runs)))
            seconds = time.perf_counter() - start
        finally:
            done.set()
            counter.join()
    world.check(runs + 1)
    return seconds, most_threads, measure.peak_megabytes() - before


def crowd(path: Path, runs: int) -> tuple[float, int, float]:
    return asyncio.run(_crowd(path, runs))


def main() -> None:
    options = measure.options(__doc__)
    rows = []
    for runs in (options.size(1_000, 10), options.size(10_000, 100)):
        with options.folder() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, threads, megabytes = process.submit(crowd, folder / "ledger", runs).result()
        memory = f"{measure.number(megabytes)} MB", f"{measure.number(1_000 * megabytes / runs)} kB"
        rows.append([f"{runs:,}", measure.duration(seconds), threads, *memory])
    measure.table(
        "Many async runs at once",
        ["runs", "time for all", "most threads", "memory added at the peak", "for each run"],
        rows,
        f"Each run has an id, and four steps that wait {measure.duration(IO)} each. Each row is one round in a new"
        " process, on a new file. Threads are counted every 5 ms.",
    )


if __name__ == "__main__":
    main()
