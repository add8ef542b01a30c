"""`verify`, `export` and `prune` over a whole ledger: time for each run, and peak memory."""

import multiprocessing
import os
import shutil
import statistics
import time
from functools import partial
from pathlib import Path

from amends import Orchestrator
from benchmarks import measure, planting

CALLS = ("verify", "export", "prune")


def walk(path: Path, size: int) -> dict[str, tuple[float, float]]:
    """Return each call's seconds for a run, and the process's peak memory by its end."""
    found = {}
    with Orchestrator(shutil.copy(path, path.with_suffix(".copy"))) as orchestrator, open(os.devnull, "w") as out:
        for name, arguments in zip(CALLS, ((), (out,), (time.time(),)), strict=True):
            start = time.perf_counter()
            if (count := getattr(orchestrator, name)(*arguments)) != size:
                raise AssertionError(f"{name} went through {count} of {size} runs")
            found[name] = (time.perf_counter() - start) / size, measure.peak_megabytes()
    return found


def main() -> None:
    options = measure.options(__doc__)
    sizes = options.size(3_000, 10), options.size(30_000, 100)
    # A forked process starts its peak afresh, where a spawned one inherits its parent's.
    with options.folder() as folder, multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1) as pool:
        for size in sizes:
            planting.plant_finished(folder / str(size), size)
        turns = {size: partial(pool.apply, walk, (folder / str(size), size)) for size in sizes}
        found = measure.interleaved(turns, options.rounds)
    rows = []
    for name in CALLS:
        times, peaks = (
            [statistics.median(each[name][part] for each in found[size]) for size in sizes] for part in (0, 1)
        )
        memory = [f"{measure.number(peak)} MB" for peak in peaks]
        rows.append([f"`{name}`", *map(measure.duration, times), measure.ratio(times[1], times[0]), *memory])
    measure.table(
        "Walking the whole ledger",
        ["call", *(f"a run among {size:,}" for size in sizes), "ratio", *(f"peak memory, {size:,}" for size in sizes)],
        rows,
        "One-step runs. The three calls are made in this order in a new process; the peak is that process's so far.",
    )


if __name__ == "__main__":
    main()
