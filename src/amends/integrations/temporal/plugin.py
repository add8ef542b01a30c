"""What a worker needs to run sagas."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import temporalio.worker
from temporalio.plugin import SimplePlugin

from amends import Approval, DefinitionError, Entry, Proposal, Report, Saga
from amends.adapters.driver import Amount, Duration, Registry, Worker, configure
from amends.integrations.temporal.activities import Activities
from amends.integrations.temporal.keys import KeyWorkflow, is_retained
from amends.integrations.temporal.reports import in_own_words
from amends.integrations.temporal.upgrade import keep_handing_over
from amends.integrations.temporal.workflow import RunWorkflow


class AmendsPlugin(SimplePlugin):
    """Give it to a `Worker`, or with no arguments to a `Replayer`. The options are those of `Orchestrator`.

    `lease` is how long a worker may be silent before its calls count as lost, and how long a call may queue.
    """

    def __init__(
        self,
        sagas: Iterable[Saga] = (),
        *,
        provide: Mapping[str, Callable[[Any], Any]] | None = None,
        policy: Callable[[Proposal], Any] | None = None,
        approver: Callable[[Approval], Any] | None = None,
        approval_ttl: Duration = 72 * 3600,
        auto_approve_cost: Amount = 0,
        lease: Duration = 30,
        on_event: Callable[[Entry], Any] | None = None,
        on_attention: Callable[[Report], Any] | None = None,
    ) -> None:
        given: dict[str, Callable[[Any], Any] | None] = {
            "policy": policy, "approver": approver, "on_event": on_event, "on_attention": on_attention
        }  # fmt: skip
        settings, observers = configure("AmendsPlugin", given, provide, approval_ttl, auto_approve_cost, lease)
        registry = Registry(sagas, (), dict(provide or {}))
        try:
            for saga in registry.sagas.values():
                registry.check_saga(saga)
        except DefinitionError as error:
            raise DefinitionError(in_own_words(str(error))) from None
        activities = Activities(Worker(registry, replace(settings, queueing=settings.lease), observers))
        super().__init__(
            "amends",
            workflows=[RunWorkflow, KeyWorkflow],
            activities=[activities.admit, activities.call, activities.recall, is_retained],
        )

    async def run_worker(
        self, worker: temporalio.worker.Worker, next: Callable[[temporalio.worker.Worker], Awaitable[None]]
    ) -> None:
        """While the worker runs, it takes on the runs that an earlier release left open on its task queue."""
        upgrading = asyncio.create_task(keep_handing_over(worker.client, worker.task_queue))
        try:
            await super().run_worker(worker, next)
        finally:
            upgrading.cancel()
