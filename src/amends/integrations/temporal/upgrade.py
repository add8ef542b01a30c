"""Handing the open runs of format 1 over to today's workflow, which cannot replay their histories.

The old execution is terminated first, so that its history is final. A new one is then started under the same id, from
the events that this history shows. Whoever finds an execution that was terminated for this reason starts the new one,
so a crash between the two steps loses nothing, and Temporal lets only one start succeed.
"""

import asyncio

from temporalio.client import Client, WorkflowExecutionStatus

from amends import LedgerError
from amends.adapters.driver import get_logger
from amends.integrations.temporal import executions, messages
from amends.integrations.temporal.old_history import HANDED_OVER

_LOOK_SOON, _LOOK_AGAIN = 0.5, 60.0  # An old caller may still start a run, so a worker keeps looking.
_LONGEST_WAIT = 60.0


async def hand_over(client: Client, workflow_id: str) -> bool:
    """Returns False if that must wait for an activity, whose outcome a terminated execution could not take."""
    while (old := await executions.describe(client, workflow_id)) and old.workflow_type == messages.OLD_WORKFLOW:
        is_running = old.status == WorkflowExecutionStatus.RUNNING
        if is_running and old.raw_description.pending_activities:
            return False
        found = await executions.read(client, workflow_id)  # It raises before any harm if the history is unreadable.
        if found is None or found.closed:
            break
        if found.handle.run_id != old.run_id:
            continue
        if old.status == WorkflowExecutionStatus.TERMINATED:
            await executions.start(
                client, old.task_queue, workflow_id, found.snapshot.carrying(found.journal), again=True
            )
        else:
            with executions.unless_gone():  # It may have just closed, or someone else may be handing it over.
                await found.handle.terminate(reason=HANDED_OVER)
    return True


async def await_hand_over(client: Client, workflow_id: str) -> None:
    for _ in range(int(_LONGEST_WAIT / _LOOK_SOON)):
        if await hand_over(client, workflow_id):
            return
        await asyncio.sleep(_LOOK_SOON)
    raise LedgerError(
        f"{workflow_id!r} was begun by an earlier release, and goes on once its pending activity has ended;"
        " check that a worker is running, and ask again"
    )


async def keep_handing_over(client: Client, task_queue: str) -> None:
    """Hands over each open run of the task queue, until it is cancelled."""
    query = f"WorkflowType = '{messages.OLD_WORKFLOW}' AND ExecutionStatus IN ('Running', 'Terminated')"
    done: set[str] = set()
    pause = _LOOK_SOON
    while True:
        waits = False
        try:
            listed = [each async for each in client.list_workflows(query) if each.task_queue == task_queue]
        except Exception as error:
            get_logger().warning("runs of an earlier release cannot be listed", error=type(error).__name__)
            listed = []
        for each in (each for each in listed if each.run_id not in done):
            try:
                if await hand_over(client, each.id):
                    done.add(each.run_id)
                else:
                    waits = True
            except Exception as error:
                get_logger(run_id=each.id).error("run cannot be handed over", error=type(error).__name__)
        pause = 2 * _LOOK_SOON if waits else min(2 * pause, _LOOK_AGAIN)
        await asyncio.sleep(pause)
