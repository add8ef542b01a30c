"""How long a request is taken to be on its way, and who waits for it."""

import asyncio
import threading

import pytest

from amends import Failed, MemoryLedger, Orchestrator, RunBusy, Saga, Transient, current
from amends.testing import FakeClock
from support.app import RUN, sync_only
from support.processes import PATIENCE, in_thread


class SlowService:
    """Takes the request, loses the connection, and acts `delay` seconds later."""

    def __init__(self, clock, delay):
        self.clock, self.delay, self.lands_at, self.refunded_at = clock, delay, [], []

    def charge(self) -> str:
        self.lands_at.append(self.clock.now() + self.delay)
        raise ConnectionResetError

    def find(self):
        return "ch_1" if any(time <= self.clock.now() for time in self.lands_at) else None

    def refund(self):
        self.refunded_at.append(self.clock.now())

    def saga(self, base=None, **options):
        return (base or Saga("pay")).step("charge", self.charge, compensate=self.refund, **options)


@pytest.mark.parametrize(("delay", "options"), [(8, {}), (34, {}), (100, {"timeout": 120})])
def test_no_trace_does_not_count_until_after_the_deadline(app, clock, delay, options):
    service = SlowService(clock, delay)
    report = app.play(service.saga(lookup=service.find, **options))
    assert (report.status, report.steps["charge"].result, len(service.lands_at)) == ("completed", "ch_1", 1)
    assert clock.now() - service.lands_at[0] <= 10


@sync_only
def test_a_request_that_lands_after_its_process_was_stopped_is_not_made_again(boot, clock):
    service = SlowService(clock, 8)

    def charge() -> str:
        service.lands_at.append(clock.now() + service.delay)
        raise SystemExit

    saga = Saga("pay").step("charge", charge, lookup=service.find, compensate=service.refund)
    with pytest.raises(SystemExit):
        boot().play(saga)
    (report,) = boot(sagas=[saga]).recover()
    assert (report.status, report.steps["charge"].result, len(service.lands_at)) == ("completed", "ch_1", 1)


def test_a_settle_that_is_given_counts_from_the_attempts_end(app, clock):
    service, began = SlowService(clock, float("inf")), clock.now()
    assert app.play(service.saga(lookup=service.find, settle=2, retry=1)).status == "compensated"
    assert clock.now() - began == pytest.approx(2, abs=0.1)


def test_a_compensation_in_case_waits_until_the_request_can_no_longer_land(app, clock):
    service = SlowService(clock, 30)
    assert app.play(service.saga(on_unknown="compensate")).status == "compensated"
    assert service.refunded_at[0] > service.lands_at[0]


def test_an_idempotent_call_is_repeated_without_waiting_for_its_lookup(app, clock):
    keys, began = [], clock.now()

    def charge() -> str:
        keys.append(current().key)
        if len(keys) == 1:
            raise ConnectionResetError
        return "ch_1"

    saga = Saga("pay").step("charge", charge, compensate=lambda: None, lookup=lambda: None, idempotent=True)
    assert (app.play(saga).status, len(keys), len(set(keys))) == ("completed", 2, 1)
    assert clock.now() - began < 1


def test_a_deploy_that_raises_settle_applies_to_an_older_run(boot, clock):
    service = SlowService(clock, 100)
    assert boot().play(service.saga(lookup=service.find, settle=20)).status == "waiting"
    worker = boot(sagas=[service.saga(lookup=service.find, settle=120)])
    for seconds in (30, 100):
        clock.advance(seconds)
        worker.recover()
    assert (worker.report(RUN).status, len(service.lands_at)) == ("completed", 1)


def test_a_cancelled_caller_leaves_a_request_that_may_land_to_recovery():
    clock, seats, sent = FakeClock(), [], asyncio.Event()
    service = SlowService(clock, 20)

    async def charge() -> str:
        service.lands_at.append(clock.now() + service.delay)
        sent.set()
        await asyncio.Event().wait()

    saga = Saga("trip").step("seat", lambda: seats.append("1A"), compensate=seats.clear)
    saga = saga.step("charge", charge, lookup=service.find, compensate=service.refund)
    orchestrator, began = Orchestrator(MemoryLedger(), clock=clock), clock.now()

    async def cancel():
        task = asyncio.create_task(orchestrator.arun(saga, run_id=RUN))
        await sent.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    assert clock.now() - began <= 5
    assert (orchestrator.report(RUN).status, seats, service.refunded_at) == ("compensating", [], [])
    orchestrator.recover()
    assert (orchestrator.report(RUN).compensated, len(service.refunded_at)) == (["seat", "charge"], 1)


def test_a_repeatable_action_that_lands_after_its_compensation_goes_to_a_person():
    admins, sent, thawed = set(), threading.Event(), threading.Event()

    def grant() -> None:
        if current().attempt == 1:
            sent.set()
            assert thawed.wait(PATIENCE)
        admins.add("user")

    def bill() -> None:
        raise Failed("declined")

    saga = Saga("signup").step("grant", grant, compensate=lambda: admins.clear(), idempotent=True)
    saga = saga.step("bill", bill, compensate=lambda: None)
    ledger, clock = MemoryLedger(), FakeClock()
    frozen_owner = in_thread(Orchestrator(ledger, clock=clock).run, saga, run_id=RUN)
    assert sent.wait(PATIENCE)
    clock.advance(31)
    orchestrator = Orchestrator(ledger, clock=clock)
    assert orchestrator.run(saga, run_id=RUN, check=False).status == "compensated"

    thawed.set()
    assert isinstance(frozen_owner.exception(PATIENCE), RunBusy)
    report = orchestrator.report(RUN)
    assert (admins, report.status, report.unresolved) == ({"user"}, "needs_attention", ["grant"])
    assert orchestrator.resolve(RUN, "grant", "compensated", by="ops").status == "compensated"


@pytest.mark.parametrize("where", ["check", "policy"])
def test_a_transient_precondition_is_asked_again(boot, world, clock, where):
    asked = []

    def hiccup(proposal=None):
        asked.append(clock.now())
        if len(asked) < 3:
            raise Transient("rate limited", retry_after=2)

    app = boot(policy=hiccup) if where == "policy" else boot()
    app.play(world.saga("flight", flight={"check": hiccup} if where == "check" else {}))
    app.expect("completed", "+flight")
    assert asked[2] - asked[0] >= 4
