"""Calls as activities: our rules for outcomes, time limits, cancellation and deploys hold, and Temporal adds none."""

import asyncio
import threading
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import SecretStr

from amends import Failed, Saga, current
from support.processes import eventually
from support.world import BUSY, LOST_REPLY, LOST_REQUEST, PAUSED, REFUSED, Fault, World, raising

BOTH_KINDS = pytest.mark.parametrize("world", [False, True], ids=["sync", "async"], indirect=True)


def test_temporal_never_repeats_a_call_whose_outcome_is_unknown(temporal, world):
    world.script("hotel", LOST_REPLY)
    temporal.worker(saga := world.saga("flight hotel"))
    report = temporal.run(saga)
    assert (report.status, report.unresolved) == ("needs_attention", ["hotel"])
    assert world.calls == ["flight", "hotel", "undo flight"]
    assert '"result"' in report.todo[0].text
    assert "--result" not in report.todo[0].text

    temporal.resolve(temporal.id, "hotel", "happened", result="hotel-1", by="support")
    assert (temporal.run(saga).status, world.effects) == ("compensated", "+flight +hotel -flight -hotel")


def test_each_step_is_one_activity_and_one_workflow_task(temporal, world):
    temporal.worker(saga := world.saga("a b c d"))
    assert temporal.run(saga, {"item": "an argument to fill"}).status == "completed"
    assert temporal.activities() == ["a action", "b action", "c action", "d action"]
    [history] = temporal.histories()
    tasks = [each for each in history.events if each.HasField("workflow_task_completed_event_attributes")]
    assert len(tasks) == 5
    for event in history.events:
        assert not event.HasField("timer_started_event_attributes")
        if event.HasField("activity_task_scheduled_event_attributes"):
            assert event.activity_task_scheduled_event_attributes.retry_policy.maximum_attempts == 1


def test_back_off_is_a_timer_and_the_key_stays(temporal, world):
    world.script("flight", BUSY, LOST_REPLY)
    temporal.worker(saga := world.saga("flight", flight={"idempotent": True}))
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")
    assert world.keys() == [world.keys()[0]] * 3
    assert sum(each.HasField("timer_fired_event_attributes") for each in temporal.histories()[0].events) >= 2


def test_no_trace_counts_only_after_settle(temporal, world):
    world.script("flight", LOST_REQUEST)
    temporal.worker(saga := world.saga("flight", flight={"lookup": world.lookup, "settle": 1}))
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")
    history = temporal.history(temporal.id)
    lost, absent = history[2], next(each for each in history if getattr(each.event, "answer", "") == "absent")
    assert (absent.at - lost.at).total_seconds() >= 1


def test_an_overdue_thread_is_watched_and_its_late_result_is_compensated(temporal, world):
    gate = world.hold("hotel")
    temporal.worker(saga := world.saga("flight hotel", hotel={"timeout": 0.2, "settle": 0.2, "idempotent": False}))
    report = temporal.run(saga)
    assert (report.status, world.effects) == ("needs_attention", "+flight -flight")
    assert "may still be running" in report.todo[0].text

    gate.open()
    assert temporal.wait(temporal.handle().result())["status"] == "compensated"
    assert world.effects == "+flight -flight +hotel -hotel"


@pytest.mark.parametrize("world", [True], indirect=True)
def test_an_async_call_is_cancelled_at_its_timeout_and_repeated_if_idempotent(temporal, world):
    world.hold("flight")
    temporal.worker(saga := world.saga("flight", flight={"timeout": 0.5, "idempotent": True}))
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")
    assert "timed out after 0.5 s" in temporal.history(temporal.id)[2].text


def test_a_hook_that_hangs_times_out(temporal, world):
    release = threading.Event()
    temporal.worker(saga := world.saga("flight", flight={"timeout": 0.2, "check": lambda: release.wait(60)}))
    report = temporal.run(saga)
    release.set()
    assert (report.status, world.calls) == ("compensated", [])
    assert "timed out" in report.steps["flight"].message


def test_a_call_that_outlasts_the_lease_is_not_lost(temporal, world):
    world.script("flight", Fault(then=lambda: time.sleep(5.3)))
    temporal.worker(saga := world.saga("flight"), lease=5)
    assert temporal.run(saga).status == "completed"
    assert [each.type for each in temporal.history(temporal.id)] == ["started", "intent", "outcome", "finished"]


def test_a_call_that_queued_too_long_is_withdrawn_and_its_approval_judged_again(temporal, world):
    saga = world.saga("flight", flight={"approval": True})
    temporal.worker(saga, lease=1, approval_ttl=3, worker={"no_remote_activities": True})
    temporal.approve(temporal.run(saga).todo[0].approval.id, by="support")
    report = temporal.run(saga)
    assert (report.status, world.calls) == ("compensated", [])
    assert report.steps["flight"].message == "the approval expired before it was used"


