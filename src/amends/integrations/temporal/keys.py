"""Keeping a custom idempotency key to one run. Temporal lets one open workflow have an id, so a claim is a workflow."""

import hashlib
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.exceptions import WorkflowAlreadyStartedError

from amends.integrations.temporal.executions import describe, locate, unless_gone

_WORKFLOW = "amends.key"
_LOOK_AGAIN = 7 * 24 * 3600.0


@activity.defn(name="amends.retained")
async def is_retained(run_id: str) -> bool:
    return await describe(activity.client(), run_id) is not None


@workflow.defn(name=_WORKFLOW, sandboxed=False)
class KeyWorkflow:
    @workflow.run
    async def run(self, run_id: str) -> None:
        """Its id and memo are the claim. It stays open, or Temporal would forget it sooner than its run."""
        while True:
            await workflow.sleep(_LOOK_AGAIN)
            if not await workflow.execute_activity(is_retained, run_id, start_to_close_timeout=timedelta(minutes=1)):
                return


async def claim(client: Client, task_queue: str, run_id: str, nonce: str, key: tuple[str, str]) -> str | None:
    """Claims a tool's key for a run. Returns the other run that holds it, if one does."""
    claim_id = f"{_WORKFLOW}:{hashlib.sha256(repr(key).encode()).hexdigest()}"
    while True:
        try:
            await client.start_workflow(
                _WORKFLOW, run_id, id=claim_id, task_queue=task_queue, memo={"run_id": run_id, "nonce": nonce}
            )
        except WorkflowAlreadyStartedError as error:
            held = client.get_workflow_handle(claim_id, run_id=error.run_id)
        else:
            return None
        with unless_gone():
            holder = await (await held.describe()).memo()
            if holder["nonce"] == nonce:
                return None
            if await _still_holds(client, holder["run_id"], holder["nonce"], key):
                return str(holder["run_id"])
            await held.terminate(reason="its run no longer holds the key")  # A rival's newer claim is left alone.


async def _still_holds(client: Client, run_id: str, nonce: str, key: tuple[str, str]) -> bool:
    found = await locate(client, run_id)
    if found is None or found.state.start.nonce != nonce:
        return False
    return not found.finished or found.state.holder_of(key) is not None
