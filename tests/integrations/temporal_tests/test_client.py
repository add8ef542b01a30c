"""Starting, reading and deciding, through the client and through Temporal's own means."""

import asyncio

import pytest

from amends import (
    DecisionError,
    DefinitionError,
    InvalidInput,
    LedgerError,
    Report,
    RunMismatch,
    RunNotFound,
    Saga,
    SagaFailed,
)
from support.processes import PATIENCE, eventually
from support.world import LOST_REPLY, PAUSED, REFUSED


def all_at_once(temporal, call, times):
    async def gather():
        return await asyncio.gather(*(call() for _ in range(times)), return_exceptions=True)

    return temporal.wait(gather())


def test_sixteen_callers_of_one_id_make_each_effect_once(temporal, world):
    temporal.worker(saga := world.saga("flight hotel"))
    reports = all_at_once(temporal, lambda: temporal.orchestrator.arun(saga, run_id=temporal.id), 16)
    assert [report.status for report in reports] == ["completed"] * 16
    assert world.effects == "+flight +hotel"


def test_a_finished_run_is_read_without_a_worker_and_makes_no_call(temporal, world):
    temporal.worker(saga := world.saga("flight"))
    report = temporal.run(saga, {"item": "Osaka"})
    temporal.stop_workers()
    assert temporal.run(saga) == temporal.report(temporal.id) == report
    assert temporal.start(saga, {"item": "Osaka"}, run_id=temporal.id) == temporal.id
    assert world.calls == ["flight"]
    for other in ({"input": {"item": "Oslo"}}, {"context": "acme"}, {"saga": world.saga("a", Saga("other"))}):
        with pytest.raises(RunMismatch):
            temporal.run(**{"saga": saga, **other})


def test_a_run_can_be_started_twice_and_read_before_any_worker_runs(temporal, world):
    saga = world.saga("flight")
    assert temporal.start(saga, run_id=temporal.id) == temporal.start(saga, run_id=temporal.id)
    assert temporal.report(temporal.id).steps["flight"].status == "pending"
    temporal.worker(saga)
    assert (temporal.run(saga).status, world.calls) == ("completed", ["flight"])


def test_the_report_is_a_query(temporal, world):
    temporal.worker(saga := world.saga("flight hotel", hotel={"approval": True}))
    report = temporal.run(saga)
    assert Report.model_validate(temporal.wait(temporal.handle().query("report"))) == report


def test_a_refused_decision_changes_nothing_and_says_why(temporal, world):
    world.script("flight", LOST_REPLY)
    temporal.worker(saga := world.saga("flight"))
    report = temporal.run(saga)
    length = len(temporal.histories()[0].events)
    for refusal, decision in {
        "does not fit": {"decision": "force"},
        "does not exist": {"step": "boat"},
        "needs `by`": {"by": " "},
        "has changed": {"revision": report.revision - 1},
        "result does not fit": {"decision": "happened", "result": {"not": "text"}},
    }.items():
        with pytest.raises(DecisionError, match=refusal):
            temporal.resolve(temporal.id, **{"step": "flight", "decision": "leave", "by": "support", **decision})
    with pytest.raises(DecisionError, match="no approval"):
        temporal.approve("nonsense", by="support")
    typed = temporal.shell(f"temporal workflow update execute -w {temporal.id} --name decide --input '{{\"step\": 1}}'")
    assert typed.returncode and "that is no decision" in typed.stderr
    assert (temporal.report(temporal.id), len(temporal.histories()[0].events)) == (report, length)
    assert temporal.resolve(temporal.id, "flight", " Leave", by="support").status == "closed"


def test_of_racing_decisions_one_stands(temporal, world):
    temporal.worker(saga := world.saga("flight", flight={"approval": True}))
    approval = temporal.run(saga).todo[0].approval
    answers = all_at_once(temporal, lambda: temporal.orchestrator.aapprove(approval.id, by="support"), 4)
    assert sorted(type(answer).__name__ for answer in answers) == ["DecisionError"] * 3 + ["Report"]
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")


def test_commands_keep_awkward_names_as_text(temporal, world):
    temporal.id = f'-it\'s $(exit 1) "大阪" {temporal.id}'
    world.script(step := "a'b" + "🙂" * 200, LOST_REPLY)
    temporal.worker(saga := world.saga(step))
    done = temporal.shell(temporal.run(saga).todo[0].commands["did_not_happen"])
    assert done.returncode == 0, done.stderr
    assert temporal.run(saga).status == "compensated"


