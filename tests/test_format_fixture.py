"""Every release must open a ledger that an earlier format wrote, and finish its runs."""

import hashlib
import hmac
import io
import json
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
SINCE_FORMAT_2 = {
    "saga-refused": ("waiting", "completed", "+flight +hostel +car +mail"),
    "saga-postponed": ("waiting", "completed", BOOKED),
    "saga-rejected": ("compensated", "compensated", "+flight +hotel +car -car -hotel -flight"),
    "saga-taken-over": ("waiting", "completed", BOOKED),
}
EVENTS = """
    started entered exited failures_accepted committed turned_back noticed finished step_added rejoined spec_tightened
    intent outcome looked_up conflict_found approval_requested approval_decided chose resolved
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


def runs_of(name):
    return RUNS if name.startswith("format-1") else RUNS | SINCE_FORMAT_2


def open_later(agency, ledger, name):
    return agency.open(ledger, clock=FakeClock(START + 3600), audit_key=audit_key_of(name))


def test_every_run_reads_as_it_was_written(orchestrator, name):
    runs = runs_of(name)
    assert orchestrator.verify() == len(runs)
    assert {report.run_id: report.status for report in orchestrator.runs()} == {id: runs[id][0] for id in runs}
    for status in {stored for stored, _, _ in runs.values()}:
        listed = {report.run_id for report in orchestrator.runs(status=status)}
        assert listed == {id for id in runs if runs[id][0] == status}
    events = {*EVENTS.split(), *(() if runs is RUNS else ("refused", "postponed", "owner_lost"))}
    assert {entry.type for id in runs for entry in orchestrator.history(id)} == events
    asking = {"saga-asking", "saga-redeployed", "scope-asking", "saga-taken-over", "saga-refused"} & runs.keys()
    assert {each.run_id for each in orchestrator.approvals()} == asking

    conflict = orchestrator.report("saga-conflict")
    (change,) = conflict.steps["car"].diff
    assert (change.field, change.expected, change.found) == ("driver", "us", "someone else")
    assert (conflict.context, conflict.steps["car"].arguments) == ({"tenant": 7}, {"city": CITY})


def test_the_records_are_exported_to_the_byte_as_they_were(orchestrator, exported):
    orchestrator.export(out := io.StringIO())
    assert out.getvalue() == exported


def test_every_run_can_be_finished_and_still_agrees_with_its_export(orchestrator, agency, exported, name):
    finish_every_run(orchestrator, agency, runs_of(name))
    assert orchestrator.verify(against=exported.splitlines()) == len(runs_of(name))


def finish_every_run(orchestrator, agency, runs=RUNS):
    for _ in range(3):
        orchestrator.recover()
        for report in orchestrator.runs():
            for todo in report.todo:
                follow(orchestrator, agency, report.run_id, todo)

    ends = {report.run_id: (report.status, agency.effects(report.run_id)) for report in orchestrator.runs()}
    assert ends == {id: runs[id][1:] for id in runs}
    assert orchestrator.verify() == len(runs)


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


def test_anyone_can_check_an_export_with_no_code_of_ours(orchestrator, agency, name):
    def link(previous, text):
        message, key = f"{previous}\n{text}".encode(), audit_key_of(name)
        return (hmac.new(key.encode(), message, "sha256") if key else hashlib.sha256(message)).hexdigest()

    finish_every_run(orchestrator, agency, runs_of(name))
    orchestrator.export(out := io.StringIO())
    last, with_values, heads = {}, 0, 0
    for line in out.getvalue().rstrip("\n").split("\n"):
        fields = json.loads(line)
        previous = last.get(fields["run_id"], fields["run_id"])
        if "head" in fields:
            assert fields["head"].partition(":")[2] == link(previous, "head")
            heads += 1
            continue
        start = line.index(',"event":') + len(',"event":')
        event, end = json.JSONDecoder().raw_decode(line, start)
        assert fields["hash"] == link(previous, line[start:end])
        if "values" in event:
            assert event["values"] == hashlib.sha256(line[end + len(',"values":') : -1].encode()).hexdigest()
            assert CITY not in line[start:end]
            with_values += 1
        last[fields["run_id"]] = fields["hash"]
    assert with_values > heads == len(runs_of(name))


def test_the_keyed_ledger_does_not_verify_under_another_key(tmp_path):
    ledger = shutil.copy(FOLDER / "format-1-keyed.db", tmp_path / "ledger.db")
    with Agency(tmp_path / "journal").open(ledger, audit_key="another") as orchestrator, pytest.raises(LedgerCorrupt):
        orchestrator.verify()
