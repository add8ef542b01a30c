"""Running one call as a saga, to see how its error is read."""

from amends import Failed, MemoryLedger, Orchestrator, Saga
from amends.testing import FakeClock


def run_step(call, **options):
    with Orchestrator(MemoryLedger(), clock=FakeClock()) as orchestrator:
        return orchestrator.run(Saga("s").step("call", lambda: call() and None, **options), check=False).steps["call"]


def outcome(call):
    """The status of a step whose `fails_on` and `classify` both take every error for a clean failure."""
    step = run_step(call, compensate=lambda: None, fails_on=Exception, classify=lambda error: Failed("refused"))
    assert step.attempts == 1
    return step.status


def read(call):
    """The status of a read-only step, and how often it was tried."""
    step = run_step(call, compensability="read_only", retry=2)
    return step.status, step.attempts
