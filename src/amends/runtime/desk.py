"""What people do with runs, from any process and without definitions: read them, and decide."""

from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from typing import Any, get_args

from amends.core import decisions
from amends.core import events as ev
from amends.core.agenda import Agenda
from amends.core.state import RunState
from amends.core.verdicts import UNFINISHED, Status, due, pending_approvals
from amends.definition.bindings import Memory
from amends.definition.faults import storable
from amends.definition.shapes import shape_mismatch
from amends.definition.values import Unstorable, untyped
from amends.engine.drive import decide
from amends.errors import DecisionError, InvalidInput, LedgerCorrupt, RunNotFound
from amends.ledger.protocol import PRUNED, Stored
from amends.report import history as trail
from amends.report.model import Approval, Entry, Report
from amends.report.todo import approval_of
from amends.runtime.audit import pages, position_of
from amends.runtime.blocking import run_obstacle
from amends.runtime.driver import Driver
from amends.runtime.host import RunManager
from amends.runtime.live import LiveRun
from amends.runtime.recovery import unreadable
from amends.runtime.registry import Registry

Decision = Callable[[Agenda, float, str, str], list[ev.Event]]  # (agenda, now, by, note)
Moment = datetime | timedelta | float


def moment(now: float, name: str, value: Moment) -> float:
    """A datetime, an age, or seconds since the epoch."""
    if isinstance(value, datetime):
        return value.timestamp()
    if isinstance(value, timedelta):
        if value < timedelta(0):
            raise InvalidInput(f"{name} is an age, and cannot be negative: for 30 days ago give timedelta(days=30)")
        return now - value.total_seconds()
    if isinstance(value, int | float):
        return value
    raise InvalidInput(f"{name} must be a datetime or a timedelta, not {value!r}")


def report(host: RunManager, stored: Stored) -> Report:
    agenda, registry = Agenda(host.state_of(stored)), host.registry
    state = agenda.state
    has_definitions = registry.tools if state.is_scope else registry.sagas
    if has_definitions and stored.summary.status in UNFINISHED and not stored.summary.owner and due(agenda) is not None:
        # Looking ahead starts the moves whose time has come, so it gets a scheduler of its own.
        return host.report(agenda, run_obstacle(registry, Agenda(state), host.clock.now()))
    return host.report(agenda)


def check_listing(status: str | Collection[str] | None, limit: int | None) -> Collection[str] | None:
    """Returns the statuses to list."""
    statuses = [status] if isinstance(status, str) or not isinstance(status, Collection | None) else status
    for each in statuses or ():
        if each not in get_args(Status):
            raise InvalidInput(f"there is no status {each!r}; choose from: {', '.join(get_args(Status))}")
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise InvalidInput(f"limit must be a whole number, zero or more, not {limit!r}")
    return statuses


def runs(
    host: RunManager,
    status: str | Collection[str] | None,
    saga: str | None,
    since: Moment | None,
    limit: int | None,
    before: str | None,
    asking: bool,
) -> list[Report]:
    host.check_open()
    statuses = check_listing(status, limit)
    if not isinstance(saga, str | None):
        raise InvalidInput(f"saga must be a saga's name, not {saga!r}")
    summaries = host.ledger.runs(
        statuses=statuses,
        saga=saga,
        asking=asking,
        since=None if since is None else moment(host.clock.now(), "since", since),
        before=None if before is None else position_of(host, before),
        limit=limit,
    )
    reports = []
    for summary in summaries:
        try:
            if (stored := host.ledger.read(summary.run_id)) and stored.summary.status != PRUNED:
                reports.append(report(host, stored))
        except LedgerCorrupt as error:
            reports.append(unreadable(summary, error))
    return reports


def history(host: RunManager, run_id: str) -> list[Entry]:
    stored = host.read(run_id)
    return trail.history(run_id, host.chain.open(stored), [record.hash for record in stored.records])


def approvals(host: RunManager, run_id: str | None) -> list[Approval]:
    host.check_open()
    run_ids = (summary.run_id for page in pages(host.ledger, UNFINISHED, asking=True) for summary in page)
    found, now = [], host.clock.now()
    for each in run_ids if run_id is None else [run_id]:
        try:
            state = host.state_of(host.read(each))
        except (LedgerCorrupt, RunNotFound):
            if run_id is not None:
                raise
            continue
        found += [
            (request.at, state, request) for request in pending_approvals(Agenda(state)) if request.expires_at > now
        ]
    return [approval_of(state, request) for _, state, request in sorted(found, key=lambda each: each[0])]


async def answer(host: RunManager, driver: Driver, id: str, approved: bool, by: str, note: str) -> Report:
    def decision(agenda: Agenda, now: float, by: str, note: str) -> list[ev.Event]:
        return decisions.answer_approval(agenda, now, id, approved, by, note)

    try:
        return await record(host, driver, decisions.run_of_approval(str(id)), decision, by, note, None)
    except RunNotFound:
        raise DecisionError(f"there is no approval {id!r}") from None


async def resolve(
    host: RunManager,
    driver: Driver,
    run_id: str,
    step: str,
    choice: str,
    by: str,
    result: Any,
    note: str,
    revision: int | None,
) -> Report:
    def decision(agenda: Agenda, now: float, by: str, note: str) -> list[ev.Event]:
        return decisions.resolve(agenda, now, step, str(choice).strip().lower(), by, note, stored)

    def store() -> Any:
        return store_result(host.registry, host.state_of(host.read(run_id)), step, choice, result)

    stored = None if result is None else await driver.blocking(store)
    return await record(host, driver, run_id, decision, by, note, revision)


def store_result(registry: Registry, state: RunState, name: str, decision: str, result: Any) -> Any:
    """Checked against the step's own type, where this process has its definition, and else against its outline."""
    step, saga = state.steps.get(name), registry.saga_of(state)
    tool = step and (saga.tools.get(name) if saga else registry.memory_of(state).tools.get(step.declared.tool))
    try:
        stored = untyped().store(result)
        if str(decision).strip().lower() not in ("happened", "retry"):
            return stored  # No other decision takes a result, which is the better thing to be told.
        if step and tool and step.option <= len(tool.alternatives):
            codec = tool.option(step.option).result_codec
            stored = codec.restore(stored, codec.load(stored))
        elif step and (mismatch := shape_mismatch(step.rules, result)):
            raise Unstorable(mismatch)
    except Unstorable as error:
        raise DecisionError(f"that result does not fit step {name!r} of run {state.id!r}: {error}") from None
    return stored


def signed(decision: Decision, by: str, note: str, revision: int | None) -> Callable[[Agenda, float], list[ev.Event]]:
    if not isinstance(by, str) or not by.strip():
        raise DecisionError("a decision needs `by`: who is making it")

    def events(agenda: Agenda, now: float) -> list[ev.Event]:
        if revision is not None and agenda.state.seq != revision:
            raise DecisionError(f"run {agenda.state.id!r} has changed since it was read; look at it again")
        return decision(agenda, now, storable(by.strip(), 255), storable(str(note or "")))

    return events


async def record(
    host: RunManager, driver: Driver, run_id: str, decision: Decision, by: str, note: str, revision: int | None
) -> Report:
    def read() -> LiveRun:
        stored, agenda = host.load(run_id)
        run = host.open(agenda.state, stored, None, None, Memory())
        run.reuse(agenda)
        return run

    events = signed(decision, by, note, revision)
    run = await driver.blocking(read)
    await driver.drive(run, decide(run, events))
    host.wake_workers()
    host.recent.keep(run)
    return run.report()
