"""Activities that Temporal gives up, and runs that a worker keeps dropping from its cache."""

import asyncio
import random

import pytest

from amends import Saga
from support.processes import eventually
from support.world import BUSY, LOST_REPLY, LOST_REQUEST, OK, REFUSED, Gate, World


def test_a_lost_read_runs_again(temporal, world):
    gate = world.hold("search")
    temporal.worker(saga := world.saga("search", search={"compensability": "read_only"}))
    temporal.start(saga, run_id=temporal.id)
    gate.wait_for_caller()
    temporal.lose(*temporal.pending())
    assert (temporal.run(saga).status, world.calls) == ("completed", ["search", "search"])


def test_a_lost_hook_is_asked_again_and_is_no_refusal(temporal, world):
    gate, asked = Gate(), []

    def check():
        asked.append(True)
        if len(asked) == 1:
            gate.hold()

    temporal.worker(saga := world.saga("flight", flight={"check": check}))
    temporal.start(saga, run_id=temporal.id)
    gate.wait_for_caller()
    temporal.lose(*temporal.pending())
    report = temporal.run(saga)
    gate.open()
    assert (report.status, world.effects, len(asked)) == ("completed", "+flight", 2)


def test_a_lost_call_stays_unknown_while_its_sibling_is_settled(temporal, world):
    gates = world.hold("flight"), world.hold("hotel")
    temporal.worker(saga := world.saga("flight hotel", Saga("trip", parallel=True)))
    temporal.start(saga, run_id=temporal.id)
    for gate in gates:
        gate.wait_for_caller()
    temporal.lose(temporal.pending()[0])
    eventually(lambda: temporal.report(temporal.id).steps["flight"].status == "unknown")
    gates[1].open()
    report = temporal.run(saga)
    assert (report.status, report.unresolved, world.effects) == ("needs_attention", ["flight"], "+hotel -hotel")
    assert world.calls.count("flight") == 1


def test_a_worker_that_thaws_does_not_make_a_call_that_another_has_made_since(temporal, world):
    from .cluster import Stalling

    saga = world.saga("flight", flight={"lookup": world.lookup, "timeout": 1, "settle": 0.1})
    temporal.worker(saga, lease=2, worker={"interceptors": [Stalling(gate := Gate())]})
    assert temporal.run(saga).status == "completed"
    gate.open()
    temporal.stop_workers()  # which waits for its activities
    assert world.effects == "+flight"


def test_a_worker_that_thaws_says_that_it_never_made_the_call(temporal, world):
    from .cluster import Stalling

    temporal.worker(saga := world.saga("flight"), lease=2, worker={"interceptors": [Stalling(gate := Gate())]})
    assert temporal.run(saga).steps["flight"].status == "unknown"
    gate.open()
    assert (temporal.wait(temporal.handle().result())["status"], world.calls) == ("compensated", [])


def test_on_attention_is_told_again_until_it_has_listened(temporal, world):
    told = []

    def on_attention(report):
        told.append(report.status)
        if len(told) == 1:
            raise ConnectionError("the pager is down")

    temporal.worker(saga := world.saga("flight", flight={"approval": True}), on_attention=on_attention)
    for _ in range(3):
        temporal.run(saga)
    assert told == ["waiting", "waiting"]


@pytest.mark.parametrize("server_config", [["limit.historyCount.suggestContinueAsNew=40"]], ids=[""])
def test_random_faults_with_constant_replays_leave_all_or_nothing(temporal):
    names, cases = ["a", "b", "c", "d"], []
    for seed in range(6):
        chance, world = random.Random(seed), World(asynchronous=seed % 3 == 0)
        safe = {"lookup": world.lookup, "settle": 0.05}
        for name in names:
            world.script(name, *chance.choices([OK, OK, BUSY, LOST_REPLY, LOST_REQUEST, REFUSED], k=2))
            world.script(f"undo {name}", chance.choice([OK, BUSY, LOST_REPLY, LOST_REQUEST]))
        options = {name: {**safe, "undo": safe, "approval": chance.random() < 0.3} for name in names}
        cases.append((world, world.saga(" ".join(names), Saga(f"saga{seed}", parallel=seed % 2 == 0), **options)))
    temporal.worker(*(saga for _, saga in cases), worker={"max_cached_workflows": 2})

    async def finish(saga):
        orchestrator = temporal.orchestrator
        report = await orchestrator.arun(saga, check=False)
        while report.todo:
            await orchestrator.aapprove(report.todo[0].approval.id, by="support")
            report = await orchestrator.arun(saga, run_id=report.run_id, check=False)
        return report.status

    async def finish_all():
        return await asyncio.gather(*(finish(saga) for _, saga in cases))

    statuses = temporal.wait(finish_all())
    assert set(statuses) == {"completed", "compensated"}
    for (world, _), status in zip(cases, statuses, strict=True):
        made, removed = (sorted(each[1:] for each in world.effects.split() if each[0] == sign) for sign in "+-")
        assert (made, removed) == ((names, []) if status == "completed" else (sorted(set(made)), made))
