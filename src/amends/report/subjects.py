"""Builds what the policy and the approver are shown. Each gets a copy, so that it cannot change the run."""

from collections.abc import Callable
from decimal import Decimal

from amends.core.state import RunState
from amends.core.values import plain
from amends.engine.requests import Invoke
from amends.report.model import Approval, Proposal, Report
from amends.report.todo import approval_of


def subject_of(state: RunState, request: Invoke, report: Callable[[], Report]) -> Approval | Proposal:
    if request.hook == "approver":
        return approval_of(state, request.subject).model_copy(deep=True)
    rules = state.steps[request.step].rules
    arguments, cost = request.subject
    return Proposal(
        state.id,
        request.step,
        rules.tool,
        request.kind,
        plain(arguments),
        rules.compensability,
        None if cost is None else Decimal(cost),
        plain(state.start.context),
        report,
    )
