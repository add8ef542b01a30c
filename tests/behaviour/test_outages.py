"""A ledger that cannot be reached, where every request waits out its timeout."""

import asyncio
import time

import pytest

from amends import LedgerError, Saga
from support.app import RUN, async_only
from support.ledgers import Tapped, in_memory
from support.processes import eventually
from support.world import Fault

RUNS = 32


@in_memory
@async_only
def test_runs_wait_out_an_outage_together_not_in_turn(boot, ledger):
    everyone, down, requests = asyncio.Barrier(RUNS), asyncio.Event(), []

    def request(_):
        if down.is_set():
            requests.append(True)
            time.sleep(0.02)
            raise LedgerError("connection refused")

    async def act():
        await everyone.wait()
        down.set()

    (tapped := Tapped(ledger, before=request)).read = lambda run_id: request(run_id) or ledger.read(run_id)
    orchestrator, saga = boot(tapped).orchestrator, Saga("trip").step("flight", act, compensate=lambda: None)

    async def together():
        return await asyncio.gather(*(orchestrator.arun(saga) for _ in range(RUNS)), return_exceptions=True)

    assert [type(each) for each in asyncio.run(together())] == [LedgerError] * RUNS
    assert len(requests) < RUNS


class Outage:
    """Refuses every write from the moment that the flight is booked."""

    def __init__(self, world):
        self.is_on, self.refused = False, 0
        world.script("flight", Fault(then=lambda: setattr(self, "is_on", True)))

    def __call__(self, number):
        if self.is_on:
            self.refused += 1
            raise LedgerError("connection refused")


@pytest.mark.parametrize("closed", [False, True], ids=["open", "closed"])
def test_a_known_outcome_is_stored_when_the_outage_ends(boot, world, ledger, closed):
    saga, outage = world.saga("flight hotel"), Outage(world)
    app, other = boot(Tapped(ledger, before=outage)), boot(sagas=[saga])
    with pytest.raises(LedgerError):
        app.play(saga)
    if closed:
        app.close()
    eventually(lambda: outage.refused >= 5)
    assert other.recover() == []

    outage.is_on = False
    eventually(other.recover)
    other.expect("completed", "+flight +hotel")


def test_a_run_can_go_on_as_soon_as_the_outage_ends(boot, world, ledger):
    saga, app = world.saga("flight hotel"), boot(Tapped(ledger, before=(outage := Outage(world))))
    with pytest.raises(LedgerError):
        app.play(saga)

    outage.is_on = False
    app.play(saga)
    app.expect("completed", "+flight +hotel")


def test_an_outcome_kept_past_the_lease_still_counts(boot, world, ledger, clock):
    saga, outage = world.saga("flight hotel"), Outage(world)
    with pytest.raises(LedgerError):
        boot(Tapped(ledger, before=outage)).play(saga)
    clock.advance(3600)
    (other := boot(sagas=[saga])).recover()
    assert other.report(RUN).unresolved == ["flight"]

    outage.is_on = False
    eventually(other.recover)
    other.expect("compensated", "+flight -flight")
