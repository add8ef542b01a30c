"""The saga that every contender runs, and the proof that it ran."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from amends import Compensation, Ledger, Orchestrator, Saga, SagaFailed
from benchmarks import measure

More = Callable[[], bool]  # whether to start another saga
Contender = Callable[[More], None]  # runs sagas until there are no more


class Refused(Exception):
    """How the last step of a failing saga fails."""


class Line(BaseModel):
    sku: str
    count: int


class Order(BaseModel):
    customer: str
    lines: list[Line]
    total: Decimal


class Receipt(BaseModel):
    id: str
    amount: Decimal


ORDER = Order(customer="c-19", lines=[Line(sku="tea", count=2), Line(sku="cup", count=1)], total=Decimal("24.50"))


@dataclass(frozen=True)
class Work:
    steps: int = 4
    fails: bool = False
    result_size: int = 2
    at_once: int = 1
    io: float = 0.0  # the seconds that each action waits for its service
    # These bind amends alone. A peer always runs plain steps in its fastest style, and without timeouts.
    style: Literal["plain", "typed", "hooked"] = "plain"
    asynchronous: bool = False
    timeout: float | None = None

    def __post_init__(self) -> None:
        if (self.io and not self.asynchronous) or (self.style != "plain" and (self.asynchronous or self.fails)):
            raise ValueError("I/O is for async steps, and a style for sync steps that succeed")

    @property
    def compensations(self) -> int:
        return self.steps - 1 if self.fails else 0

    @property
    def commits(self) -> int:
        """One before each call, and one after the last."""
        return self.steps + self.compensations + 1


class World:
    """Steps that do nothing but count themselves. Appending to a list is safe from any thread."""

    def __init__(self, work: Work) -> None:
        self.work, self.result = work, "x" * work.result_size
        self.actions: list[None] = []
        self.compensations: list[bool] = []

    def act(self) -> str:
        self.actions.append(None)
        return self.result

    def refuse(self) -> str:
        self.actions.append(None)
        raise Refused

    def undo(self, result: str) -> None:
        self.compensations.append(result == self.result)

    def charge(self, order: Order) -> Receipt:
        return Receipt(id=self.act(), amount=order.total)

    def refund(self, result: Receipt) -> None:
        self.undo(result.id)

    def book(self, customer: str) -> str:
        return self.act()

    async def aact(self) -> str:
        if self.work.io:
            await asyncio.sleep(self.work.io)
        return self.act()

    async def arefuse(self) -> str:
        return self.refuse()

    async def aundo(self, result: str) -> None:
        self.undo(result)

    def plan(self, act: Callable, refuse: Callable) -> list[Callable]:
        return [act] * (self.work.steps - 1) + [refuse if self.work.fails else act]

    def check(self, sagas: int) -> None:
        """Raise unless exactly that many sagas' calls were made since the last check."""
        found = len(self.actions), len(self.compensations), all(self.compensations)
        expected = sagas * self.work.steps, sagas * self.work.compensations, True
        if found != expected:
            raise AssertionError(f"(actions, compensations, given their results) should be {expected}, not {found}")
        self.actions.clear()
        self.compensations.clear()


def rate(contender: Contender, world: World, seconds: float) -> float:
    """Return sagas a second, over at least that long and at least one saga for each caller."""
    asked, started = itertools.count(), []
    start = time.perf_counter()

    def more() -> bool:
        if next(asked) >= world.work.at_once and time.perf_counter() - start > seconds:
            return False
        started.append(None)
        return True

    contender(more)
    elapsed = time.perf_counter() - start
    world.check(len(started))
    return len(started) / elapsed


def on_threads(saga: Callable[[], object], at_once: int) -> Contender:
    def caller(more: More) -> None:
        while more():
            saga()

    def callers(more: More) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(caller, [more] * at_once))

    return caller if at_once == 1 else callers


def on_tasks(saga: Callable[[], Awaitable[object]], at_once: int, runner: asyncio.Runner) -> Contender:
    async def caller(more: More) -> None:
        while more():
            await saga()

    async def callers(more: More) -> None:
        await asyncio.gather(*(caller(more) for _ in range(at_once)))

    return lambda more: runner.run(callers(more))


def styled(world: World) -> tuple[Callable, dict[str, Any], dict[str, Any]]:
    """Return an action in the work's style, its options, and the arguments to call it with."""
    if world.work.style == "typed":
        return world.charge, {"compensate": world.refund}, {"order": ORDER}
    if world.work.style == "plain":
        return world.act, {"compensate": world.undo}, {}
    hooks = {
        "check": lambda customer: True,
        "approval": lambda customer: False,
        "snapshot": lambda customer: {"rooms": 1},
        "verify": lambda result: None,
        "external_id": lambda result: result,
    }
    return world.book, {"compensate": world.undo, **hooks}, {"customer": "c-19"}


def saga_of(world: World) -> Saga:
    work = world.work
    limit = {} if work.timeout is None else {"timeout": work.timeout}
    act, refuse, undo = (
        (world.aact, world.arefuse, world.aundo) if work.asynchronous else (world.act, world.refuse, world.undo)
    )
    saga = Saga("bench")
    if work.style != "plain":
        action, options, _ = styled(world)
        for number in range(work.steps):
            saga = saga.step(f"step{number}", action, **options, **limit)
        return saga
    for number, action in enumerate(world.plan(act, refuse)):
        saga = saga.step(f"step{number}", action, compensate=Compensation(undo, **limit), fails_on=Refused, **limit)
    return saga


@contextmanager
def amends_on(ledger: Path | Ledger, world: World) -> Iterator[Contender]:
    saga, work = saga_of(world), world.work
    expected, given = (SagaFailed,) if work.fails else (), styled(world)[2] or None

    def run() -> None:
        with suppress(*expected):
            orchestrator.run(saga, given)

    async def arun() -> None:
        with suppress(*expected):
            await orchestrator.arun(saga)

    with Orchestrator(ledger) as orchestrator, asyncio.Runner() as runner:
        yield on_tasks(arun, work.at_once, runner) if work.asynchronous else on_threads(run, work.at_once)


@contextmanager
def bare_on(path: Path, world: World) -> Iterator[Contender]:
    """The same calls with a commit before each and after the last, one saga at a time, and nothing else."""
    work = world.work

    def run() -> None:
        for _ in range(work.steps):
            commit()
            world.act()
        for _ in range(work.compensations):
            commit()
            world.undo(world.result)
        commit()

    with measure.bare_commits(path, 300 + work.result_size * work.steps // work.commits) as commit:
        yield on_threads(run, 1)
