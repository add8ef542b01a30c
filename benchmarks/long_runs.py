"""The cost of a step in a long run, against its cost in a short one."""

import statistics
import time
from contextlib import suppress
from functools import partial

from amends import Orchestrator, Saga, SagaFailed, compensable
from benchmarks import measure
from benchmarks.workload import Refused, Work, World, saga_of

SHORT = 10


class TimedWorld(World):
    """The last step fails, and that moment parts the way forward from the way back."""

    turned_at = 0.0

    def refuse(self) -> str:
        self.turned_at = time.perf_counter()
        return super().refuse()


def step_costs(orchestrator: Orchestrator, world: TimedWorld, saga: Saga | None, runs: int) -> tuple[float, float]:
    """Return the seconds of a step forward and of a step back, in that saga or else in a scope."""
    work = world.work
    tool = compensable(compensate=world.undo, fails_on=Refused, name="tool")(
        lambda number: world.act() if number < work.steps else world.refuse()
    )
    forward = back = 0.0
    for _ in range(runs):
        start = time.perf_counter()
        with suppress(SagaFailed, Refused):
            if saga is not None:
                orchestrator.run(saga)
            else:
                with orchestrator.scope():
                    for number in range(1, work.steps + 1):
                        tool(number)
        forward += world.turned_at - start
        back += time.perf_counter() - world.turned_at
    world.check(runs)
    return forward / runs / work.steps, back / runs / work.compensations


def main() -> None:
    options = measure.options(__doc__)
    long, rows = options.size(10_000, 30), []
    for kind in ("saga", "scope"):
        with options.folder() as folder, Orchestrator(folder / "ledger") as orchestrator:
            turns = {}
            for steps, runs in ((SHORT, options.size(100, 1)), (long, 1)):
                world = TimedWorld(Work(steps=steps, fails=True))
                saga = saga_of(world) if kind == "saga" else None
                turns[steps] = partial(step_costs, orchestrator, world, saga, runs)
            measure.warm_up({SHORT: turns[SHORT]}, options, folder)
            found = measure.interleaved(turns, options.rounds)
        for index, way in enumerate(("forward", "back")):
            few, many = (statistics.median(costs[index] for costs in found[steps]) for steps in (SHORT, long))
            rows.append([f"{kind}, {way}", measure.duration(few), measure.duration(many), measure.ratio(many, few)])
    measure.table(
        "A step in a long run",
        ["a step of a", f"in a run of {SHORT}", f"in a run of {long:,}", "ratio"],
        rows,
        "Starting the run counts towards the way forward; the report and the raised error, towards the way back.",
    )


if __name__ == "__main__":
    main()