def test_a_completed_run_is_undone_once_however_many_ask(temporal, world):
    seen = []
    temporal.worker(saga := world.saga("flight hotel"), on_event=seen.append)
    assert temporal.run(saga).status == "completed"
    temporal.wait(temporal.handle().result())
    answers = all_at_once(temporal, lambda: temporal.orchestrator.aundo(temporal.id, by="support"), 4)
    assert sorted(type(answer).__name__ for answer in answers) == ["DecisionError"] * 3 + ["Report"]
    report = temporal.run(saga)
    assert (report.run_id, report.status, report.reason) == (temporal.id, "compensated", "support undid it")
    assert world.effects == "+flight +hotel -hotel -flight"
    assert seen == temporal.history(temporal.id)
    with pytest.raises(DecisionError, match="already turned back"):
        temporal.undo(temporal.id, by="support")


def test_the_undoing_of_a_completed_run_takes_decisions(temporal, world):
    temporal.worker(saga := world.saga("flight", flight={"undo": {"cost": 5}}))
    temporal.run(saga)
    temporal.undo(temporal.id, by="support")
    assert temporal.shell(temporal.run(saga).todo[0].commands["approve"]).returncode == 0
    assert (temporal.run(saga).status, world.effects) == ("compensated", "+flight -flight")


def test_a_terminated_run_says_so_and_goes_on_when_it_is_run_again(temporal, world):
    gate = world.hold("hotel")
    temporal.worker(saga := world.saga("flight hotel car", hotel={"lookup": world.lookup}))
    waiting = temporal.begin(temporal.orchestrator.arun(saga, run_id=temporal.id))
    gate.wait_for_caller()
    temporal.wait(temporal.handle().terminate())
    with pytest.raises(SagaFailed, match="terminated"):
        waiting.result(PATIENCE)
    gate.open()
    eventually(lambda: "+hotel" in world.effects)
    assert "terminated" in temporal.report(temporal.id).todo[0].text
    assert (temporal.run(saga).status, world.calls) == ("completed", ["flight", "hotel", "car"])


def test_a_run_terminated_before_any_worker_saw_it_can_be_read_and_run(temporal, world):
    temporal.start(saga := world.saga("flight"), run_id=temporal.id)
    temporal.wait(temporal.handle().terminate())
    temporal.worker(saga)
    assert "terminated" in temporal.report(temporal.id).todo[0].text
    assert (temporal.run(saga).status, world.calls) == ("completed", ["flight"])


def test_undoing_a_terminated_run_does_not_first_carry_it_forward(temporal, world):
    world.script("hotel", PAUSED)
    temporal.worker(saga := world.saga("flight hotel"))
    assert temporal.run(saga).status == "waiting"
    temporal.wait(temporal.handle().terminate())
    temporal.undo(temporal.id, by="support")
    assert (temporal.run(saga).status, world.effects) == ("compensated", "+flight -flight")

    temporal.stop_workers()
    unseen = temporal.start(saga)
    temporal.wait(temporal.handle(unseen).terminate())
    temporal.worker(saga)
    temporal.undo(unseen, by="support")
    assert (temporal.run(saga, run_id=unseen).status, world.effects) == ("compensated", "+flight -flight")


def test_listing_runs_and_approvals(temporal, world):
    plain, gated = world.saga("flight"), world.saga("hotel", Saga("stay"), hotel={"approval": True})
    temporal.worker(plain, gated)
    first, second, third = (temporal.run(saga, run_id=None).run_id for saga in (plain, gated, plain))

    def listed(**filters):
        return [report.run_id for report in temporal.runs(**filters)]

    eventually(lambda: listed() == [third, second, first])
    assert listed(status="waiting") == listed(saga="stay") == [second]
    assert listed(status=["completed"], limit=1) == [third]
    assert listed(since=temporal.report(second).started_at) == [third, second]
    assert [approval.run_id for approval in temporal.approvals()] == [second]
    with pytest.raises(InvalidInput, match="no status"):
        listed(status="done")

    temporal.undo(first, by="support")
    eventually(lambda: len(temporal.replay()) == 4)  # its second workflow is listed
    assert listed(limit=1) == [third]


def test_a_caller_does_not_wait_for_ever_for_a_worker(monkeypatch, temporal, world):
    monkeypatch.setattr("amends.integrations.temporal.updates._LOOK_FOR_A_WORKER", 0.1)
    monkeypatch.setattr("amends.integrations.temporal.executions._LONGEST_PATIENCE", 0)
    saga = world.saga("flight")
    for _ in ("starts it", "joins it"):
        with pytest.raises(LedgerError, match=f"no worker of the task queue {temporal.name!r}.* goes on"):
            temporal.run(saga)
    monkeypatch.undo()
    temporal.worker(saga)
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")


