"""Temporal's limits on payloads and histories, met with large values and long runs."""

import pytest

from amends import Compensation, Failed, Saga
from support.world import BUSY, REFUSED

NEARLY_A_MIB = (1 << 20) - 100
SHORT_HISTORIES = pytest.mark.parametrize("server_config", [["limit.historyCount.suggestContinueAsNew=40"]], ids=[""])


def refuse() -> None:
    raise Failed("no")


def documents(count, removed, **last):
    """Steps that each return nearly a mebibyte, then one that fails."""
    saga = Saga("documents")
    for number in range(count):
        saga = saga.step(
            f"write{number}",
            lambda number=number: str(number % 10) * NEARLY_A_MIB,
            compensate=lambda result: removed.append((result[0], len(result))),
        )
    return saga.step("publish", refuse, compensability="read_only", **last)


def test_a_compensation_gets_values_that_together_exceed_a_payload(temporal):
    seen = []

    def restore(text, result, snapshot):
        seen.append([len(each) for each in (text, result, snapshot)])

    saga = Saga("edit").step("write", lambda text: text, snapshot=lambda text: text, compensate=Compensation(restore))
    temporal.worker(saga := saga.step("publish", refuse, compensability="read_only"))
    report = temporal.run(saga, {"text": "é" * (NEARLY_A_MIB // 2)})
    assert (report.status, seen) == ("compensated", [[NEARLY_A_MIB // 2] * 3])
    assert temporal.report(temporal.id) == report


def test_arguments_too_large_for_a_payload_are_refused_before_the_call(temporal):
    calls = []
    saga = Saga("join").step(
        "join",
        lambda a, b: calls.append(a),
        compensability="read_only",
        args=lambda: {"a": "a" * NEARLY_A_MIB, "b": "b" * NEARLY_A_MIB},
    )
    temporal.worker(saga)
    report = temporal.run(saga)
    assert (report.failed, calls) == (["join"], [])
    assert "has room for in its history" in report.steps["join"].message


def test_results_past_the_runs_budget_are_successes_and_are_compensated_from_memory(temporal):
    temporal.worker(saga := documents(10, removed := []))
    report = temporal.run(saga)
    assert report.status == "compensated"
    assert removed == [(str(number), NEARLY_A_MIB) for number in reversed(range(10))]
    assert "has room for" in report.steps["write9"].unstored
    assert len(temporal.histories()) > 1


def test_a_result_that_only_a_former_worker_had_goes_to_a_person(temporal, world):
    removed = []
    saga = Saga("trip").step("write", lambda: "x" * (2 << 20), compensate=lambda result: removed.append(result))
    temporal.worker(saga := world.saga("hotel", saga, hotel={"approval": True}))
    approval = temporal.run(saga).todo[0].approval
    temporal.stop_workers()
    temporal.worker(saga)
    temporal.reject(approval.id, by="support")
    report = temporal.run(saga)
    assert (report.status, removed) == ("needs_attention", [])
    assert "is not stored" in report.steps["write"].compensation_error


def test_a_completed_run_too_large_for_one_payload_can_be_undone(temporal):
    temporal.worker(saga := documents(2, removed := [], on_failure="skip"))
    assert temporal.run(saga).status == "completed"
    temporal.undo(temporal.id, by="support")
    assert (temporal.run(saga).status, len(removed)) == ("compensated", 2)


def test_a_run_whose_events_outgrow_a_history_stops_calling_and_stays_readable(monkeypatch, temporal, world):
    monkeypatch.setattr("amends.integrations.temporal.messages.BUDGET", 100)
    temporal.worker(saga := world.saga("flight hotel car"))
    assert ("outgrown" in temporal.run(saga).todo[0].text, world.calls) == (True, [])
    assert temporal.undo(temporal.id, by="support").status == "compensated"


@SHORT_HISTORIES
@pytest.mark.parametrize("parallel", [False, True])
def test_a_long_run_continues_as_new_and_makes_each_call_once(temporal, world, parallel):
    names, seen = [f"step{number}" for number in range(12)], []
    world.script("step3", BUSY)
    world.script("last", REFUSED)
    saga = world.saga(" ".join([*names, "last"]), Saga("long", parallel=parallel), last={"depends_on": names})
    temporal.worker(saga, on_event=seen.append)
    assert temporal.run(saga).status == "compensated"
    assert sorted(world.effects.split()) == sorted(sign + name for sign in "+-" for name in names)
    assert len(temporal.histories()) > 2
    assert sorted(seen, key=lambda entry: entry.seq) == temporal.history(temporal.id)


@SHORT_HISTORIES
def test_an_approval_outlives_the_execution_that_asked_for_it(temporal, world):
    temporal.worker(saga := world.saga("flight hotel", hotel={"approval": True}))
    [approval] = {temporal.run(saga).todo[0].approval.id for _ in range(12)}
    assert len(temporal.histories()) > 1
    temporal.approve(approval, by="support")
    assert (temporal.run(saga).status, world.calls) == ("completed", ["flight", "hotel"])
