"""Every release must open a ledger that an earlier format wrote, and finish its runs."""

import io
import shutil
from contextlib import suppress

import pytest
from fixtures.agency import START, Agency
from fixtures.stores import NAMES, restore
from fixtures.write import CITY, FOLDER, audit_key_of, write_sqlite

from amends import ApprovalRequired, LedgerCorrupt, RunMismatch, Saga, tool_call
from amends.testing import FakeClock

BOOKED = "+flight +hotel +car +mail"
# Each run's status as stored, its status once finished, and all that its services have then done.
RUNS = {
    "saga-completed": ("completed", "completed", BOOKED),
    "saga-compensated": ("compensated", "compensated", "+flight +hotel -hotel -flight"),
    "saga-closed": ("closed", "closed", "+flight +hotel +car -hotel -flight"),
    "saga-unknown": ("needs_attention", "compensated", "+flight +hotel +car -hotel -flight -car"),
    "saga-undo-failed": ("needs_attention", "compensated", "+flight +hotel -hotel -flight"),
    "saga-conflict": ("needs_attention", "compensated", "+flight +hotel +car edit -hotel -flight -car"),
    "saga-asking": ("waiting", "completed", "+flight +hostel +car +mail"),
    "saga-retrying": ("waiting", "completed", BOOKED),
    "saga-redeployed": ("waiting", "completed", BOOKED),
    "saga-started": ("running", "completed", BOOKED),
    "saga-killed-in-flight": ("running", "completed", BOOKED),
    "saga-killed-in-hotel": ("running", "completed", BOOKED),
    "saga-killed-undoing": ("compensating", "compensated", "+flight +hotel -hotel -flight"),
    "scope-completed": ("completed", "completed", "+flight +mail +receipt"),
    "scope-made-do": ("completed", "completed", "+flight"),
    "scope-compensated": ("compensated", "compensated", "+flight -flight"),
    "scope-asking": ("waiting", "completed", "+flight +mail +receipt"),
    "scope-approved": ("running", "completed", "+flight +mail +receipt"),
    "scope-unknown": ("needs_attention", "completed", "+car"),
    "scope-killed": ("running", "compensated", "+flight -flight"),
}
EVENTS = """
    started entered exited failures_accepted committed turned_back noticed finished step_added rejoined gates_added
    intent outcome looked_up refused approval_requested approval_decided chose resolved
"""
DECISIONS = {"unknown": "happened", "compensation": "retry", "blocked": "force"}
FRESH = "written by this code"


@pytest.fixture(scope="module")
def fresh_folder(tmp_path_factory):
    write_sqlite(folder := tmp_path_factory.mktemp("fixture"), FRESH)
    return folder


@pytest.fixture(params=[*NAMES, FRESH])
def name(request):
    return request.param


@pytest.fixture
def folder(name, request):
    return request.getfixturevalue("fresh_folder") if name == FRESH else FOLDER


@pytest.fixture
def agency(name, folder, tmp_path):
    return Agency(shutil.copy(folder / f"{name}.jsonl", tmp_path / "journal"))


@pytest.fixture
def orchestrator(name, folder, agency, request):
    with open_later(agency, restore(name, request, folder), name) as orchestrator:
        yield orchestrator


@pytest.fixture
def exported(name, folder):
    return (folder / f"{name}.export.jsonl").read_text("utf-8")


def open_later(agency, ledger, name):
    return agency.open(ledger, clock=FakeClock(START + 3600), audit_key=audit_key_of(name))


def test_every_run_reads_as_it_was_written(orchestrator):
    assert orchestrator.verify() == len(RUNS)
    assert {report.run_id: report.status for report in orchestrator.runs()} == {id: RUNS[id][0] for id in RUNS}
    for status in {stored for stored, _, _ in RUNS.values()}:
        listed = {report.run_id for report in orchestrator.runs(status=status)}
        assert listed == {id for id in RUNS if RUNS[id][0] == status}
    assert {entry.type for id in RUNS for entry in orchestrator.history(id)} == set(EVENTS.split())
    assert {each.run_id for each in orchestrator.approvals()} == {"saga-asking", "saga-redeployed", "scope-asking"}

    conflict = orchestrator.report("saga-conflict")
    (change,) = conflict.steps["car"].diff
    assert (change.field, change.expected, change.found) == ("driver", "us", "someone else")
    assert (conflict.context, conflict.steps["car"].arguments) == ({"tenant": 7}, {"city": CITY})


def test_the_records_are_exported_to_the_byte_as_they_were(orchestrator, exported):
    orchestrator.export(out := io.StringIO())
    assert out.getvalue() == exported


def test_every_run_can_be_finished_and_still_agrees_with_its_export(orchestrator, agency, exported):
    finish_every_run(orchestrator, agency)
    assert orchestrator.verify(against=exported.splitlines()) == len(RUNS)


def finish_every_run(orchestrator, agency):
    for _ in range(3):
        orchestrator.recover()
        for report in orchestrator.runs():
            for todo in report.todo:
                follow(orchestrator, agency, report.run_id, todo)

    ends = {report.run_id: (report.status, agency.effects(report.run_id)) for report in orchestrator.runs()}
    assert ends == {id: RUNS[id][1:] for id in RUNS}
    assert orchestrator.verify() == len(RUNS)


def follow(orchestrator, agency, run_id, todo):
    if todo.approval:
        orchestrator.approve(todo.approval.id, by="support")
    elif todo.reason == "caller":
        with orchestrator.scope(run_id, replay=True), suppress(ApprovalRequired), tool_call("call-3"):
            agency.mail(CITY)
    else:
        result = {"city": CITY, "driver": "us"} if todo.reason == "unknown" else None
        orchestrator.resolve(run_id, todo.step, DECISIONS[todo.reason], by="support", result=result)


def test_a_pruned_run_keeps_its_id_and_its_key(orchestrator, agency):
    with pytest.raises(RunMismatch, match="pruned"):
        orchestrator.run(agency.trip, {"city": CITY}, run_id="pruned")

    again = Saga("again").step("flight", agency.flight, idempotency_key=lambda city: f"pruned/{city}")
    report = orchestrator.run(again, {"city": CITY}, run_id="again", check=False)
    assert "KeyReused" in report.steps["flight"].message
    assert (agency.effects("pruned"), agency.effects("again")) == (BOOKED, "")


def test_the_keyed_ledger_does_not_verify_under_another_key(tmp_path):
    ledger = shutil.copy(FOLDER / "format-1-keyed.db", tmp_path / "ledger.db")
    with Agency(tmp_path / "journal").open(ledger, audit_key="another") as orchestrator, pytest.raises(LedgerCorrupt):
        orchestrator.verify()
