"""A ledger that cannot be reached, where every request waits out its timeout."""

import asyncio
import time

from amends import LedgerError, Saga
from support.app import async_only
from support.ledgers import Tapped, in_memory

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
