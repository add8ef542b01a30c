"""The cost of a step in jobs that come back to their whole run at each step, in a short run and in a long one."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from uuid import uuid4

from amends import ApprovalRequired, MemoryLedger, Orchestrator, compensable
from benchmarks import measure


@compensable(compensate=lambda: None)
def note(number: int) -> int:
    return number


@compensable(compensate=lambda: None, approval=True)
def pay(number: int) -> int:
    return number


def asking(orchestrator: Orchestrator, steps: int, run_id: str | None = None) -> float:
    start = time.perf_counter()
    with orchestrator.scope(run_id) as scope:
        for number in range(steps):
            with suppress(ApprovalRequired):
                pay(number)
    seconds = time.perf_counter() - start
    assert len(scope.report.todo) == steps, "the calls did not ask"
    return seconds


def approving(orchestrator: Orchestrator, steps: int) -> float:
    asking(orchestrator, steps, run_id := uuid4().hex)
    start = time.perf_counter()
    for approval in orchestrator.approvals(run_id):
        orchestrator.approve(approval.id, by="bench")
    seconds = time.perf_counter() - start
    assert not orchestrator.approvals(run_id), "the approvals were not recorded"
    return seconds


def calling(orchestrator: Orchestrator, steps: int) -> float:
    start = time.perf_counter()
    with orchestrator.scope() as scope:
        for number in range(steps):
            note(number)
    seconds = time.perf_counter() - start
    assert len(scope.report.succeeded) == steps, "the calls were not recorded"
    return seconds


def entering(orchestrator: Orchestrator, steps: int) -> float:
    run_id, start = uuid4().hex, time.perf_counter()
    for number in range(steps):
        with orchestrator.scope(run_id, atomic=False) as scope:
            note(number)
            scope.suspend()
    seconds = time.perf_counter() - start
    assert len(scope.report.succeeded) == steps, "the calls were not recorded"
    return seconds


Job = Callable[[Orchestrator, int], float]
JOBS: dict[str, tuple[Job, dict[str, Callable]]] = {
    "asking for approval, with `on_attention`": (asking, {"on_attention": lambda report: None}),
    "approving each": (approving, {}),
    "a policy that reads `proposal.report`": (calling, {"policy": lambda p: "ask" if p.report.failed else None}),
    "entering the scope again": (entering, {}),
}


def main() -> None:
    options = measure.options(__doc__)
    sizes, rows = (options.size(100, 2), options.size(1_000, 20)), []
    for store in ("`MemoryLedger`", "SQLite"):
        for label, (job, hooks) in JOBS.items():
            with ExitStack() as stack:
                folder = stack.enter_context(options.folder())
                ledger = folder / "ledger" if store == "SQLite" else MemoryLedger()
                orchestrator = stack.enter_context(Orchestrator(ledger, **hooks))
                turns = {steps: partial(job, orchestrator, steps) for steps in sizes}
                measure.warm_up(turns, options, folder)
                few, many = (seconds / steps for steps, seconds in measure.medians(turns, options.rounds).items())
            rows.append([label, store, measure.duration(few), measure.duration(many), measure.ratio(many, few)])
    measure.table(
        "A step that comes back to its run",
        ["a step of", "ledger", *(f"in a run of {steps:,}" for steps in sizes), "ratio"],
        rows,
        "A cost that grew with the square of a run's length would have a ratio near 10.",
    )


if __name__ == "__main__":
    main()
