"""Sagas a second on a durable local store: amends beside its peers, and beside the commits alone."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from benchmarks import measure, rivals
from benchmarks.workload import Work, World, amends_on, bare_on, rate

TITLE = "Sagas a second"
BARE = "bare commits"
CONTENDERS = {"amends": amends_on, **rivals.PEERS, BARE: bare_on}
ROWS = {
    "sync": Work(),
    "sync, failing": Work(fails=True),
    "sync with timeouts": Work(timeout=10),
    "sync with timeouts, failing": Work(timeout=10, fails=True),
    "async": Work(asynchronous=True),
    "async, failing": Work(asynchronous=True, fails=True),
    "async, 64 at once": Work(asynchronous=True, at_once=64),
    "1 step": Work(steps=1),
    "50 steps": Work(steps=50),
    "100 kB results": Work(result_size=100_000),
    "pydantic models": Work(style="typed"),
    "five hooks": Work(style="hooked"),
    "20 ms of I/O, 1,000 at once": Work(asynchronous=True, io=0.02, at_once=1_000),
}


def rates(options: measure.Options, work: Work) -> dict[str, float]:
    seconds = 0 if options.quick else 2 if work.io else 0.3
    if options.quick:
        work = replace(work, at_once=min(work.at_once, 8))
    with options.folder() as folder, ExitStack() as stack:
        turns = {}
        for name, opened in CONTENDERS.items():
            if name == BARE and work.at_once > 1:  # Sagas that run together share commits, so these are no limit.
                continue
            if name in rivals.ON_THREADS and work.io:  # They would measure only how few threads they are given.
                continue
            world = World(work)
            turns[name] = partial(rate, stack.enter_context(opened(folder / name, world)), world, seconds)
        measure.warm_up(turns, options, folder)
        return measure.medians(turns, options.rounds)


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--row", action="append", choices=ROWS, help="only this row; may be repeated")
    given = parser.parse_args()
    options = measure.Options(given.quick, given.dir)
    rivals.require()
    rows = []
    for label in given.row or ROWS:
        found = rates(options, ROWS[label])
        ours, best = found["amends"], max(found[name] for name in rivals.PEERS if name in found)
        figures = [measure.number(found[name]) if name in found else "" for name in CONTENDERS]
        rows.append(
            [label, *figures, measure.ratio(ours, best), measure.ratio(found[BARE], ours) if BARE in found else ""]
        )
    measure.table(
        TITLE,
        ["work", *CONTENDERS, "speed against the best peer", "time against bare commits"],
        rows,
        "Four steps that do nothing, one saga at a time, unless the row says otherwise. In a failing saga the last step"
        " fails and the others are compensated. Each peer runs in its fastest style in every row, without timeouts:"
        f" agent-saga async, safeact and DBOS sync (64 at once queue for {rivals.MOST_THREADS} threads)."
        " Only amends's steps have models or hooks; the peers run plain steps in those rows too. The row with I/O"
        " leaves out the peers that run on threads.",
    )


if __name__ == "__main__":
    main()
