import json
import re

import pytest

from amends import Orchestrator, Report, Saga, compensable
from amends.report.diagram import saga_diagram

from .conftest import APP
from .desk_app import NASTY, ticket


@pytest.fixture
def three_runs(desk):
    desk.trip("done"), desk.trip("lost", "lost"), desk.ticket("asks")


@pytest.mark.parametrize(
    ("options", "listed"),
    [
        ([], ["asks", "lost", "done"]),
        (["--status", " Needs-Attention"], ["lost"]),
        (["--status", "waiting,completed"], ["asks", "done"]),
        (["--status", "waiting", "--status", "completed"], ["asks", "done"]),
        (["--saga", "trip"], ["lost", "done"]),
        (["--since", "1H", "--all"], ["asks", "lost", "done"]),
        (["--since", "2999-01-01 10:00:00 UTC"], []),
        (["--limit", "1", "--before", "asks"], ["lost"]),
    ],
)
def test_runs_are_filtered_alike_as_a_table_and_as_json(desk, three_runs, options, listed):
    assert [line.split()[0] for line in desk.ok("runs", *options).splitlines()[1:]] == listed
    assert [run["run_id"] for run in json.loads(desk.ok("runs", "--json", *options))] == listed


def test_a_cut_listing_names_the_next_page(desk, three_runs):
    [option] = re.findall(r"--before=\S+", desk("runs", "--limit", 2).err)
    rest = desk("runs", "--limit", 2, option)
    assert (rest.out.splitlines()[1].split()[0], rest.err) == ("done", "")


def test_show_prints_the_report(desk):
    report = desk.trip("lost", "lost")
    assert desk.ok("show", "lost") == f"{report}\n"
    assert Report.model_validate_json(desk.ok("show", "lost", "--json")) == report


def test_history_ties_a_compensation_to_its_action(desk):
    desk.trip("r", "declined")
    lines = desk.ok("history", "r").splitlines()
    assert re.fullmatch(r"3 .* room: succeeded \[id B-1\]", lines[3])
    assert lines[-2].endswith("compensation of room: succeeded [id B-1, for #3]")
    assert [entry["hash"] for entry in json.loads(desk.ok("history", "r", "--json"))] == [
        entry.hash for entry in desk.orchestrator.history("r")
    ]


def test_approvals_warn_first_and_cut_no_argument_short(desk):
    assert desk.ok("approvals") == "Nothing is waiting for approval.\n"
    desk.ticket("a", guest="x" * 5_000 + "END"), desk.ticket("b")
    listed = desk.ok("approvals")
    assert listed.index("This cannot be undone.") < listed.index("xEND") < listed.index("amends approve")
    assert [each["run_id"] for each in json.loads(desk.ok("approvals", "--json"))] == ["a", "b"]
    assert [each["run_id"] for each in json.loads(desk.ok("approvals", "b", "--json"))] == ["b"]


def test_the_ledger_is_named_by_option_url_or_app(desk, monkeypatch):
    desk.trip("r")
    monkeypatch.setenv("AMENDS_LEDGER", "other.db")
    for words in (
        ["runs", "--json", "--ledger", "sqlite:///ledger.db"],
        ["--ledger", "ledger.db", "--json", "runs"],
        ["runs", "--json", "--app", APP, "--ledger=./ledger.db"],
    ):
        assert len(json.loads(desk.ok(*words))) == 1


def test_text_from_tools_is_shown_as_text(desk):
    desk.trip(NASTY, "lost"), desk.ticket("t", guest=NASTY)
    for words in (["runs"], ["show", NASTY], ["history", NASTY], ["approvals"]):
        assert "[bold red]boo[/]" in desk.ok(*words)
        for form in ([], ["--json"]):
            assert desk.ok(*words, *form).replace("\n", "").isprintable()
    assert desk("show", f"no {NASTY}").err[:-1].isprintable()


@pytest.mark.parametrize("key", ["", "wrong"])
def test_a_missing_or_wrong_audit_key_is_not_taken_for_an_empty_ledger(desk, monkeypatch, key):
    with Orchestrator("keyed.db", audit_key="secret") as keyed:
        keyed.run(ticket, {"guest": ""}, run_id="asks")
        keyed.run(Saga("s").step("a", lambda: None, compensability="read_only"))
    monkeypatch.setenv("AMENDS_LEDGER", "keyed.db")
    monkeypatch.setenv("AMENDS_AUDIT_KEY", key)
    for words in (["runs"], ["approvals"], ["show", "asks"], ["verify"], ["prune", "--before", "0s"]):
        assert "AMENDS_AUDIT_KEY" in desk(*words).err
    assert desk("approvals")[:2] == (1, "")
    monkeypatch.setenv("AMENDS_AUDIT_KEY", "secret")
    assert "issue in run asks" in desk.ok("approvals")


def test_a_saga_is_drawn(desk):
    assert desk.ok("diagram", "trip", "--app", APP).split("\n    ") == [
        "flowchart LR",
        's0["room"]',
        's0 -.-> c0(["undo room"])',
        's1["pay"]',
        's1 -.-> c1(["undo pay"])',
        "s0 --> s1\n",
    ]
    assert '"issue<br>cannot be undone<br>pivot<br>needs approval"' in desk.ok("diagram", "ticket", "--app", APP)


def test_a_parallel_saga_s_branches_join_at_its_pivot_and_names_stay_text():
    saga = Saga("s", parallel=True)
    for name, after in (("a", []), ('"] <b>', []), ("c", ["a"])):
        saga = saga.step(name, lambda: None, compensate=lambda: None, depends_on=after)
    chart = saga_diagram(saga.step("d", lambda: None, compensability="irreversible"))
    assert re.findall(r"s\d --> s\d", chart) == ["s0 --> s2", "s1 --> s3", "s2 --> s3"]
    assert 's1["#34;#93; #60;b#62;"]' in chart


def test_a_run_is_drawn_with_what_became_of_each_step(desk):
    desk.trip("r", "declined")
    chart = desk.ok("diagram", "--run", "r")
    assert '(["undo room<br>succeeded"]):::good' in chart
    assert '["pay<br>failed"]:::bad' in chart
    look = compensable(name="look", compensability="read_only")(lambda: None)
    with desk.orchestrator.scope("chat"):
        look(), look()
    assert desk.ok("diagram", "--run", "chat").endswith('s1["look#35;2<br>succeeded"]:::good\n    s0 --> s1\n')


@pytest.mark.parametrize("before", [[], ["runs"], ["show"], ["approve"]])
def test_a_url_in_the_wrong_place_does_not_show_its_password(desk, before):
    status, out, err = desk(*before, "postgresql://app:s3cr3t@127.0.0.1/trips")
    assert (status != 0, "s3cr3t" in out + err, "app:***@" in err) == (True, False, True)
