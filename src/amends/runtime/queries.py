"""Reading runs, their histories and their approvals, from any process and without definitions."""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import get_args

from amends.core.scheduler import Scheduler
from amends.core.status import UNFINISHED, Status, due, pending_approvals
from amends.errors import InvalidInput, LedgerCorrupt, RunNotFound
from amends.ledger.protocol import PRUNED, Stored
from amends.report import history as trail
from amends.report.model import Approval, Entry, Report
from amends.report.todo import approval_of
from amends.runtime.audit import pages, position_of
from amends.runtime.blocking import run_incompatibility
from amends.runtime.manager import RunManager
from amends.runtime.recovery import unreadable

Moment = datetime | timedelta | float


def moment(now: float, name: str, value: Moment) -> float:
    """Turns a datetime, an age, or seconds since the epoch into seconds since the epoch."""
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, timedelta):
        if value < timedelta(0):
            raise InvalidInput(f"{name} is an age, and cannot be negative: for 30 days ago give timedelta(days=30)")
        return now - value.total_seconds()
    if isinstance(value, int | float):
        return value
    raise InvalidInput(f"{name} must be a datetime or a timedelta, not {value!r}")


def report(manager: RunManager, stored: Stored) -> Report:
    scheduler, registry = Scheduler(manager.state_of(stored)), manager.registry
    state = scheduler.state
    has_definitions = registry.tools if state.is_scope else registry.sagas
    if (
        has_definitions
        and stored.summary.status in UNFINISHED
        and not stored.summary.owner
        and due(scheduler) is not None
    ):
        # Looking ahead starts the actions whose time has come, so it gets a scheduler of its own.
        return manager.report(scheduler, run_incompatibility(registry, Scheduler(state), manager.clock.now()))
    return manager.report(scheduler)


def check_listing(status: str | Collection[str] | None, limit: int | None) -> Collection[str] | None:
    """Checks the filters of a listing, and returns the statuses to list."""
    statuses = [status] if isinstance(status, str) or not isinstance(status, Collection | None) else status
    for each in statuses or ():
        if each not in get_args(Status):
            raise InvalidInput(f"there is no status {each!r}; choose from: {', '.join(get_args(Status))}")
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise InvalidInput(f"limit must be a whole number, zero or more, not {limit!r}")
    return statuses


def runs(
    manager: RunManager,
    status: str | Collection[str] | None,
    saga: str | None,
    since: Moment | None,
    limit: int | None,
    before: str | None,
    asking: bool,
) -> list[Report]:
    manager.check_open()
    statuses = check_listing(status, limit)
    if not isinstance(saga, str | None):
        raise InvalidInput(f"saga must be a saga's name, not {saga!r}")
    summaries = manager.ledger.runs(
        statuses=statuses,
        saga=saga,
        asking=asking,
        since=None if since is None else moment(manager.clock.now(), "since", since),
        before=None if before is None else position_of(manager, before),
        limit=limit,
    )
    reports = []
    for summary in summaries:
        try:
            if (stored := manager.ledger.read(summary.run_id)) and stored.summary.status != PRUNED:
                reports.append(report(manager, stored))
        except LedgerCorrupt as error:
            reports.append(unreadable(summary, error))
    return reports


def history(manager: RunManager, run_id: str) -> list[Entry]:
    stored = manager.read(run_id)
    return trail.history(run_id, manager.chain.open(stored), [record.hash for record in stored.records])


def approvals(manager: RunManager, run_id: str | None) -> list[Approval]:
    manager.check_open()
    run_ids = (summary.run_id for page in pages(manager.ledger, UNFINISHED, asking=True) for summary in page)
    found, now = [], manager.clock.now()
    for each in run_ids if run_id is None else [run_id]:
        try:
            state = manager.state_of(manager.read(each))
        except (LedgerCorrupt, RunNotFound):
            if run_id is not None:
                raise
            continue
        found += [
            (request.at, state, request) for request in pending_approvals(Scheduler(state)) if request.expires_at > now
        ]
    return [approval_of(state, request) for _, state, request in sorted(found, key=lambda each: each[0])]
