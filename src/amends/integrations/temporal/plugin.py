"""What a worker needs to run sagas."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from temporalio.plugin import SimplePlugin

from amends.definition.options import Amount, Duration
from amends.definition.saga import Saga
from amends.errors import DefinitionError
from amends.integrations.temporal.activities import Activities
from amends.integrations.temporal.keys import KeyWorkflow, is_retained
from amends.integrations.temporal.reports import in_own_words
from amends.integrations.temporal.workflow import SagaWorkflow
from amends.report.model import Approval, Entry, Proposal, Report
from amends.runtime.registry import Registry
from amends.runtime.settings import configure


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
        activities = Activities(registry, replace(settings, queueing=settings.lease), observers)
        super().__init__(
            "amends",
            workflows=[SagaWorkflow, KeyWorkflow],
            activities=[activities.admit, activities.call, activities.recall, is_retained],
        )
