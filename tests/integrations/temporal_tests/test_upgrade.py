"""Runs that the release of format 1 left on a server are read, finished and undone, with no call repeated."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from amends import LedgerError
from support.processes import eventually

from .released_worker import CASES, LONG

TESTS = Path(__file__).parents[2]
WHEEL = TESTS / "fixtures" / "amends-0.1.0-py3-none-any.whl"
SHORT_HISTORIES = pytest.mark.parametrize("server_config", [["limit.historyCount.suggestContinueAsNew=40"]], ids=[""])


class Released:
    """A process of the earlier release. Its methods are its orchestrator's, and return reports as JSON."""

    def __init__(self, temporal, world, package, case, books, flags):
        self.id, self.saga = temporal.id, CASES[case][0](world)
        world.keep_on_disk(books)
        command = [sys.executable, "-m", f"{__package__}.released_worker", temporal.address, temporal.name, case]
        root = Path(__file__).parents[__package__.count(".") + 1]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (package, TESTS, root)))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*command, books, flags], env=environment, text=True, **pipes)
        assert self.process.stdout.readline()

    def call(self, method, *args, **options):
        print(json.dumps([method, args, options]), file=self.process.stdin, flush=True)
        while not (line := self.process.stdout.readline()).startswith(("{", '"')):  # The SDK prints warnings there.
            assert line, "the process has ended"
        return json.loads(line)

    def run(self, *args):
        return self.call("run", *args, run_id=self.id, check=False)

    def start(self):
        self.call("start", run_id=self.id)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """The wheel is unpacked once, since Python would compile a zipped package again in each process."""
    shutil.unpack_archive(WHEEL, folder := tmp_path_factory.mktemp("released") / WHEEL.name, "zip")
    return folder


@pytest.fixture
def released(temporal, world, package, tmp_path):
    started = []

    def start(case, flags=""):
        started.append(Released(temporal, world, package, case, tmp_path / "books", flags))
        return started[-1]

    yield start
    for each in started:
        each.kill()


def outline(report):
    report = report if isinstance(report, dict) else report.model_dump(mode="json")
    fields = ("status", "compensation", "arguments", "result", "key", "attempts", "message")
    steps = {name: [step[field] for field in fields] for name, step in report["steps"].items()}
    return report["status"], report["reason"], report["revision"], steps, [todo["commands"] for todo in report["todo"]]


def ends_as(temporal):
    """Waits for the workers alone to finish the run."""
    eventually(lambda: temporal.wait(temporal.handle().describe()).workflow_type == "amends.run")
    return temporal.wait(temporal.handle().result())["status"]


@pytest.mark.parametrize("case", ["plain", "approval", "parallel", "paused", "unknown", "snapshot", "key", "large"])
def test_a_run_reads_the_same_with_no_worker_though_no_caller_was_ever_answered(temporal, released, case):
    (old := released(case)).call("start", {"item": temporal.id} if case == "key" else None, run_id=temporal.id)
    eventually(lambda: old.call("report", temporal.id)["status"] not in ("running", "compensating"))
    eventually(lambda: not temporal.pending())
    before = old.call("report", temporal.id)
    old.kill()
    assert outline(temporal.report(temporal.id)) == outline(before)


@pytest.mark.parametrize("flags", ["", "codec"])
def test_an_approval_that_was_asked_for_before_the_upgrade_is_given_after_it(temporal, world, released, flags):
    from .cluster import with_scrambling_codec

    approval = (old := released("approval", flags)).run()["todo"][0]["approval"]["id"]
    old.kill()
    if flags:
        temporal.use(with_scrambling_codec(temporal.client))
    temporal.worker(old.saga, on_attention=(told := []).append)
    eventually(lambda: [each.id for each in temporal.approvals()] == [approval])
    temporal.approve(approval, by="support")
    assert (temporal.run(old.saga).status, world.calls, told) == ("completed", ["flight", "hotel", "car"], [])


def test_the_command_in_an_old_report_works_once_a_worker_has_started(temporal, world, released):
    command = (old := released("approval")).run()["todo"][0]["commands"]["reject"]
    old.kill()
    temporal.worker(old.saga)
    eventually(lambda: temporal.wait(temporal.handle().describe()).workflow_type == "amends.run")
    assert temporal.shell(command).returncode == 0
    assert (ends_as(temporal), world.calls) == ("compensated", ["flight", "undo flight"])


