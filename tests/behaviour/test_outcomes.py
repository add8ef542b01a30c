"""What an attempt means, and how an unknown one is settled."""

import pytest
from tenacity import Retrying, stop_after_attempt, wait_fixed

from amends import Failed, Transient, current
from support.app import RUN
from support.ledgers import in_memory
from support.steps import broken
from support.world import (
    BUSY,
    LOST_REPLY,
    LOST_REQUEST,
    OK,
    PAUSED,
    REFUSED,
    SHUT_DOWN,
    Fault,
    raising,
)


class SoldOut(Exception):
    pass


def sold_out_after(cause, link="__cause__"):
    error = SoldOut()
    setattr(error, link, cause)
    return error


@in_memory
@pytest.mark.parametrize(
    ("options", "error", "status"),
    [
        ({}, Failed, "failed"),
        ({}, SoldOut, "unknown"),
        ({"fails_on": SoldOut}, SoldOut, "failed"),
        ({"fails_on": (KeyError, SoldOut)}, SoldOut, "failed"),
        ({"fails_on": SoldOut}, KeyError, "unknown"),
        ({"fails_on": Exception}, TimeoutError, "unknown"),
        ({"fails_on": OSError}, ConnectionResetError, "unknown"),
        ({"fails_on": SoldOut}, lambda: sold_out_after(TimeoutError()), "unknown"),
        ({"fails_on": SoldOut}, lambda: sold_out_after(TimeoutError(), "__context__"), "unknown"),
        ({"fails_on": SoldOut}, lambda: sold_out_after(sold_out_after(BrokenPipeError())), "unknown"),
        ({"classify": lambda error: Failed("no")}, SoldOut, "failed"),
        ({"classify": lambda error: Transient("later")}, SoldOut, "succeeded"),
        ({"classify": lambda error: None}, SoldOut, "unknown"),
        ({"classify": lambda error: broken()}, SoldOut, "unknown"),
        ({"compensability": "read_only", "retry": 1}, SoldOut, "failed"),
    ],
)
def test_only_a_proof_makes_an_exception_a_failure(app, world, options, error, status):
    world.script("hotel", raising(error))
    assert app.play(world.saga("hotel", hotel=options)).steps["hotel"].status == status


def test_an_error_in_the_tool_after_its_effect_is_no_clean_failure(app, world):
    world.script("hotel", Fault(raises=lambda: KeyError("confirmation")))
    app.play(world.saga("hotel", hotel={"fails_on": SoldOut}))

    report = app.expect("needs_attention", "+hotel", unresolved="hotel", failed="")
    assert "KeyError" in report.steps["hotel"].error
    assert "Traceback" in report.steps["hotel"].error


def test_a_failure_returned_as_a_value_is_no_success_and_nothing_is_deleted_for_it(app, world):
    def verify(result):
        if result == "already exists":
            raise Failed(result)

    saga = world.saga("flight").step("hotel", lambda: "already exists", compensate=world.undo("hotel"), verify=verify)
    app.play(saga)

    app.expect("compensated", "+flight -flight", failed="hotel")
    assert "undo hotel" not in world.calls


def test_a_verify_hook_that_breaks_proves_no_failure(app, world):
    report = app.play(world.saga("hotel", hotel={"verify": lambda result: broken()}))
    assert (report.status, world.effects) in [
        ("needs_attention", "+hotel"),
        ("compensated", "+hotel -hotel"),
    ]


def test_verify_can_ask_for_another_attempt(app, world):
    def verify(result):
        if result == "busy":
            raise Transient(result)

    answers = iter(["busy", "room 4"])
    saga = world.saga("").step("hotel", lambda: next(answers), compensate=world.undo("hotel"), verify=verify)
    assert app.play(saga).steps["hotel"].result == "room 4"


