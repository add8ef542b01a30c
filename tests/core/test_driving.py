"""What the engine asks of its driver."""

from decimal import Decimal

import pytest

from amends.core import events as ev
from amends.core.spec import CallSpec, StepSpec
from amends.core.state import fold
from amends.engine.drive import drive
from amends.engine.requests import Wait
from amends.engine.run import Run, Settings


@pytest.mark.timeout(10)
def test_a_pivot_that_is_due_waits_for_another_callers_call_in_flight():
    events = [ev.Started(at=0, nonce="n", atomic=False)]
    for name in ("pay", "book"):
        rules = StepSpec(tool=name, pivot=name == "pay", action=CallSpec(idempotent=True))
        events.append(ev.StepAdded(at=0, step=name, tool=name, rules=rules, arguments={}, fingerprint=name))
        events.append(ev.Intent(at=0, step=name, attempt=1, key=name, worker="w", deadline=30))
    events += [ev.OwnerLost(at=1, step="pay", attempt=1, retry_at=1), ev.Exited(at=1)]
    run = Run(fold("r", events), Settings(approval_ttl=60, auto_approve_cost=Decimal(0), lease=30), now=2, worker="w")
    run.busy["book"] = (0, 0)
    assert isinstance(next(drive(run)), Wait)
