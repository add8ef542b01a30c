"""Which errors and returned values show what became of a call, and which reads are tried again."""

import asyncio
import http.client
import smtplib
import subprocess
import sys

import httpx
import pytest

from amends import Compensation, Conflict, Failed, Saga, Transient, compensable
from support.app import RUN
from support.ledgers import in_memory
from support.steps import READ, refuse
from support.world import LOST_REQUEST, REFUSED, Fault, raising


class BookingDeadlinePassed(Exception):
    pass


class PaymentTimeoutExceeded(Exception):
    pass


@pytest.mark.parametrize("error", [BookingDeadlinePassed, PaymentTimeoutExceeded, ConnectionRefusedError])
def test_a_word_in_the_name_of_an_error_does_not_override_fails_on(app, world, error):
    world.script("hotel", raising(error))
    app.play(world.saga("flight hotel", hotel={"fails_on": error}))
    app.expect("compensated", "+flight -flight", failed="hotel")


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError,
        lambda: ExceptionGroup("both", [KeyError(), ConnectionAbortedError()]),
        lambda: http.client.IncompleteRead(b""),
        lambda: asyncio.IncompleteReadError(b"", 4),
        lambda: subprocess.TimeoutExpired("deploy", 1),
        smtplib.SMTPServerDisconnected,
    ],
)
@pytest.mark.parametrize("verdict", [Failed, Transient, Conflict])
def test_classify_cannot_make_a_lost_reply_a_failure(app, world, error, verdict):
    world.script("hotel", Fault(raises=error))
    app.play(world.saga("hotel", hotel={"classify": lambda _: verdict(), "fails_on": Exception}))
    app.expect("needs_attention", "+hotel", unresolved="hotel")


def test_nor_can_it_for_a_compensation(app, world):
    world.script("hotel", REFUSED)
    world.script("undo pay", Fault(raises=TimeoutError))
    app.play(world.saga("pay hotel", pay={"undo": {"classify": lambda _: Transient()}}))
    assert app.expect("needs_attention", "+pay -pay").steps["pay"].compensation == "unknown"


@pytest.mark.parametrize("options", [{}, {"fails_on": Exception}, {"classify": lambda _: Failed()}], ids=list)
def test_a_lost_connection_in_a_read_turns_no_saga_back(app, world, options):
    world.script("poll", LOST_REQUEST, raising(TimeoutError))
    app.play(world.saga("pay poll", poll=READ | options))
    assert app.expect("completed", "+pay +poll").steps["poll"].attempts == 3


def test_a_read_that_outlasts_its_timeout_is_tried_again(app, world):
    world.hold("poll", lands=False)
    app.play(world.saga("pay poll", poll=READ | {"timeout": 0.2}))
    assert app.expect("completed", "+pay +poll").steps["poll"].attempts == 2


def test_a_read_fails_once_its_attempts_are_used_up(app, world):
    world.always("poll", LOST_REQUEST)
    app.play(world.saga("pay poll", poll=READ | {"retry": 3}))
    assert app.expect("compensated", "+pay -pay", failed="poll").steps["poll"].attempts == 3


def test_any_other_error_fails_a_read_at_once(app, world):
    world.script("poll", raising(KeyError))
    app.play(world.saga("pay poll", poll=READ))
    assert app.expect("compensated", "+pay -pay", failed="poll").steps["poll"].attempts == 1


def test_in_a_scope_the_caller_of_a_read_gets_its_error_at_once(app, world):
    world.script("poll", LOST_REQUEST)
    with app.scope():
        assert isinstance(app.attempt(world.tool("poll", **READ)), ConnectionError)
    assert (app.report(RUN).status, world.calls) == ("completed", ["poll"])


@in_memory
def test_an_error_that_the_caller_is_handling_is_no_cause_of_a_steps_error(app, world):
    world.script("flight", raising(KeyError))
    try:
        raise TimeoutError("the model was slow")
    except TimeoutError:
        app.play(world.saga("flight", flight={"fails_on": KeyError}))

    assert "slow" not in app.expect("compensated", "", failed="flight").steps["flight"].error


def answer(status):
    return httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(status))).post("http://shop.test")


@pytest.mark.parametrize(("status", "outcome"), [(201, "succeeded"), (404, "unknown"), (500, "unknown")])
def test_a_response_with_an_error_status_is_no_success(app, status, outcome):
    saga = Saga("s").step("book", lambda: answer(status), record=lambda result: None, compensate=lambda: None)
    assert app.play(saga).steps["book"].status == outcome


@pytest.mark.parametrize(
    ("undo", "status"),
    [
        (lambda: answer(500), "needs_attention"),
        (lambda: subprocess.run([sys.executable, "-S", "-c", "raise SystemExit(1)"]), "needs_attention"),
        (Compensation(lambda: answer(404), verify=lambda result: result.status_code == 404), "compensated"),
    ],
    ids=["response", "process", "verified"],
)
def test_a_compensation_that_returns_its_failure_has_not_undone_its_step(app, undo, status):
    saga = Saga("s").step("book", lambda: None, compensate=undo).step("pay", refuse, compensate=lambda: None)
    assert app.play(saga).status == status


def test_the_failure_of_a_read_inside_a_step_says_nothing_of_the_steps_effect(app):
    charges, receipt = [], compensable(compensability="read_only")(refuse)

    def charge():
        charges.append(120)
        receipt()

    report = app.play(Saga("s").step("charge", charge, compensate=lambda: charges.clear()))
    assert (report.status, report.steps["charge"].status, charges) == ("needs_attention", "unknown", [120])
