"""The rules for values, identity, time, targets, evidence, keys and secrets hold on Temporal as on a ledger."""

import sys
import time
from datetime import datetime
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import SecretStr

from amends import Compensation, Failed, NestedCall, Saga, Transient
from support.processes import eventually
from support.world import LOST_REPLY, LOST_REQUEST, REFUSED, Fault

BOTH_KINDS = pytest.mark.parametrize("world", [False, True], ids=["sync", "async"], indirect=True)


def refuse() -> None:
    raise Failed("no")


def stored(temporal):
    return b"".join(event.SerializeToString() for history in temporal.histories() for event in history.events)


def test_values_with_no_annotation_come_back_as_themselves_on_another_worker(temporal, world):
    moment = datetime(2030, 3, 1, 9, tzinfo=ZoneInfo("Asia/Tokyo"))
    value, seen = [b"\xff", Decimal("1.10"), UUID(int=7), moment, {1: (2, 3)}, {4}, 2**70, float("inf"), 1.0], []
    saga = Saga("trip").step("book", lambda given: given, compensate=lambda result: seen.append(result))
    temporal.worker(saga := world.saga("hotel", saga, hotel={"approval": True}))
    report = temporal.run(saga, {"given": value})
    assert report.steps["book"].result[1:3] == ["1.10", str(UUID(int=7))]
    temporal.stop_workers()
    temporal.worker(saga)
    temporal.reject(report.todo[0].approval.id, by="support")
    assert (temporal.run(saga).status, repr(seen)) == ("compensated", repr([value]))


def charging(default, calls):
    def charge(amount: int, account: str = default) -> None:
        calls.append(account)

    return Saga("pay").step("charge", charge, compensate=lambda: None, approval=True)


def test_a_default_stays_out_of_the_history_and_a_deploy_that_changes_it_blocks_the_run(temporal):
    calls, told = [], []
    before, after = charging("acct-first", calls), charging("acct-second", calls)
    temporal.worker(before)
    approval = temporal.run(before, {"amount": 5}).todo[0].approval
    assert approval.arguments == {"amount": 5}
    temporal.stop_workers()

    temporal.worker(after, on_attention=told.append)
    temporal.approve(approval.id, by="support")
    for _ in range(2):
        report = temporal.run(after)
    assert (report.status, calls, [each.status for each in told]) == ("needs_attention", [], ["needs_attention"])
    assert "a default for 'account' that has changed" in report.todo[0].text
    temporal.stop_workers()

    temporal.worker(before)
    assert (temporal.wait(temporal.handle().result())["status"], calls) == ("completed", ["acct-first"])
    assert [each.type for each in temporal.history(temporal.id) if "blocked" in each.type] == ["blocked", "unblocked"]
    assert b"acct-" not in stored(temporal)


def test_a_compensation_is_blocked_by_a_changed_default_that_only_shows_on_the_way_back(temporal, world):
    undone = []

    def booking(default):
        def book(region: str = default) -> None: ...

        saga = Saga("trip").step("book", book, compensate=lambda region: undone.append(region))
        return world.saga("hotel", saga, hotel={"approval": True})

    world.script("hotel", REFUSED)
    temporal.worker(booking("eu"))
    approval = temporal.run(booking("eu")).todo[0].approval
    temporal.stop_workers()
    temporal.worker(after := booking("us"))
    temporal.approve(approval.id, by="support")
    report = temporal.run(after)
    assert (report.status, report.todo[0].reason, world.calls, undone) == (
        "needs_attention",
        "definition",
        ["hotel"],
        [],
    )


def for_customer(customer, served):
    return Saga("bill").step("bill", lambda: served.append(customer), compensate=lambda: None)


