import json
import threading
from pathlib import Path

import pytest

from amends import Saga
from amends.cli import deciding
from support.processes import PATIENCE, in_thread

from .conftest import APP

NO_WORKER = "waiting for a worker, and none seems to be running"


def decider(desk, run_id):
    return [(entry.by, entry.event.note) for entry in desk.orchestrator.history(run_id) if entry.by]


def test_an_approval_is_recorded_under_the_login_name_and_carried_out_by_recover(desk):
    answer = desk.paste(desk.ticket("t").todo[0].commands["approve"])
    assert "This cannot be undone." in answer
    assert NO_WORKER in answer
    assert (decider(desk, "t"), desk.effects) == ([("operator", "")], [])
    assert "amends recover" in desk.ok("show", "t")
    assert "Run t completed." in desk.ok("recover", "--app", APP)
    assert desk.effects == ["issued"]
    assert json.loads(desk.ok("recover", "--app", APP, "--json")) == []


def test_a_decision_that_needs_no_call_asks_for_no_worker(desk):
    answer = desk.paste(desk.ticket("t").todo[0].commands["reject"], "--by", "support", "--note", "too dear")
    assert "worker" not in answer
    assert (desk.status("t"), decider(desk, "t")) == ("compensated", [("support", "too dear")])


def test_a_running_worker_is_noticed(desk, monkeypatch):
    monkeypatch.setattr(deciding, "_WATCH", PATIENCE)
    command, stop = desk.ticket("t").todo[0].commands["approve"], threading.Event()
    worker = in_thread(desk.orchestrator.work, stop)
    try:
        answer = desk.paste(command)
    finally:
        stop.set()
        worker.result()
    assert "Run t completed." in answer
    assert "worker" not in answer


def test_a_decision_that_must_sit_out_a_short_wait_still_says_that_it_needs_a_worker(desk):
    replies = [ConnectionResetError()]

    def once_lost():
        if replies:
            raise replies.pop()

    desk.orchestrator.run(
        Saga("s").step("a", once_lost, compensate=lambda: None, idempotent=True, settle=9), run_id="r"
    )
    assert NO_WORKER in desk.ok("undo", "r")


def test_undo_names_a_command_that_carries_it_out(desk):
    desk.trip("r")
    desk.paste(desk.ok("undo", "r", "--app", APP).splitlines()[-1])
    assert (desk.status("r"), desk.effects) == ("compensated", ["booked", "cancelled B-1"])


@pytest.mark.parametrize("run_id", ["r", "--", "-h", "--ledger", "-1", "leave", "it's $HOME: 旅"])
def test_a_pasted_command_takes_a_result_at_its_end(desk, run_id):
    desk.paste(desk.trip(run_id, "lost").todo[0].commands["happened"], "--result", '{"id": "B-9"}')
    desk.ok("recover", "--app", APP)
    assert (desk.status(run_id), desk.effects) == ("compensated", ["booked", "cancelled B-9"])


def test_options_and_decisions_are_taken_as_people_type_them(desk):
    desk.trip("r", "lost")
    desk.ok("resolve", "r", "--note", "checked", "room", "Did-Not-Happen")
    assert (desk.status("r"), decider(desk, "r")) == ("compensated", [("operator", "checked")])


@pytest.mark.parametrize("which", [["a", "b"], ["--all"], ["--all", "--saga", "trip", "--since", "1d"]])
def test_many_runs_are_resolved_at_once_after_a_dry_run(desk, which):
    desk.stuck_trip("a"), desk.stuck_trip("b"), desk.trip("unknown", "lost")
    before = desk.revisions
    assert "Would choose retry for room in 2 runs" in desk.ok("resolve", *which, "room", "retry", "--dry-run")
    assert desk.revisions == before
    assert NO_WORKER in desk.ok("resolve", *which, "room", "retry")
    desk.ok("recover", "--app", APP)
    assert desk.effects.count("cancelled B-1") == 2
    assert desk.revisions["unknown"] == before["unknown"]


