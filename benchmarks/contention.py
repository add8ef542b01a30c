"""Many callers on one SQLite file: threads, processes, and what an event loop feels meanwhile."""

import asyncio
import multiprocessing
import sqlite3
import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

from amends import Orchestrator
from benchmarks import measure
from benchmarks.workload import Work, World, amends_on, rate, saga_of

TICK = 0.001
_start_line: Barrier


def _join(start_line: Barrier) -> None:
    global _start_line
    _start_line = start_line


def _one_process(path: Path, seconds: float) -> list[tuple[float, float]]:
    """Return when each of its sagas began and ended. A locked database raises, and ends the benchmark."""
    world, spans = World(Work()), []
    saga = saga_of(world)
    with Orchestrator(path) as orchestrator:
        _start_line.wait(60)
        while not spans or spans[-1][1] - spans[0][0] < seconds:
            start = time.time()
            orchestrator.run(saga)
            spans.append((start, time.time()))
    world.check(len(spans))
    return spans


def callers(options: measure.Options) -> None:
    seconds, processes = 0 if options.quick else 1.0, options.size(8, 2)
    alone, threaded, slowest = World(Work()), World(Work(at_once=options.size(64, 4))), []

    def in_processes() -> float:
        parts = pool.map(_one_process, [folder / "processes"] * processes, [seconds] * processes)
        starts, ends = zip(*(span for part in parts for span in part), strict=True)
        slowest.append(max(end - start for start, end in zip(starts, ends, strict=True)))
        return len(starts) / (max(ends) - min(starts))

    spawn = multiprocessing.get_context("spawn")
    with (
        options.folder() as folder,
        amends_on(folder / "alone", alone) as one,
        amends_on(folder / "threads", threaded) as many,
        ProcessPoolExecutor(processes, spawn, _join, (spawn.Barrier(processes),)) as pool,
    ):
        turns = {
            "one at a time": partial(rate, one, alone, seconds),
            f"{threaded.work.at_once} threads": partial(rate, many, threaded, seconds),
            f"{processes} processes": in_processes,
        }
        measure.warm_up(turns, options, folder)
        found = measure.medians(turns, options.rounds)
    measure.table(
        "Callers on one file",
        ["callers", "sagas a second", "speed against one at a time"],
        [[name, measure.number(each), measure.ratio(each, found["one at a time"])] for name, each in found.items()],
        f"No caller met a locked database. The slowest saga among the processes took {measure.duration(max(slowest))}.",
    )


def _hold_lock(path: Path, seconds: float, held: threading.Event) -> None:
    with closing(sqlite3.connect(path, timeout=30, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        held.set()
        time.sleep(seconds)
        other.execute("ROLLBACK")


async def _lags(path: Path, at_once: int, locked: bool, seconds: float) -> list[float]:
    """Return how late each tick of a timer came, while that many tasks ran sagas."""
    world, lags, done = World(Work(asynchronous=True)), [], []
    saga = saga_of(world)

    async def caller() -> None:
        while time.perf_counter() < end:
            done.append((await orchestrator.arun(saga)).status)

    async with Orchestrator(path) as orchestrator, asyncio.TaskGroup() as tasks:
        done.append((await orchestrator.arun(saga)).status)
        if locked:
            held = threading.Event()
            tasks.create_task(asyncio.to_thread(_hold_lock, path, seconds / 2, held))
            await asyncio.to_thread(held.wait, 30)
        end = time.perf_counter() + seconds
        for _ in range(at_once):
            tasks.create_task(caller())
        while not lags or time.perf_counter() < end:
            start = time.perf_counter()
            await asyncio.sleep(TICK)
            lags.append(max(0.0, time.perf_counter() - start - TICK))
    world.check(len(done))
    return sorted(lags)


def loop_lag(options: measure.Options) -> None:
    seconds = 0.02 if options.quick else 1.0
    loads = {
        "idle": (0, False),
        "one at a time": (1, False),
        "64 at once": (64, False),
        f"64 at once, the file locked for {measure.duration(seconds / 2)}": (64, True),
    }
    with options.folder() as folder:
        turns = {
            name: lambda load=load: asyncio.run(_lags(folder / "ledger", *load, seconds))
            for name, load in loads.items()
        }
        found = measure.interleaved(turns, options.rounds)

    def quantile(rounds: list[list[float]], share: float) -> str:
        return measure.duration(statistics.median(lags[round(share * (len(lags) - 1))] for lags in rounds))

    measure.table(
        "Event-loop lag",
        ["load", "median", "99th percentile", "worst"],
        [[name, *(quantile(rounds, share) for share in (0.5, 0.99, 1))] for name, rounds in found.items()],
        "How late a 1 ms timer fires. A loop that waited for the file's lock would be as late as the lock is long.",
    )


def main() -> None:
    options = measure.options(__doc__)
    callers(options)
    loop_lag(options)


if __name__ == "__main__":
    main()
