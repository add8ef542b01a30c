"""Idempotency keys, in a namespace that forgets finished workflows at once."""

from datetime import timedelta

import pytest

from support.processes import eventually
from support.world import REFUSED


@pytest.fixture
def server_config():
    return ['system.namespaceMinRetentionLocal="1ms"', 'history.retentionTimerJitterDuration="1ms"']


@pytest.fixture
def saga(temporal, world):
    temporal.use_new_namespace(retention=timedelta(seconds=1))
    return world.saga("flight hotel", flight={"idempotency_key": lambda: "order-1"}, hotel={"approval": True})


def is_gone(temporal, workflow_id):
    from temporalio.service import RPCError, RPCStatusCode

    try:
        temporal.wait(temporal.handle(workflow_id).describe())
    except RPCError as error:
        return error.status == RPCStatusCode.NOT_FOUND
    return False


def test_a_key_stays_taken_while_its_run_waits_for_longer_than_the_retention(temporal, world, saga):
    world.script("flight", REFUSED)
    temporal.worker(saga)
    temporal.run(saga, run_id="refused")
    assert temporal.run(saga).status == "waiting"
    temporal.run(saga, run_id="sooner")
    eventually(lambda: is_gone(temporal, "refused") and is_gone(temporal, "sooner"))
    assert f"KeyReused: run {temporal.id!r}" in temporal.run(saga, run_id="later").steps["flight"].message
    assert world.effects == "+flight"


def test_a_claim_ends_once_its_run_is_gone(monkeypatch, temporal, world, saga):
    monkeypatch.setattr("amends.integrations.temporal.keys._LOOK_AGAIN", 0.2)
    temporal.worker(saga)
    approval = temporal.run(saga).todo[0].approval

    async def claims():
        return [each.id async for each in temporal.client.list_workflows("WorkflowType = 'amends.key'")]

    eventually(lambda: temporal.wait(claims()))
    [claim] = map(temporal.handle, temporal.wait(claims()))
    eventually(lambda: temporal.wait(claim.describe()).history_length > 15)  # it has looked, and stayed
    temporal.approve(approval.id, by="support")
    eventually(lambda: is_gone(temporal, claim.id))


def test_a_request_that_comes_again_has_its_keys_and_another_under_the_freed_id_has_not(temporal, world, server):
    from .cluster import Queue

    temporal.use_new_namespace(retention=timedelta(seconds=1))
    temporal.worker(saga := world.saga("flight"))
    for item in ("Osaka", "Osaka", "Oslo"):
        eventually(lambda: is_gone(temporal, temporal.id))
        temporal.use(temporal.client)  # A new caller remembers nothing.
        temporal.run(saga, {"item": item})
    elsewhere = Queue(server)
    elsewhere.worker(saga)
    elsewhere.run(saga, {"item": "Osaka"}, run_id=temporal.id)
    elsewhere.stop_workers()
    first, again, other_request, other_namespace = world.keys()
    assert (again, len({first, other_request, other_namespace})) == (first, 3)


def test_an_id_stays_taken_while_its_run_is_being_undone(temporal, world):
    temporal.use_new_namespace(retention=timedelta(seconds=3))
    temporal.worker(saga := world.saga("flight", flight={"undo": {"approval": True}}))
    temporal.run(saga)
    temporal.undo(temporal.id, by="support")
    eventually(lambda: is_gone(temporal, temporal.id))
    assert (temporal.run(saga).status, world.calls) == ("waiting", ["flight"])
