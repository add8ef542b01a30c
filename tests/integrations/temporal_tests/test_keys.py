"""Custom idempotency keys, in a namespace that forgets finished workflows at once."""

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