def test_a_pause_uses_no_attempt_and_compensates_nothing(app, world):
    world.script("hotel", PAUSED, PAUSED)
    saga = world.saga("flight hotel", hotel={"retry": 1})
    for _ in range(2):
        app.play(saga)
        app.expect("waiting", "+flight")
    assert world.calls == ["flight", "hotel", "hotel"]

    app.play(saga)
    app.expect("completed", "+flight +hotel")


@pytest.mark.parametrize("later", [REFUSED, BUSY])
def test_a_clean_refusal_of_a_repeat_says_nothing_of_the_first_attempt(app, world, later):
    world.script("hotel", LOST_REPLY, then=later)
    app.play(world.saga("hotel", hotel={"idempotent": True}))

    assert app.expect("needs_attention", "+hotel").steps["hotel"].status == "unknown"


def test_an_idempotent_call_is_repeated_under_the_same_key(app, world):
    world.script("hotel", LOST_REPLY, LOST_REQUEST)
    app.play(world.saga("hotel", hotel={"idempotent": True}))

    step = app.expect("completed", "+hotel").steps["hotel"]
    assert world.keys() == [step.key] * 3
    assert step.attempts == 3


def test_an_idempotent_call_stays_unknown_once_its_attempts_are_used(app, world):
    world.always("hotel", LOST_REPLY)
    app.play(world.saga("hotel", hotel={"idempotent": True, "retry": 3}))
    app.recover()

    app.expect("needs_attention", "+hotel", unresolved="hotel")
    assert world.calls == ["hotel"] * 3


@pytest.mark.parametrize(("down", "status"), [(60, "completed"), (601, "needs_attention")])
def test_a_call_is_repeated_only_while_the_service_knows_its_key(app, world, clock, down, status):
    world.script("hotel", SHUT_DOWN)
    with pytest.raises(SystemExit):
        app.play(world.saga("hotel", hotel={"idempotent": 600}))
    clock.advance(down)
    app.recover()

    app.expect(status, "+hotel")
    assert len(world.calls) == (2 if status == "completed" else 1)


def test_an_action_is_not_repeated_once_the_run_has_turned_back(app, world):
    world.script("hotel", SHUT_DOWN)
    with pytest.raises(SystemExit):
        app.play(world.saga("flight hotel", hotel={"idempotent": True}))
    app.undo(RUN, by="ops")
    app.recover()

    app.expect("needs_attention", "+flight +hotel -flight", unresolved="hotel")
    assert world.calls.count("hotel") == 1


def test_lookup_comes_before_an_idempotent_repeat(app, world):
    world.script("hotel", LOST_REPLY)
    app.play(world.saga("hotel", hotel={"idempotent": True, "lookup": world.lookup}))

    app.expect("completed", "+hotel")
    assert world.calls == ["hotel"]


def test_no_trace_counts_only_after_settle(app, world, clock):
    times = []
    lost = Fault(lands=False, then=lambda: times.append(clock.now()), raises=TimeoutError)
    world.script("hotel", lost, Fault(then=lambda: times.append(clock.now())))
    app.play(world.saga("hotel", hotel={"lookup": world.lookup, "settle": 8}))

    app.expect("completed", "+hotel")
    assert times[1] - times[0] >= 8


def test_a_request_that_lands_after_a_lookup_found_nothing_is_used(app, world, clock):
    lands_at = clock.now() + 4

    def lookup():
        if clock.now() >= lands_at and not world.effects:
            world.create("hotel", world.keys()[0])
        return world.lookup()

    world.script("hotel", raising(TimeoutError))
    app.play(world.saga("hotel", hotel={"lookup": lookup}))

    app.expect("completed", "+hotel")
    assert world.calls == ["hotel"]


def test_no_trace_with_no_attempts_left_is_a_clean_failure(app, world):
    world.always("hotel", LOST_REQUEST)
    app.play(world.saga("flight hotel", hotel={"lookup": world.lookup, "retry": 2}))

    app.expect("compensated", "+flight -flight", failed="hotel")
    assert world.calls.count("hotel") == 2