def test_a_run_is_not_served_by_another_customers_closure(temporal):
    served, told = [], []
    temporal.worker(for_customer("bob", served), on_attention=told.append)
    report = temporal.run(for_customer("alice", served))
    assert (report.status, served, len(told)) == ("needs_attention", [], 1)
    temporal.stop_workers()
    temporal.worker()
    assert temporal.report(temporal.id).status == "needs_attention"
    assert "made by other code" in told[0].todo[0].text
    temporal.stop_workers()
    temporal.worker(for_customer("alice", served))
    assert (temporal.wait(temporal.handle().result())["status"], served) == ("completed", ["alice"])


def test_a_saga_that_the_caller_lists_is_served_by_what_the_workers_list(temporal):
    from amends.integrations.temporal import TemporalOrchestrator

    served = []
    temporal.worker(for_customer("the worker's setting", served))
    saga = for_customer("the caller's setting", served)
    temporal.orchestrator = TemporalOrchestrator(temporal.client, temporal.name, sagas=[saga])
    assert (temporal.run(saga).status, served) == ("completed", ["the worker's setting"])


def test_a_saga_that_no_worker_knows_is_blocked_after_one_lease(temporal, world):
    temporal.worker(lease=2, on_attention=(told := []).append)
    report = temporal.run(world.saga("flight"))
    assert "is not registered" in report.todo[0].text
    eventually(lambda: told)
    started, blocked = temporal.history(temporal.id)[:2]
    assert (blocked.type, told[0].status) == ("blocked", "needs_attention")
    assert (blocked.at - started.at).total_seconds() >= 2


def test_a_run_inside_a_step_is_refused_unless_it_is_independent(temporal, world):
    inner, errors = world.saga("hotel", Saga("inner")), []

    async def outer():
        try:
            await temporal.orchestrator.arun(inner)
        except NestedCall as error:
            errors.append(error)
        await temporal.orchestrator.arun(inner, independent=True)

    temporal.worker(saga := Saga("outer").step("outer", outer, compensate=lambda: None), inner)
    assert (temporal.run(saga).status, len(errors), world.effects) == ("completed", 1, "+hotel")


def test_a_request_that_lands_after_its_connection_broke_is_found_and_not_repeated(temporal, world):
    world.script("flight", LOST_REQUEST)
    temporal.worker(saga := world.saga("flight", flight={"lookup": world.lookup, "timeout": 20}))
    running = temporal.begin(temporal.orchestrator.arun(saga, run_id=temporal.id))
    eventually(lambda: world.calls and sum("no trace yet" in each.text for each in temporal.history(temporal.id)) > 1)
    world.create("flight", world.keys()[0])
    assert (running.result(60).status, world.calls, world.effects) == ("completed", ["flight"], "+flight")


def test_no_trace_counts_five_seconds_after_the_attempts_own_deadline(temporal, world):
    world.script("flight", LOST_REQUEST)
    temporal.worker(saga := world.saga("flight", flight={"lookup": world.lookup, "timeout": 1}), lease=600)
    assert (temporal.run(saga).status, world.effects) == ("completed", "+flight")  # The lease was not waited out.
    history = temporal.history(temporal.id)
    absent = next(each for each in history if getattr(each.event, "answer", "") == "absent")
    assert (absent.at - history[1].at).total_seconds() >= 6


def editing(page, then=refuse, base=None, names=("edit",), **options):
    def restore(snapshot):
        page["text"] = snapshot

    saga = base or Saga("edit")
    for name in names:

        def edit(path: str, name=name) -> None:
            before = page["text"]
            time.sleep(0.05)
            page["text"] = before + name

        saga = saga.step(name, edit, snapshot=lambda path: page["text"], compensate=Compensation(restore), **options)
    return saga.step("publish", then, compensability="read_only", depends_on=list(names))


def test_a_snapshot_is_not_restored_over_someone_elses_change(temporal):
    def meddle():
        page["text"] = "theirs"
        refuse()

    temporal.worker(saga := editing(page := {"text": ""}, meddle))
    report = temporal.run(saga, {"path": "a.txt"})
    assert (report.status, report.steps["edit"].compensation, page["text"]) == ("needs_attention", "conflict", "theirs")
    temporal.resolve(temporal.id, "edit", "force", by="support")
    assert (temporal.run(saga).status, page["text"]) == ("compensated", "")