def test_a_run_that_waits_for_a_timer_goes_on_by_itself_under_its_key(temporal, world, released):
    (old := released("timer")).start()
    eventually(lambda: any(each.HasField("timer_started_event_attributes") for each in temporal.histories()[0].events))
    old.kill()
    temporal.worker(old.saga)
    temporal.worker(old.saga)
    assert (ends_as(temporal), world.calls) == ("completed", ["flight", "hotel", "hotel"])
    assert (world.effects, len(set(world.keys("hotel")))) == ("+flight +hotel", 1)


def test_a_paused_run_goes_on_for_its_caller(temporal, world, released):
    (old := released("paused")).run()
    old.kill()
    temporal.worker(old.saga)
    assert (temporal.run(old.saga).status, world.effects) == ("completed", "+flight +hotel")


def test_an_unknown_outcome_stays_with_a_person(temporal, world, released):
    (old := released("unknown")).run()
    old.kill()
    temporal.worker(old.saga)
    assert temporal.run(old.saga).unresolved == ["hotel"]
    temporal.resolve(temporal.id, "hotel", "happened", result="hotel-1", by="support")
    assert (temporal.run(old.saga).status, world.calls) == (
        "compensated",
        ["flight", "hotel", "undo flight", "undo hotel"],
    )


def test_a_call_that_no_worker_had_taken_is_made_once(temporal, world, released):
    (old := released("plain", "no activities")).start()
    eventually(temporal.pending)
    old.kill()
    temporal.worker(old.saga)
    assert (ends_as(temporal), world.calls) == ("completed", ["flight", "hotel"])


def test_a_run_that_no_worker_had_seen_is_run(temporal, world, released):
    (old := released("plain", "no worker")).start()
    old.kill()
    temporal.worker(old.saga)
    assert (temporal.run(old.saga).status, world.calls) == ("completed", ["flight", "hotel"])


@pytest.mark.parametrize(
    ("case", "status", "calls"),
    [
        ("killed", "completed", ["flight", "hotel", "car"]),
        ("killed undoing", "compensated", ["flight", "hotel", "car", "undo hotel", "undo flight"]),
    ],
)
def test_a_call_whose_worker_was_killed_is_looked_up_and_not_repeated(temporal, world, released, case, status, calls):
    (old := released(case)).start()
    assert old.process.wait(60) == -signal.SIGKILL
    temporal.worker(old.saga)
    assert (ends_as(temporal), world.calls) == (status, calls)


def test_a_call_that_an_old_worker_is_still_making_is_waited_for(temporal, world, released, tmp_path):
    (old := released("slow")).start()
    eventually(lambda: "+hotel" in world.effects)
    temporal.worker(old.saga)
    running = temporal.begin(temporal.orchestrator.arun(old.saga, run_id=temporal.id))
    with pytest.raises(TimeoutError):
        running.result(1.5)
    (tmp_path / "go").touch()
    eventually(lambda: not temporal.pending())
    old.kill()
    report = running.result(60)
    assert (report.status, report.steps["hotel"].result, world.calls) == ("waiting", "hotel-1", ["flight", "hotel"])


def test_a_run_that_was_turning_back_restores_its_snapshot(temporal, world, released):
    approval = (old := released("snapshot")).run()["todo"][0]["approval"]["id"]
    old.kill()
    temporal.worker(old.saga)
    temporal.approve(approval, by="support")
    assert (temporal.run(old.saga).status, world.effects) == ("compensated", "+edit -edit")


def test_a_cancellation_that_no_old_worker_saw_turns_the_run_back(temporal, world, released):
    (old := released("approval")).run()
    old.kill()
    temporal.wait(temporal.handle().cancel())
    temporal.worker(old.saga)
    assert (ends_as(temporal), world.calls) == ("compensated", ["flight", "undo flight"])