def test_a_caller_waits_for_a_slow_call_while_a_worker_answers(monkeypatch, temporal, world):
    monkeypatch.setattr("amends.integrations.temporal.updates._LOOK_FOR_A_WORKER", 0.05)
    gate = world.hold("flight")
    temporal.worker(saga := world.saga("flight"))
    temporal.start(saga, run_id=temporal.id)
    gate.wait_for_caller()
    running = temporal.begin(temporal.orchestrator.arun(saga, run_id=temporal.id))
    with pytest.raises(TimeoutError):
        running.result(0.5)
    gate.open()
    assert running.result(PATIENCE).status == "completed"


def test_an_undo_is_checked_and_is_in_the_history_before_any_worker_sees_it(temporal, world):
    temporal.worker(saga := world.saga("flight"))
    temporal.run(saga)
    temporal.stop_workers()
    with pytest.raises(DecisionError, match="revision"):
        temporal.undo(temporal.id, by="support", revision="latest")
    temporal.undo(temporal.id, by="caf\udce9")
    assert [entry.by for entry in temporal.history(temporal.id) if entry.by] == ["caf\\udce9"]


def test_of_runs_that_race_for_a_freed_key_one_has_an_effect(temporal, world):
    world.script("flight", REFUSED)
    temporal.worker(saga := world.saga("flight", flight={"idempotency_key": lambda: temporal.id}))
    assert temporal.run(saga).status == "compensated"
    reports = all_at_once(temporal, lambda: temporal.orchestrator.arun(saga, check=False), 6)
    assert (sorted(each.status for each in reports), world.effects) == (["compensated"] * 5 + ["completed"], "+flight")


def test_a_custom_key_belongs_to_the_run_that_may_have_had_an_effect_under_it(temporal, world):
    world.script("flight", REFUSED)
    temporal.worker(saga := world.saga("flight", flight={"idempotency_key": lambda item: f"order-{item}"}))
    order = {"item": temporal.id}
    assert temporal.run(saga, order, run_id=None).status == "compensated"
    assert temporal.run(saga, order).status == "completed"
    report = temporal.run(saga, order, run_id=None)
    assert f"KeyReused: run {temporal.id!r}" in report.steps["flight"].message
    assert (world.effects, len(world.calls)) == ("+flight", 2)


def test_bad_input_is_refused_before_anything_starts(temporal, world):
    from amends.integrations.temporal import AmendsPlugin, TemporalOrchestrator

    saga = world.saga("flight")
    with pytest.raises(DefinitionError, match=r"Client\.connect"):
        TemporalOrchestrator(temporal.address, temporal.name)
    with pytest.raises(InvalidInput, match="item"):
        temporal.run(saga, {"item": 3})
    with pytest.raises(InvalidInput, match="can start with"):
        temporal.run(saga, {"item": "x" * 700_000, "more": "x" * 700_000})
    with pytest.raises(InvalidInput, match="may not end"):
        temporal.run(saga, run_id="trip:undo")
    with pytest.raises(DefinitionError, match="expected a Saga"):
        temporal.run("trip")
    with pytest.raises(DefinitionError, match=r"AmendsPlugin\(provide"):
        AmendsPlugin([Saga("trip").step("a", lambda key: None, compensability="read_only", unrecorded=["key"])])
    for run_id in (temporal.id, "", None, "x" * 2_000):
        with pytest.raises(RunNotFound):
            temporal.report(run_id)


def test_the_id_of_another_kind_of_workflow_is_refused(temporal, world):
    temporal.wait(temporal.client.start_workflow("theirs", id=temporal.id, task_queue="nobody"))
    with pytest.raises(RunMismatch, match="theirs workflow"):
        temporal.run(world.saga("flight"))


def test_a_payload_codec_covers_every_value(temporal, world):
    from .cluster import with_scrambling_codec

    temporal.use(with_scrambling_codec(temporal.client))
    temporal.worker(saga := world.saga("flight hotel", hotel={"approval": True}), on_event=lambda entry: None)
    temporal.approve(temporal.run(saga, {"item": "Osaka"}).todo[0].approval.id, by="support")
    assert temporal.run(saga).steps["hotel"].arguments == {"item": "Osaka"}
    stored = b"".join(event.SerializeToString() for event in temporal.histories()[0].events)
    assert [value for value in (b"Osaka", b"flight-1", b"support") if value in stored] == []