def test_parallel_steps_on_one_target_are_made_one_at_a_time_and_undone_newest_first(temporal):
    page, seen = {"text": ""}, []

    def publish():
        seen.append(page["text"])
        refuse()

    temporal.worker(saga := editing(page, publish, Saga("edit", parallel=True), "abc", target=lambda path: path))
    assert (temporal.run(saga, {"path": "a.txt"}).status, page["text"]) == ("compensated", "")
    assert sorted(seen[0]) == ["a", "b", "c"]


def test_a_reading_too_large_to_keep_sends_the_restore_to_a_person(temporal):
    page = {"text": "small"}

    def fill() -> str:
        page["text"] = "x" * 900_000
        return page["text"]

    saga = Saga("edit").step("fill", fill, snapshot=lambda: page["text"], compensate=lambda snapshot: page.clear())
    temporal.worker(saga := saga.step("publish", refuse, compensability="read_only"))
    report = temporal.run(saga)
    assert (report.steps["fill"].status, report.steps["fill"].compensation) == ("succeeded", "conflict")


def test_a_lost_connection_is_no_evidence_whatever_fails_on_says(temporal, world):
    world.script("flight", LOST_REPLY)
    temporal.worker(saga := world.saga("flight", flight={"fails_on": Exception}))
    assert temporal.run(saga).unresolved == ["flight"]


def test_a_lazy_result_is_no_success(temporal):
    temporal.worker(saga := Saga("trip").step("book", lambda: iter([1]), compensate=lambda: None))
    assert temporal.run(saga).steps["book"].status == "unknown"


def test_a_hiccup_in_a_read_a_check_or_the_policy_undoes_nothing(temporal, world):
    def once(name, raised):
        if name not in raised:
            raised.add(name)
            raise Transient("later")

    raised = set()
    world.script("search", LOST_REQUEST)
    options = {"search": {"compensability": "read_only"}, "hotel": {"check": lambda: once("check", raised)}}
    temporal.worker(saga := world.saga("flight search hotel", **options), policy=lambda _: once("policy", raised))
    assert (temporal.run(saga).status, raised) == ("completed", {"check", "policy"})
    assert world.calls == ["flight", "search", "search", "hotel"]


@BOTH_KINDS
def test_a_step_that_exits_is_unknown_and_the_worker_goes_on(temporal, world):
    world.script("hotel", Fault(then=sys.exit))
    temporal.worker(saga := world.saga("flight hotel"))
    report = temporal.run(saga)
    assert (report.steps["hotel"].status, world.effects) == ("unknown", "+flight +hotel -flight")


def test_an_error_loses_its_secrets_before_it_reaches_the_history(temporal):
    def login(password: SecretStr) -> None:
        raise Failed(f"{password.get_secret_value()} at https://bob:{'pa55' + 'word'}@x.test/?token={'t0k' + 'en'}")

    temporal.worker(
        saga := Saga("trip").step("login", login, compensability="read_only"),
        provide={"password": lambda _: SecretStr("hunter" + "2000")},
    )
    assert "x.test" in temporal.run(saga).steps["login"].message
    assert [secret for secret in (b"hunter2000", b"pa55word", b"t0ken") if secret in stored(temporal)] == []


def test_a_persons_retry_of_a_refused_call_has_a_new_key(temporal, world):
    world.script("flight", REFUSED)
    temporal.worker(saga := world.saga("flight", flight={"on_failure": "ask"}))
    temporal.run(saga)
    temporal.resolve(temporal.id, "flight", "retry", by="support")
    assert (temporal.run(saga).status, len(set(world.keys()))) == ("completed", 2)