@BOTH_KINDS
def test_cancelling_the_workflow_lets_the_call_end_and_turns_back(temporal, world):
    gate = world.hold("hotel")
    temporal.worker(saga := world.saga("flight hotel car"))
    temporal.start(saga, run_id=temporal.id)
    gate.wait_for_caller()
    temporal.wait(temporal.handle().cancel())
    eventually(lambda: temporal.report(temporal.id).status == "compensating")
    gate.open()
    report = temporal.run(saga)
    assert (report.status, report.reason) == ("compensated", "it was cancelled")
    assert world.effects == "+flight +hotel -hotel -flight"
    assert temporal.wait(temporal.handle().describe()).status.name == "CANCELED"


def test_cancelling_a_run_that_waits_turns_it_back(temporal, world):
    temporal.worker(saga := world.saga("flight hotel", hotel={"approval": True}))
    assert temporal.run(saga).status == "waiting"
    temporal.wait(temporal.handle().cancel())
    eventually(lambda: temporal.report(temporal.id).status == "compensated")
    assert world.effects == "+flight -flight"


def test_cancelling_before_any_worker_has_seen_it_makes_no_call(temporal, world):
    temporal.start(saga := world.saga("flight"), run_id=temporal.id)
    temporal.wait(temporal.handle().cancel())
    temporal.worker(saga)
    assert (temporal.run(saga).status, world.calls) == ("compensated", [])


def test_a_caller_that_leaves_does_not_turn_the_run_back(temporal, world):
    gate = world.hold("flight")
    temporal.worker(saga := world.saga("flight"))

    async def leave():
        waiting = asyncio.create_task(temporal.orchestrator.arun(saga, run_id=temporal.id))
        await asyncio.to_thread(gate.wait_for_caller)
        waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled()

    assert temporal.wait(leave())
    gate.open()
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")


def test_the_deadline_turns_a_waiting_run_back(temporal, world):
    saga = world.saga("flight hotel", Saga("trip", deadline=3), hotel={"approval": True})
    temporal.worker(saga)
    temporal.start(saga, run_id=temporal.id)
    assert temporal.wait(temporal.handle().result())["status"] == "compensated"
    assert (temporal.report(temporal.id).reason, world.effects) == ("its deadline passed", "+flight -flight")


@BOTH_KINDS
def test_a_worker_that_shuts_down_lets_its_call_end_and_undoes_nothing(temporal, world):
    gate = world.hold("flight")
    temporal.worker(saga := world.saga("flight hotel"))
    temporal.start(saga, run_id=temporal.id)
    gate.wait_for_caller()
    temporal.stop_workers(meanwhile=gate.open)
    temporal.worker(saga)
    assert (temporal.run(saga).status, world.calls) == ("completed", ["flight", "hotel"])


def test_parallel_steps_overlap_and_all_are_settled(temporal, world):
    slow = world.hold("car")
    world.script("hotel", Fault(lands=False, then=slow.wait_for_caller, raises=lambda: Failed("full")))
    temporal.worker(saga := world.saga("flight hotel car", Saga("trip", parallel=True)))
    temporal.start(saga, run_id=temporal.id)
    eventually(lambda: temporal.report(temporal.id).status == "compensating" and world.effects == "+flight")
    slow.open()
    report = temporal.run(saga)
    assert (report.status, report.compensated) == ("compensated", ["flight", "car"])
    assert sorted(world.effects.split()) == ["+car", "+flight", "-car", "-flight"]


def test_a_paused_run_goes_on_when_it_is_run_again(temporal, world):
    world.script("flight", PAUSED)
    temporal.worker(saga := world.saga("flight"))
    assert temporal.run(saga).status == "waiting"
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")


def test_a_worker_without_the_definition_blocks_the_run_until_a_deploy_mends_that(temporal, world):
    saga = world.saga("flight hotel", hotel={"approval": True})
    temporal.worker(saga)
    approval = temporal.run(saga).todo[0].approval
    temporal.stop_workers()

    temporal.worker(world.saga("flight car"))
    temporal.approve(approval.id, by="support")
    assert "now has flight, car" in temporal.run(saga).todo[0].text
    temporal.stop_workers()
    temporal.worker()
    assert "AmendsPlugin(sagas=[...]) on every worker" in temporal.run(saga).todo[0].text
    temporal.stop_workers()

    temporal.worker(saga)
    assert temporal.wait(temporal.handle().result())["status"] == "completed"
    assert world.calls == ["flight", "hotel"]


