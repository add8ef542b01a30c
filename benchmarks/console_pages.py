"""The console's pages among 100,000 runs, against the same among 100."""

import asyncio
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from amends import Orchestrator
from amends.extras import MissingExtra
from amends.testing import FakeClock
from benchmarks import measure, planting

try:
    from amends.console import console
except MissingExtra:
    measure.unavailable("the console's extra: pip install '.[console]'")

FEW_ASKING = 20


def fill(path: Path, size: int, asking: int) -> None:
    """The runs that wait for an approval are the oldest, so that no page finds them by luck."""
    gated, (_, saga) = planting.gated(), planting.one_step()
    planting.plant(path, range(asking), lambda orchestrator: orchestrator.run(gated))
    planting.plant(path, range(asking, size), lambda orchestrator: orchestrator.run(saga))


def pages(size: int) -> dict[str, tuple[str, str]]:
    """Each page's address, and a text that shows it to be the right one."""
    middle = size // 2
    return {
        "inbox": ("/", "Go ahead with send?"),
        "runs": ("/runs", planting.run_id(size - 1)),
        "runs, halfway down": (f"/runs?before={planting.run_id(middle)}", planting.run_id(middle - 1)),
        "runs, filtered": ("/runs?status=waiting&saga=gated", "waiting</span>"),
        "one run": (f"/run?id={planting.run_id(0)}", "Audit trail"),
    }


async def seconds_each(app, address: str, expected: str, times: int) -> float:
    url = urlsplit(address)
    request = {"type": "http", "method": "GET", "path": url.path, "query_string": url.query.encode()}
    sent = []

    async def send(message: dict) -> None:
        sent.append(message)

    start = time.perf_counter()
    for _ in range(times):
        await app({**request, "headers": [(b"host", b"localhost")]}, None, send)
    seconds = (time.perf_counter() - start) / times
    if sent[-2]["status"] != 200 or expected not in sent[-1]["body"].decode():
        raise AssertionError(f"{address} does not show {expected!r}")
    return seconds


def main() -> None:
    options = measure.options(__doc__)
    few, many = sizes = 100, options.size(100_000, 200)
    mixes = {f"{FEW_ASKING} runs": lambda size: FEW_ASKING, "half of the runs": lambda size: size // 2}
    turns = {}
    with options.folder() as folder, ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())

        def turn(*arguments: object) -> float:
            return runner.run(seconds_each(*arguments, options.size(10, 1)))

        for mix, asking in mixes.items():
            for size in sizes:
                fill(path := folder / f"{mix}-{size}", size, asking(size))
                # By this clock, no planted approval has expired.
                orchestrator = stack.enter_context(Orchestrator(path, clock=FakeClock(0)))
                app = console(orchestrator, login=lambda request: "support")
                turns |= {(mix, name, size): partial(turn, app, *page) for name, page in pages(size).items()}
        measure.warm_up(turns, options)
        found = measure.medians(turns, options.rounds)
    measure.table(
        "The console's pages",
        ["page", "needing a person", f"among {few:,}", f"among {many:,}", "ratio"],
        [
            [
                name,
                mix,
                *(measure.duration(found[mix, name, size]) for size in sizes),
                measure.ratio(found[mix, name, many], found[mix, name, few]),
            ]
            for mix in mixes
            for name in pages(few)
        ],
        "From the request to the rendered page, on SQLite, with no network or browser. The runs have one step each.",
    )


if __name__ == "__main__":
    main()
