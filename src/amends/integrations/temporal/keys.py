"""Keeping a custom idempotency key to one run. Temporal lets one workflow have an id, so a claim is a workflow."""

import hashlib
from itertools import count

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from amends.integrations.temporal import wire
from amends.integrations.temporal.executions import locate


@workflow.defn(name=wire.KEY_WORKFLOW, sandboxed=False)
class KeyWorkflow:
    @workflow.run
    async def run(self) -> None:
        """Its id and memo are the claim."""


async def claim(client: Client, task_queue: str, run_id: str, nonce: str, tool: str, key: str) -> str | None:
    """Returns the other run that holds the key, if one does. A claim is never removed; the next one follows it."""
    digest = hashlib.sha256(repr((tool, key)).encode()).hexdigest()
    for number in count():
        claim_id = f"{wire.KEY_WORKFLOW}:{digest}:{number}"
        try:
            await client.start_workflow(
                wire.KEY_WORKFLOW,
                id=claim_id,
                task_queue=task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo={"run_id": run_id, "nonce": nonce},
            )
            break
        except WorkflowAlreadyStartedError:
            holder = await (await client.get_workflow_handle(claim_id).describe()).memo()
        if holder["nonce"] == nonce:
            break
        if not await _ended_without_effect(client, holder["run_id"], holder["nonce"], tool, key):
            return str(holder["run_id"])
    return None


async def _ended_without_effect(client: Client, run_id: str, nonce: str, tool: str, key: str) -> bool:
    found = await locate(client, run_id)
    if found is None or not found.finished or found.state.start.nonce != nonce:
        return False
    step = found.state.by_key.get((tool, key))
    return step is None or step.action.key != key or not step.action.may_have_effect
