"""Sagas a second on one PostgreSQL server: amends beside DBOS, and beside the commits alone."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import psycopg

from amends.ledger.postgres import PostgresLedger
from benchmarks import measure, rivals
from benchmarks.workload import Contender, Work, World, amends_on, on_threads, rate
from tests.support.postgres import postgres, program

BARE = "bare commits"
ROWS = {
    "sync": Work(),
    "sync, failing": Work(fails=True),
    "async": Work(asynchronous=True),
    "sync, 64 at once": Work(at_once=64),
    "async, 64 at once": Work(asynchronous=True, at_once=64),
}


@contextmanager
def amends_at(url: str, world: World) -> Iterator[Contender]:
    with closing(PostgresLedger(url)) as ledger, amends_on(ledger, world) as contender:
        yield contender


@contextmanager
def bare_at(url: str, world: World) -> Iterator[Contender]:
    """One durable insert before each call and after the last, and nothing else."""

    def run() -> None:
        for call in [world.act] * world.work.steps + [partial(world.undo, world.result)] * world.work.compensations:
            commit()
            call()
        commit()

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS bare (id bigserial PRIMARY KEY, body text)")
        commit = partial(connection.execute, "INSERT INTO bare (body) VALUES (%s)", ["x" * 300])
        yield on_threads(run, 1)


CONTENDERS = {"amends": amends_at, "DBOS": rivals.dbos_at, BARE: bare_at}


def rates(options: measure.Options, url: str, work: Work) -> dict[str, float]:
    seconds = 0 if options.quick else 0.4
    with ExitStack() as stack:
        turns = {}
        for name, opened in CONTENDERS.items():
            if name != BARE or work.at_once == 1:  # sagas that run together share commits, so these are no limit
                world = World(work)
                turns[name] = partial(rate, stack.enter_context(opened(url, world)), world, seconds)
        measure.warm_up(turns, options)
        return measure.medians(turns, options.rounds)


def main() -> None:
    options = measure.options(__doc__)
    rivals.require()
    try:
        program("initdb")
    except FileNotFoundError:
        measure.unavailable("PostgreSQL's server programs, such as `initdb`")
    if os.geteuid() == 0 and not all(path.stat().st_mode & 1 for path in (options.dir, *options.dir.parents)):
        measure.unavailable("a --dir that the user postgres can reach, since the server does not run as root")
    rows = []
    with postgres(options.dir) as server:
        [(version,)] = server.execute("SHOW server_version")
        for label, work in ROWS.items():
            found = rates(options, server.url(), work)
            figures = [measure.number(found[name]) if name in found else "" for name in CONTENDERS]
            against_bare = measure.ratio(found[BARE], found["amends"]) if BARE in found else ""
            rows.append([label, *figures, measure.ratio(found["amends"], found["DBOS"]), against_bare])
    measure.table(
        "Sagas a second on PostgreSQL",
        ["work", *CONTENDERS, "speed against DBOS", "time against bare commits"],
        rows,
        f"PostgreSQL {version.split()[0]} with its default settings, on the same machine, over loopback TCP. Four steps"
        " that do nothing, one saga at a time, unless the row says otherwise. In a failing saga the last step fails"
        " and the others are compensated. DBOS runs sync workflows in every row, on threads for 64 at once.",
    )


if __name__ == "__main__":
    main()
