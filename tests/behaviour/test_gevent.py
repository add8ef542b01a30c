"""Async steps in a process that gevent has patched."""

import subprocess
import sys

import pytest

from support.processes import PATIENCE

PROGRAM = """
from gevent import monkey
monkey.patch_all()

import asyncio, sys, gevent
from amends import Failed, Orchestrator, Saga

booked = set()

async def book(number: int) -> int:
    await asyncio.sleep(0.005)
    booked.add(number)
    return number

async def cancel(result: int) -> None:
    booked.remove(result)

def pay(number: int) -> None:
    gevent.sleep(0.005)
    if number % 2:
        raise Failed("declined")

async def loop_of_its_own():
    return "untouched"

saga = Saga("trip").step("book", book, compensate=cancel).step("pay", pay, compensate=lambda: None, timeout=60)
with Orchestrator(sys.argv[1]) as orchestrator:
    requests = [gevent.spawn(orchestrator.run, saga, {"number": number}, check=False) for number in range(20)]
    statuses = [request.get().status for request in requests]
    assert statuses == ["completed", "compensated"] * 10, statuses
    assert booked == set(range(0, 20, 2)), booked
    assert asyncio.run(loop_of_its_own()) == "untouched"
    assert asyncio.run(orchestrator.arun(saga, {"number": 100}, run_id="async")).status == "completed"
"""


def test_async_steps_run_and_leave_other_greenlets_alone(tmp_path):
    pytest.importorskip("gevent")
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "ledger.db")]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (ended.returncode, ended.stderr) == (0, "")
