"""Everyday calls among a million finished runs, against the same among a thousand."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from amends import Orchestrator
from benchmarks import measure, planting

PARKED = 20
PAGE = 20
STARTED = 20


def calls(orchestrator: Orchestrator, size: int, times: int) -> dict[str, Callable[[], float]]:
    world, saga = planting.one_step()
    gated, chance = planting.gated(), random.Random(0)
    for _ in range(PARKED):
        orchestrator.run(gated)
    for number in chance.sample(range(size), min(size, 1_000)):
        orchestrator.verify(planting.run_id(number))

    def run(make_id: Callable[[], str | None]) -> float:
        seconds = measure.seconds_each(lambda: orchestrator.run(saga, run_id=make_id()), times)
        world.check(times)
        return seconds

    def recover() -> float:
        for _ in range(STARTED):
            orchestrator.start(saga)
        seconds = measure.seconds_each(orchestrator.recover)
        world.check(STARTED)
        return seconds

    def reading(call: Callable[[], object], expected: object) -> float:
        if (found := call()) != expected:
            raise AssertionError(f"expected {expected!r}, found {found!r}")
        return measure.seconds_each(call, times)

    def any_status() -> str:
        return orchestrator.report(planting.run_id(chance.randrange(size))).status

    return {
        "`run`": partial(run, lambda: None),
        "`run` under a random id": partial(run, lambda: chance.randbytes(16).hex()),
        f"`recover`, {STARTED} runs to move": recover,
        "`recover`, none to move": partial(reading, orchestrator.recover, []),
        "`report` of a random run": partial(reading, any_status, "completed"),
        f"`approvals`, {PARKED} pending": partial(reading, lambda: len(orchestrator.approvals()), PARKED),
        f"`runs`, the first {PAGE}": partial(reading, lambda: len(orchestrator.runs(limit=PAGE)), PAGE),
        "`runs` by status": partial(reading, lambda: len(orchestrator.runs(status="waiting", limit=PAGE)), PARKED),
        "`runs` by saga": partial(reading, lambda: len(orchestrator.runs(saga="gated", limit=PAGE)), PARKED),
    }


def main() -> None:
    options = measure.options(__doc__)
    few, many = sizes = options.size(1_000, 20), options.size(1_000_000, 200)
    with options.folder() as folder, ExitStack() as stack:
        by_size = {}
        for size in sizes:
            planting.plant_finished(folder / str(size), size)
            by_size[size] = calls(stack.enter_context(Orchestrator(folder / str(size))), size, options.size(200, 2))
        turns = {(name, size): by_size[size][name] for name in by_size[few] for size in sizes}
        measure.warm_up(turns, options)
        found = measure.medians(turns, options.rounds)
        megabytes = (folder / str(many)).stat().st_size / 1e6
    measure.table(
        "Among many finished runs",
        ["call", f"among {few:,}", f"among {many:,}", "ratio"],
        [
            [
                name,
                *(measure.duration(found[name, size]) for size in sizes),
                measure.ratio(found[name, many], found[name, few]),
            ]
            for name in by_size[few]
        ],
        "The finished runs are copies of a real one-step run, each with its own id, time and hash chain; a sample is"
        f" verified. The larger file has {measure.number(megabytes)} MB.",
    )


if __name__ == "__main__":
    main()