def test_recover_fails_when_it_lacks_a_definition(desk):
    desk.trip("r")
    desk.ok("undo", "r")
    result = desk("recover", "--app", f"{APP}_without_sagas")
    assert result.status == 1
    assert "saga 'trip' version 1 is not registered" in result.out


BAD_INPUT = {
    "runs --ledger legder.db": "no such file",
    "approve x:1 --ledger sqlite:///legder.db": "no such file",
    "runs --ledger .": "is a folder",
    "runs --ledger effects": "not a database",
    "runs --ledger=": "name a ledger",
    "runs --status done": "choose from: running",
    "runs --since yesterday": "is not an age",
    "runs --limit 0": "1 or more",
    "runs --saga \udcff": "not valid text",
    "runs --before nope": "no run 'nope'",
    "rusn": "invalid choice",
    "show done lost": "unrecognized arguments: lost",
    "show -1": "no run '-1'",
    "runs --al": "unrecognized arguments: --al",
    "runs --all --limit 2": "not allowed with",
    "resolve --all room leave --note --dry-run": "--note: expected one argument",
    "show nope": "no run 'nope'",
    "show": "required: RUN",
    "history nope": "no run 'nope'",
    "approvals nope": "no run 'nope'",
    "approve asks": "no approval 'asks'",
    "reject asks:99": "is not pending",
    "approve asks:2 --by=": "who is making it",
    "resolve nope room leave": "no run 'nope'",
    "resolve lost flight leave": "does not exist",
    "resolve lost room retry": "choose from: happened",
    "resolve lost room maybe": "is none of happened",
    "resolve lost done room leave": "does not fit step 'room' of run 'done'",
    "resolve lost nope room leave": "no run 'nope'",
    "resolve room leave": "either RUN STEP DECISION, or --all",
    "resolve --all room force": "no run has a step",
    "resolve --all room happened --result 1": "for one run",
    "resolve lost room happened --result {id:1}": "not JSON",
    "resolve lost room happened --result NaN": "not JSON",
    "resolve lost room leave --result 1": "takes no result",
    f"resolve lost room happened --result 1 --app {APP}": "does not fit step",
    "undo lost": "already turned back",
    "recover": "required: --app",
    "recover --app app.py": "takes MODULE:ORCHESTRATOR",
    "recover --app nowhere:orchestrator": "no module 'nowhere'",
    f"recover --app {APP}r": "neither an Orchestrator",
    f"recover --app {APP.replace(':make', ':book')}": "neither an Orchestrator",
    f"recover --app {APP} --ledger legder.db": "no such file",
    f"diagram --app {APP}": "trip (version 1), ticket (version 1)",
    "diagram trip": "give --app",
    "verify --against nope": "nope: No such file",
    "verify --against effects": "line 1",
    "export -o effects": "already exists",
    "export nope -o new": "no run 'nope'",
    "prune": "required: --before",
}


def test_bad_input_gets_one_line_and_changes_nothing(desk):
    desk.trip("done"), desk.trip("lost", "lost"), desk.ticket("asks")
    before = desk.revisions, desk.effects, sorted(Path().iterdir())
    for command, cause in BAD_INPUT.items():
        status, out, err = desk(*command.split(" "))
        [line] = err.removeprefix("starting up\n").splitlines()
        assert (status in (1, 2), out, line.startswith("amends: "), cause in line) == (True, "", True, True), line
        assert (desk.revisions, desk.effects, sorted(Path().iterdir())) == before, command


def test_a_blank_name_is_refused_once_for_many_runs(desk):
    for run_id in "ab":
        desk.stuck_trip(run_id)
    (todo,) = desk.orchestrator.report("a").todo
    before = desk.revisions
    status, out, err = desk("resolve", "--all", todo.step, "leave", "--by", " ")
    assert (status, out, err.count("\n"), desk.revisions) == (1, "", 1, before)
