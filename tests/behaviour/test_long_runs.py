"""What a long run costs at each step does not grow with its length, and nothing is skipped to make it so."""

import sqlite3
import sys
from contextlib import closing, suppress

import pytest

from amends import (
    AmbiguousCall,
    ApprovalRequired,
    DecisionError,
    LedgerCorrupt,
    MemoryLedger,
    Orchestrator,
    RunMismatch,
    compensable,
)
from amends.testing import FakeClock

LONG = 20  # steps, which make a run long enough for its state to be kept


@compensable(compensate=lambda: None)
def note(number: int) -> int:
    return number


@compensable(compensate=lambda: None, approval=True)
def pay(number: int) -> int:
    return number


def fill(orchestrator, tool, steps):
    with orchestrator.scope("job") as scope:
        for number in range(steps):
            with suppress(ApprovalRequired):
                tool(number)
        scope.suspend()


def enter(orchestrator, tool, number):
    with orchestrator.scope("job", atomic=False) as scope:
        tool(number)
        scope.suspend()
    return scope


def asking_with_attention(ledger, steps):
    told = []
    with Orchestrator(ledger, on_attention=lambda report: told.append(report.status)) as orchestrator:
        fill(orchestrator, pay, steps)
    assert len(told) == steps


def approving_each(ledger, steps):
    with Orchestrator(ledger) as orchestrator:
        fill(orchestrator, pay, steps)
        reports = [orchestrator.approve(approval.id, by="Grace") for approval in orchestrator.approvals()]
    assert (len(reports[0].todo), reports[-1].todo[0].reason) == (steps - 1, "caller")


def reading_the_report(ledger, steps):
    seen = []
    with Orchestrator(ledger, policy=lambda proposal: seen.append(len(proposal.report.succeeded))) as orchestrator:
        fill(orchestrator, note, steps)
    assert seen == list(range(steps))


def entering_again(ledger, steps):
    with Orchestrator(ledger) as orchestrator:
        for number in range(steps):
            assert len(enter(orchestrator, note, number).report.succeeded) == number + 1


def calls_made(job, *args):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        job(*args)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("store", ["memory", "sqlite"])
@pytest.mark.parametrize("job", [asking_with_attention, approving_each, reading_the_report, entering_again])
def test_work_is_in_proportion_to_the_steps(job, store, tmp_path):
    def work(steps):
        return calls_made(job, MemoryLedger() if store == "memory" else tmp_path / f"{steps}.db", steps)

    work(2)  # Imports and schemas are not counted.
    assert work(100) < 4.2 * work(25)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.db"


@pytest.fixture
def orchestrator(path):
    """Its scope `job` is long, and has just been left."""
    with Orchestrator(path, clock=FakeClock()) as orchestrator:
        for number in range(LONG):
            enter(orchestrator, note, number)
        yield orchestrator


def test_a_call_of_any_earlier_entry_is_known(orchestrator):
    with orchestrator.scope("job", atomic=False):
        for number in (0, LONG - 1):
            with pytest.raises(AmbiguousCall):
                note(number)


def test_a_scope_that_was_left_keeps_its_report(orchestrator):
    left = enter(orchestrator, note, LONG)
    enter(orchestrator, note, LONG + 1)
    left.report.steps.clear()
    assert len(left.report.steps) == LONG + 1


def test_what_another_orchestrator_added_is_read(orchestrator, path):
    with Orchestrator(path, tools=[note], clock=FakeClock()) as other:
        enter(other, note, LONG)
    report = enter(orchestrator, note, LONG + 1).report
    assert [step.result for step in report.steps.values()] == list(range(LONG + 2))


def test_a_restored_run_is_read_though_it_has_as_many_events(orchestrator, path, tmp_path):
    with closing(sqlite3.connect(path)) as live, closing(sqlite3.connect(tmp_path / "backup.db")) as backup:
        live.backup(backup)
        enter(orchestrator, note, 100)
        backup.backup(live)
    with Orchestrator(path, tools=[note], clock=FakeClock()) as other:
        enter(other, note, 200)
    report = enter(orchestrator, note, 300).report
    assert [step.result for step in report.steps.values()][LONG:] == [200, 300]
    assert orchestrator.verify() == 1


def test_a_run_whose_head_was_changed_is_refused(orchestrator, path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE runs SET head = 'sha256:0'")
    with pytest.raises(LedgerCorrupt):
        enter(orchestrator, note, LONG)


def test_an_approval_that_was_decided_elsewhere_is_not_decided_again(path):
    with Orchestrator(path) as orchestrator, Orchestrator(path) as other:
        fill(orchestrator, pay, LONG)
        first, second, *_ = orchestrator.approvals()
        orchestrator.approve(first.id, by="Grace")
        other.reject(second.id, by="Ada")
        with pytest.raises(DecisionError, match="not pending"):
            orchestrator.approve(second.id, by="Grace")


def test_old_steps_are_checked_again_when_their_tool_changes(orchestrator):
    @compensable(compensate=lambda: None, name="note")
    def renamed(count: int) -> int:
        return count

    enter(orchestrator, renamed, LONG)
    with pytest.raises(RunMismatch, match="no longer fits step 'note':"):
        enter(orchestrator, renamed, LONG + 1)