@in_memory
@pytest.mark.parametrize("empty", [False, 0, "", [], {}], ids=repr)
def test_an_empty_lookup_answer_other_than_none_settles_nothing(app, world, empty):
    world.script("hotel", LOST_REPLY)
    app.play(world.saga("hotel", hotel={"lookup": lambda: empty}))

    app.expect("needs_attention", "+hotel", unresolved="hotel")
    assert world.calls == ["hotel"]


def test_a_lookup_that_raises_is_retried(app, world):
    answers = iter([broken, broken, world.lookup])
    world.script("hotel", LOST_REPLY)
    app.play(world.saga("hotel", hotel={"lookup": lambda: next(answers)()}))

    app.expect("completed", "+hotel")


def test_a_lookup_that_never_answers_turns_back_and_each_recovery_asks_again(app, world, clock):
    asked, answer = [], broken

    def lookup():
        asked.append(current().key)
        return answer()

    world.script("hotel", LOST_REPLY)
    app.play(world.saga("flight hotel", hotel={"lookup": lookup}))
    app.expect("needs_attention", "+flight +hotel -flight", unresolved="hotel")

    asked.clear()
    clock.advance(3600)
    app.recover()
    assert set(asked) == set(world.keys("hotel"))

    answer = world.lookup
    clock.advance(3600)
    app.recover()
    app.expect("compensated", "+flight +hotel -flight -hotel", compensated="flight hotel")


@pytest.mark.parametrize(("fault", "effects"), [(LOST_REPLY, "+hold -hold"), (LOST_REQUEST, "")])
def test_on_unknown_compensate_waits_for_settle_then_compensates(app, world, clock, fault, effects):
    began, swept = clock.now(), []
    world.script("hold", fault)
    world.script("undo hold", Fault(then=lambda: swept.append(clock.now())))
    hold = {"compensate": world.sweep("hold"), "on_unknown": "compensate", "settle": 8}
    app.play(world.saga("hold hotel", hold=hold))

    app.expect("compensated", effects)
    assert swept[0] - began >= 8


@pytest.mark.parametrize("lookup", [False, True])
def test_a_refund_whose_reply_is_lost_is_not_made_twice(app, world, clock, lookup):
    world.script("hotel", REFUSED)
    world.script("undo pay", LOST_REPLY, OK)
    app.play(world.saga("pay hotel", pay={"undo": {"lookup": world.lookup} if lookup else {}}))
    clock.advance(3600)
    app.recover()

    report = app.expect("compensated" if lookup else "needs_attention", "+pay -pay")
    assert report.steps["pay"].compensation == ("succeeded" if lookup else "unknown")


def test_a_compensation_inherits_none_of_its_steps_options(app, world):
    pay = {"idempotent": True, "lookup": world.lookup, "fails_on": SoldOut}
    world.script("hotel", REFUSED)
    world.script("undo pay", Fault(raises=SoldOut))
    app.play(world.saga("pay hotel", pay=pay))

    assert app.expect("needs_attention", "+pay -pay").steps["pay"].compensation == "unknown"
    assert world.calls.count("undo pay") == 1


@in_memory
def test_a_failure_that_a_lookup_finds_is_no_success(app, world):
    def verify(result):
        if result == "declined":
            raise Failed("declined")

    world.script("pay", LOST_REQUEST)
    app.play(world.saga("pay", pay={"verify": verify, "lookup": lambda: "declined"}))
    app.expect("needs_attention", "", unresolved="pay")


@pytest.mark.parametrize(("idempotent", "status"), [(True, "needs_attention"), (30 * 86_400, "completed")])
def test_an_unknown_call_is_repeated_for_a_day_unless_its_key_is_said_to_last_longer(
    app, world, clock, idempotent, status
):
    hourly = Retrying(stop=stop_after_attempt(2), wait=wait_fixed(3600))
    world.script("charge", LOST_REPLY)
    app.play(world.saga("charge", charge={"idempotent": idempotent, "retry": hourly}))
    clock.advance(2 * 86_400)
    app.recover()
    assert (app.report(RUN).status, world.effects) == (status, "+charge")
