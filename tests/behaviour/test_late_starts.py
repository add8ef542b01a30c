"""A call that begins some time after its intent, and so after its deadline was stored."""

import threading

from amends import MemoryLedger, Orchestrator, Saga, current
from amends.runtime import background
from amends.testing import FakeClock


def test_a_function_is_told_the_deadline_that_the_ledger_holds():
    clock, told = FakeClock(), []

    class Slow(MemoryLedger):
        def write(self, writes, now):
            clock.advance(2)
            return super().write(writes, now)

    saga = Saga("pay").step("charge", lambda: told.append(current().deadline.timestamp()), compensate=lambda: None)
    orchestrator = Orchestrator(Slow(), clock=clock)
    orchestrator.run(saga, run_id="r")
    assert [round(entry.event.deadline, 3) for entry in orchestrator.history("r") if entry.type == "intent"] == [
        round(each, 3) for each in told
    ]


def test_a_call_whose_thread_begins_after_its_deadline_is_withdrawn_and_made_afresh(app, monkeypatch):
    charged, pauses, monotonic = [], [60.0], background.monotonic

    def paused_before_the_first_call():
        is_ours = threading.current_thread().name.startswith("amends")
        return monotonic() + (pauses.pop() if is_ours and pauses else 0.0)

    monkeypatch.setattr(background, "monotonic", paused_before_the_first_call)
    saga = Saga("pay").step("charge", lambda: charged.append(900), compensate=lambda: None, timeout=20)
    assert app.play(saga).status == "completed"
    assert (app.outcomes(), charged) == (["charge action withdrawn", "charge action succeeded"], [900])
