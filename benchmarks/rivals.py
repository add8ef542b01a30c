"""The peers, each at its fastest setting that is still durable. None is given an address to report to."""

import asyncio
import logging
import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from benchmarks import measure
from benchmarks.workload import Contender, Refused, World, on_tasks, on_threads

# More threads only fight over SQLite's lock: they slow DBOS down, and safeact's sagas begin to fail.
MOST_THREADS = 4


@contextmanager
def _kept_in_wal(path: Path) -> Iterator[None]:
    """An idle connection spares a peer the checkpoint that SQLite makes whenever its last connection closes."""
    with closing(sqlite3.connect(path)) as idle:
        idle.execute("PRAGMA journal_mode=WAL")
        idle.execute("SELECT * FROM sqlite_master").fetchall()
        if idle.execute("PRAGMA synchronous").fetchone() != (2,):  # the peers take the build's default
            measure.unavailable("a build of SQLite that defaults to synchronous=FULL, or the peers are not durable")
        yield


@contextmanager
def safeact_on(path: Path, world: World) -> Iterator[Contender]:
    import safeact

    plan, expected = world.plan(world.act, world.refuse), (safeact.SagaFailed,) if world.work.fails else ()

    def run() -> None:
        with suppress(*expected), safeact.Saga(uuid.uuid4().hex, store) as saga:
            for action in plan:
                saga.step(action, compensate=world.undo)

    with _kept_in_wal(path):
        store = safeact.Store(str(path))
        yield on_threads(run, min(world.work.at_once, MOST_THREADS))


@contextmanager
def agent_saga_on(path: Path, world: World) -> Iterator[Contender]:
    """`FileWAL`, because `MmapWAL` does not sync before a call.

    `durable_commit=False` lets an outcome share a sync with the next intent, as it does in amends.
    """
    from agent_saga import ActionSemantics, Compensation, SagaContext
    from agent_saga.wal import FileWAL

    logging.getLogger("agent_saga").setLevel(logging.CRITICAL)
    plan, log = world.plan(world.aact, world.arefuse), FileWAL(path)

    def compensation(result: str | None) -> Compensation | None:
        return None if result is None else Compensation(world.aundo, {"result": result}, handler="undo")

    async def run() -> None:
        saga = SagaContext(wal=log, durable_commit=False)
        await saga.begin()
        try:
            for action in plan:
                await saga.execute("step", ActionSemantics.COMPENSABLE, action, compensate=compensation)
        except Refused:
            await saga.rollback()
            await saga.finish(aborted=True)
        else:
            await saga.finish()

    with asyncio.Runner() as runner:
        runner.run(log.start())
        try:
            yield on_tasks(run, world.work.at_once, runner)
        finally:
            runner.run(log.close())


@contextmanager
def dbos_at(url: str, world: World, most_threads: int = 64) -> Iterator[Contender]:
    """Sync workflows, because its async ones do the same database work after a hand-off to a thread."""
    for name in [name for name in os.environ if name.startswith("DBOS")]:
        del os.environ[name]  # these could point it at a cloud service or a collector
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "CRITICAL"})

    @DBOS.step()
    def act() -> str:
        return world.act()

    @DBOS.step()
    def refuse() -> str:
        return world.refuse()

    @DBOS.step()
    def undo(result: str) -> None:
        world.undo(result)

    @DBOS.workflow()
    def run() -> None:
        results = []
        try:
            for action in world.plan(act, refuse):
                results.append(action())
        except Refused:
            for result in reversed(results):
                undo(result)

    try:
        DBOS.launch()
        yield on_threads(run, min(world.work.at_once, most_threads))
    finally:
        DBOS.destroy(destroy_registry=True)


@contextmanager
def dbos_on(path: Path, world: World) -> Iterator[Contender]:
    with _kept_in_wal(path), dbos_at(f"sqlite:///{path}", world, MOST_THREADS) as contender:
        yield contender


PEERS = {"safeact": safeact_on, "agent-saga": agent_saga_on, "DBOS": dbos_on}
ON_THREADS = ("safeact", "DBOS")


def require() -> None:
    if not all(map(find_spec, ("safeact", "agent_saga", "dbos"))):
        measure.unavailable("the peers: pip install -r benchmarks/requirements.txt")