def test_an_activity_that_reaches_a_worker_with_other_code_is_not_called_there(temporal, world):
    saga, stray = world.saga("flight", flight={"idempotent": True}), World()
    temporal.worker(saga, worker={"no_remote_activities": True})
    temporal.worker(stray.saga("flight"), runs_workflows=False)
    temporal.start(saga, run_id=temporal.id)
    eventually(lambda: any("withdrawn" in each.text for each in temporal.history(temporal.id)))
    temporal.stop_workers()
    temporal.worker(saga)
    assert (temporal.run(saga).status, world.effects, stray.calls) == ("completed", "+flight", [])


def test_a_gate_that_a_deploy_adds_guards_a_run_that_is_under_way(temporal, world):
    before, after = world.saga("flight hotel"), world.saga("flight hotel", hotel={"approval": True})
    gate = world.hold("flight")
    temporal.worker(before)
    temporal.start(before, run_id=temporal.id)
    gate.wait_for_caller()
    temporal.stop_workers(meanwhile=gate.open)
    temporal.worker(after)
    report = temporal.run(after)
    assert (report.status, report.todo[0].approval.step, world.effects) == ("waiting", "hotel", "+flight")


def test_a_coroutine_that_a_call_forgot_to_await_is_awaited(temporal, world):
    async def book():
        return world.create("flight", current().key)

    async def forgetful():
        return book()

    temporal.worker(saga := Saga("trip").step("flight", forgetful, compensate=world.undo("flight")))
    assert (temporal.run(saga).steps["flight"].result, world.effects) == ("flight-1", "+flight")


def test_observers_see_the_run_and_the_policy_is_the_workers(temporal, world):
    seen, proposals = [], []

    async def policy(proposal):
        proposals.append((proposal.step, proposal.kind, proposal.context, proposal.report.succeeded))
        return "deny" if proposal.step == "hotel" else None

    def on_event(entry):
        seen.append(entry)
        raise RuntimeError("an observer that raises changes nothing")

    temporal.worker(saga := world.saga("flight hotel"), policy=policy, on_event=on_event)
    assert (temporal.run(saga, context="acme").status, world.effects) == ("compensated", "+flight -flight")
    assert proposals[:2] == [("flight", "action", "acme", []), ("hotel", "action", "acme", ["flight"])]
    assert seen == temporal.history(temporal.id)


def test_alternatives_and_on_failure_get_what_they_name(temporal, world):
    class SoldOut(Exception):
        pass

    world.script("flight", REFUSED)
    world.script("lounge", raising(SoldOut))
    world.script("hotel", REFUSED)

    def choose(error, report):
        return "skip" if isinstance(error, SoldOut) and report.succeeded == ["flight"] else "ask"

    saga = world.saga(
        "flight lounge hotel",
        flight={"alternatives": [world.tool("train")]},
        lounge={"fails_on": SoldOut, "on_failure": choose},
    )
    temporal.worker(saga)
    assert (temporal.run(saga).status, world.effects) == ("compensated", "+train -train")


@dataclass
class Fare:
    day: date
    price: Decimal
    token: bytes
    name: str


def test_values_keep_their_types_and_secrets_stay_out_of_the_history(temporal):
    fare, seen = Fare(day=date(2030, 3, 1), price=Decimal("1.10"), token=b"\xff\x00", name="大阪"), []

    def book(fare: Fare, password: SecretStr, client: str) -> Fare:
        seen.append((fare, password.get_secret_value(), client, current().run_id))
        return fare

    def cancel(result: Fare, password: SecretStr) -> None:
        seen.append((result, password.get_secret_value()))

    def login() -> dict:
        return {"session": SecretStr("s3ssion")}

    def refuse() -> None:
        raise Failed("no")

    saga = Saga("trip").step("book", book, compensate=cancel, unrecorded=["client"])
    saga = saga.step("login", login, compensability="read_only").step("pay", refuse, compensability="read_only")
    provide = {"password": lambda _: SecretStr("hunter" + "2"), "client": lambda tenant: f"{tenant}-c0nnection"}
    temporal.worker(saga, provide=provide)
    assert temporal.run(saga, {"fare": fare}, context="acme").status == "compensated"
    assert seen == [(fare, "hunter2", "acme-c0nnection", temporal.id), (fare, "hunter2")]

    stored = b"".join(event.SerializeToString() for event in temporal.histories()[0].events)
    assert "大阪".encode() in stored
    assert [secret for secret in (b"hunter2", b"c0nnection", b"s3ssion") if secret in stored] == []
