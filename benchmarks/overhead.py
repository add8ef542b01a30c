"""What amends adds to the commits that any durable ledger must make."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from amends import MemoryLedger, Orchestrator, compensable
from benchmarks import measure
from benchmarks.workload import Work, World, amends_on, bare_on, rate, styled

CALLS = 20  # in each scope


def sagas(options: measure.Options, fails: bool) -> list[list[str]]:
    world, seconds = World(Work(fails=fails)), 0 if options.quick else 0.4

    def in_memory() -> float:
        with amends_on(MemoryLedger(), world) as contender:
            return rate(contender, world, seconds)

    with options.folder() as folder, amends_on(folder / "ours", world) as ours, bare_on(folder / "bare", world) as bare:
        turns = {
            "SQLite": partial(rate, ours, world, seconds),
            "`MemoryLedger`": in_memory,
            "bare": partial(rate, bare, world, seconds),
        }
        measure.warm_up(turns, options, folder)
        found = measure.medians(turns, options.rounds)
    limit = 1 / found.pop("bare")
    what = "a failing saga" if fails else "a saga"
    return [_row(f"{what}, {name}", 1 / each, world.work.commits, limit) for name, each in found.items()]


def tool_calls(options: measure.Options) -> list[list[str]]:
    world, scopes = World(Work(steps=CALLS)), options.size(30, 1)
    atool = compensable(compensate=world.aundo)(world.aact)

    def in_style(style: str) -> Callable[[], object]:
        other = World(replace(world.work, style=style))
        other.actions = world.actions
        action, step_options, arguments = styled(other)
        return partial(compensable(**step_options)(action), **arguments)

    def scope(tool: Callable[[], object]) -> float:
        with orchestrator.scope():
            return measure.seconds_each(tool, CALLS)

    async def ascope() -> float:
        async with orchestrator.scope():
            start = time.perf_counter()
            for _ in range(CALLS):
                await atool()
            return (time.perf_counter() - start) / CALLS

    def mean(one_scope: Callable[[], float]) -> float:
        total = sum(one_scope() for _ in range(scopes))
        world.check(scopes)
        return total / scopes

    with (
        options.folder() as folder,
        Orchestrator(folder / "ours") as orchestrator,
        measure.bare_commits(folder / "bare") as commit,
        asyncio.Runner() as runner,
    ):
        turns = {
            "sync": partial(mean, partial(scope, in_style("plain"))),
            "sync, pydantic models": partial(mean, partial(scope, in_style("typed"))),
            "sync, five hooks": partial(mean, partial(scope, in_style("hooked"))),
            "async": partial(mean, lambda: runner.run(ascope())),
            "bare": lambda: 2 * measure.seconds_each(commit, 2 * CALLS * scopes),
        }
        measure.warm_up(turns, options, folder)
        found = measure.medians(turns, options.rounds)
    limit = found.pop("bare")
    return [_row(f"a tool call in a scope, {name}", each, 2, limit) for name, each in found.items()]


def _row(label: str, seconds: float, commits: int, limit: float) -> list[str]:
    return [label, measure.duration(seconds), str(commits), measure.duration(limit), measure.ratio(seconds, limit)]


def main() -> None:
    options = measure.options(__doc__)
    measure.table(
        "Against bare commits",
        ["work", "time", "commits", "their bare time", "ratio"],
        [*sagas(options, fails=False), *sagas(options, fails=True), *tool_calls(options)],
        "Sagas have four steps that do nothing. `MemoryLedger` leaves only the engine's own cost.",
    )


if __name__ == "__main__":
    main()
