"""Keeping a custom idempotency key to one run. Temporal lets one open workflow have an id, so a claim is a workflow."""

import hashlib
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import WorkflowAlreadyStartedError

from amends.integrations.temporal import wire
from amends.integrations.temporal.executions import describe, locate, unless_gone

_LOOK_AGAIN = 7 * 24 * 3600.0


@activity.defn(name=wire.RETAINED)
async def is_retained(run_id: str) -> bool:
    return await describe(activity.client(), run_id) is not None


@workflow.defn(name=wire.KEY_WORKFLOW, sandboxed=False)
class KeyWorkflow:
    @workflow.run
    async def run(self, run_id: str) -> None:
        """Its id and memo are the claim. It stays open, or Temporal would forget it sooner than its run."""
        while True:
            await workflow.sleep(_LOOK_AGAIN)
            if not await workflow.execute_activity(is_retained, run_id, start_to_close_timeout=timedelta(minutes=1)):
                return


async def claim(client: Client, task_queue: str, run_id: str, nonce: str, tool: str, key: str) -> str | None:
    """Returns the other run that holds the key, if one does."""
    claim_id = f"{wire.KEY_WORKFLOW}:{hashlib.sha256(repr((tool, key)).encode()).hexdigest()}"
    while True:
        try:
            await client.start_workflow(
                wire.KEY_WORKFLOW, run_id, id=claim_id, task_queue=task_queue, memo={"run_id": run_id, "nonce": nonce}
            )
        except WorkflowAlreadyStartedError as error:
            held = client.get_workflow_handle(claim_id, run_id=error.run_id)
        else:
            return None
        with unless_gone():
            holder = await (await held.describe()).memo()
            if holder["nonce"] == nonce:
                return None
            if await _still_holds(client, holder["run_id"], holder["nonce"], tool, key):
                return str(holder["run_id"])
            await held.terminate(reason="its run no longer holds the key")  # that execution, not a rival's newer one


async def _still_holds(client: Client, run_id: str, nonce: str, tool: str, key: str) -> bool:
    found = await locate(client, run_id)
    if found is None or found.state.start.nonce != nonce:
        return False
    step = found.state.by_key.get((tool, key))
    return not found.finished or (step is not None and step.action.key == key and step.action.may_have_effect)
