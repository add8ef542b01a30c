"""Real processes share one SQLite file and get SIGKILL at random moments. The services' journals judge the result."""

import asyncio
import itertools
import os
import random
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field

from amends import DecisionError, Failed, Orchestrator, OutcomeUnknown, SagaFailed
from simulation import shop
from simulation.shop import Journal
from simulation.truth import FINAL
from support.processes import fork

_AT_ONCE = 3
_MOST_CALM_ROUNDS = 40


@dataclass
class Tally:
    kills: int = 0
    runs: int = 0
    calls_cut_off: int = 0
    problems: list[str] = field(default_factory=list)


def kill_at_random(folder, kills, seed=0):
    """The seed fixes what is asked for. Where each kill lands is up to the scheduler."""
    chance, tally = random.Random(seed), Tally()
    (folder / "orders").mkdir()
    children = []

    def kill(child):
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        tally.kills += 1
        if child.exitcode != -signal.SIGKILL:
            tally.problems.append(f"error: a process ended by itself, with the code {child.exitcode}")
        child.close()

    def journals_changed():
        return (folder / "orders").stat().st_mtime_ns

    try:
        for number in range(kills):
            role = chance.choice((_run_sagas, _run_sagas_at_once, _run_scopes, _work, _attend) if number else [_work])
            children.append(fork(lambda role=role, number=number: _live(folder, role, f"{seed}-{number}")))
            # On a busy machine a process needs longer to get as far as doing anything.
            before, give_up = journals_changed(), time.monotonic() + 0.15
            while journals_changed() == before and time.monotonic() < give_up:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.08))
            if len(children) == _AT_ONCE:
                kill(children.pop(chance.randrange(_AT_ONCE)))
    finally:
        while children:
            kill(children.pop())
    with _open(folder) as orchestrator:
        _let_it_end(orchestrator, folder)
        _judge(orchestrator, folder, tally)
    return tally


def _open(folder):
    return Orchestrator(folder / "ledger.db", sagas=shop.sagas, tools=shop.tools)


def _live(folder, role, name):
    random.seed(name)

    def orders():
        for number in itertools.count():
            run_id = f"{name}-{number}"
            sold_out = random.choice(("", "", "", *shop.TOOLS))
            yield run_id, {"order": str(folder / "orders" / run_id), "sold_out": sold_out}

    role(_open(folder), orders(), folder)


def _tell(folder, report):
    """What a caller is told is part of the world: nothing may follow it."""
    if report.status in FINAL:
        Journal(folder / "orders" / report.run_id).add("told", report.status)


def _run_sagas(orchestrator, orders, folder):
    for run_id, order in orders:
        _tell(folder, orchestrator.run(random.choice(shop.sagas), order, run_id=run_id, check=False))


def _run_sagas_at_once(orchestrator, orders, folder):
    async def run():
        for run_id, order in orders:
            _tell(folder, await orchestrator.arun(random.choice(shop.sagas), order, run_id=run_id, check=False))

    async def run_several():
        await asyncio.gather(run(), run(), run())

    asyncio.run(run_several())


def _run_scopes(orchestrator, orders, folder):
    for run_id, order in orders:
        with suppress(SagaFailed, Failed, OutcomeUnknown, ConnectionResetError), orchestrator.scope(run_id) as scope:
            for tool in shop.tools:
                tool(**order)
        _tell(folder, scope.report)


def _work(orchestrator, orders, folder):
    run_id, order = next(orders)
    orchestrator.start(shop.sagas[0], order, run_id=run_id)
    orchestrator.work()


def _attend(orchestrator, orders, folder):
    while True:
        _decide(orchestrator, folder)
        for report in orchestrator.recover():
            _tell(folder, report)
        time.sleep(0.01)


def _decide(orchestrator, folder):
    """Follows each report's `todo`, and tells the truth."""
    for report in orchestrator.runs(status=("waiting", "needs_attention")):
        for todo in report.todo[:1]:
            journal = Journal(folder / "orders" / report.run_id)
            with suppress(DecisionError):  # somebody else was first
                if todo.approval:
                    orchestrator.approve(todo.approval.id, by="support")
                elif todo.step and todo.commands:
                    if todo.reason == "unknown":
                        truth = "happened" if journal.count("made", todo.step) else "did_not_happen"
                    else:
                        is_undone = todo.reason == "compensation" and journal.count("undone", todo.step)
                        truth = "compensated" if is_undone else "retry"
                    orchestrator.resolve(report.run_id, todo.step, truth, by="support", revision=report.revision)


def _let_it_end(orchestrator, folder):
    for _ in range(_MOST_CALM_ROUNDS):
        orchestrator.recover()
        _decide(orchestrator, folder)
        if not orchestrator.runs(status=("running", "waiting", "compensating", "needs_attention"), limit=1):
            return
        time.sleep(0.05)


def _judge(orchestrator, folder, tally):
    tally.runs = orchestrator.verify()
    reports = {report.run_id: report for report in orchestrator.runs()}
    for path in (folder / "orders").iterdir():
        if path.name not in reports:
            tally.problems.append(f"orphan: {path.name} had effects, and the ledger does not know it")
    for run_id, report in reports.items():
        lines = Journal(folder / "orders" / run_id).lines()
        tally.problems += (f"{problem}: {run_id} is {report.status} after {lines}" for problem in judge(report, lines))
        tally.calls_cut_off += sum("its process stopped before" in each.text for each in orchestrator.history(run_id))


def judge(report, lines):
    effects = [(what, tool) for what, tool, _ in lines if what != "told"]
    made, undone = ({tool for what, tool in effects if what == wanted} for wanted in ("made", "undone"))
    if report.status not in FINAL:
        yield "stuck"
    if len(set(effects)) < len(effects):
        yield "duplicate"
    if report.status == "compensated" and made != undone:
        yield "orphan"
    is_whole = made == set(shop.TOOLS) and not undone
    after_telling = {line[:2] for line in itertools.dropwhile(lambda line: line[0] != "told", lines)}
    if (report.status == "completed") != is_whole or after_telling - {("told", report.status)}:
        yield "false report"
    if {"flight", "hotel"} <= undone and effects.index(("undone", "flight")) < effects.index(("undone", "hotel")):
        yield "order"