@SHORT_HISTORIES
def test_a_run_that_had_continued_as_new_is_finished(temporal, world, released):
    approval = (old := released("long")).run()["todo"][0]["approval"]["id"]
    old.kill()
    assert len(temporal.histories()) > 1
    temporal.worker(old.saga)
    temporal.approve(approval, by="support")
    assert (temporal.run(old.saga).status, world.effects.split()) == ("completed", [f"+{n}" for n in (*LONG, "last")])


@pytest.mark.parametrize("case", ["approval", "large"])
def test_a_completed_run_is_listed_and_undone(temporal, world, released, case):
    old = released(case)
    old.call("approve", old.run()["todo"][0]["approval"]["id"], by="support")
    assert old.run()["status"] == "completed"
    temporal.wait(temporal.handle().result())
    old.kill()
    eventually(lambda: [report.status for report in temporal.runs()] == ["completed"])
    made = world.effects.split()
    temporal.worker(old.saga)
    temporal.undo(temporal.id, by="support")
    assert temporal.run(old.saga).status == "compensated"
    assert world.effects.split() == made + [f"-{effect[1:]}" for effect in reversed(made)]


def test_an_open_run_too_large_for_one_payload_is_turned_back(temporal, world, released):
    approval = (old := released("large")).run()["todo"][0]["approval"]["id"]
    old.kill()
    temporal.worker(old.saga)
    temporal.reject(approval, by="support")
    assert (temporal.run(old.saga).status, world.effects) == ("compensated", "+a +b -b -a")


def test_a_cancelled_run_is_read_and_a_terminated_one_waits_for_a_caller(temporal, world, released):
    (old := released("approval")).run()
    temporal.wait(temporal.handle().cancel())
    before = old.run()
    old.call("run", run_id=(stopped := f"{temporal.id}-stopped"))
    temporal.wait(temporal.handle(stopped).terminate())
    old.kill()
    temporal.worker(old.saga)
    assert (before["status"], outline(temporal.run(old.saga))) == ("compensated", outline(before))
    assert "terminated" in temporal.report(stopped).todo[0].text
    assert temporal.run(old.saga, run_id=stopped).todo[0].approval.step == "hotel"
    assert world.calls == ["flight", "undo flight", "flight"]


def test_a_hand_over_that_a_crash_cut_short_is_finished_by_the_next_worker(temporal, world, released):
    from amends.integrations.temporal.old_history import HANDED_OVER

    old = released("approval")
    approval = old.run()["todo"][0]["approval"]["id"]
    old.kill()
    temporal.wait(temporal.handle().terminate(reason=HANDED_OVER))
    assert temporal.report(temporal.id).todo[0].approval.id == approval
    temporal.worker(old.saga)
    eventually(lambda: temporal.wait(temporal.handle().describe()).status.name == "RUNNING")
    temporal.approve(approval, by="support")
    assert (ends_as(temporal), world.calls) == ("completed", ["flight", "hotel", "car"])


def test_an_old_runs_custom_key_stays_taken_and_its_claim_replays(temporal, world, released):
    (old := released("key")).run({"item": temporal.id})
    old.kill()
    temporal.worker(old.saga)
    report = temporal.run(old.saga, {"item": temporal.id}, run_id=None)
    assert (f"KeyReused: run {temporal.id!r}" in report.steps["flight"].message, world.effects) == (True, "+flight")

    async def claims():
        listed = temporal.client.list_workflows(f"WorkflowType = 'amends.key' AND TaskQueue = '{temporal.name}'")
        return [each async for each in listed.map_histories()]

    eventually(lambda: temporal.wait(claims()))
    assert len(temporal.replay(temporal.wait(claims()))) == 1


def test_a_history_that_todays_rules_cannot_explain_is_left_to_the_old_release(monkeypatch, temporal, world, released):
    approval = (old := released("approval")).run()["todo"][0]["approval"]["id"]
    monkeypatch.setattr("amends.core.step.Step.default_key", lambda *_: "another key")
    with pytest.raises(LedgerError, match=r"would not have made the action of 'flight'.*left as it is"):
        temporal.approve(approval, by="support")
    eventually(lambda: [each.todo[0].reason for each in temporal.runs()] == ["unreadable"])
    old.call("approve", approval, by="support")
    assert (old.run()["status"], world.calls) == ("completed", ["flight", "hotel", "car"])
