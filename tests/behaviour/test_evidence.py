"""Which errors can show that a call had no effect, and which reads are tried again."""

import asyncio
import http.client
import smtplib
import subprocess

import pytest

from amends import Conflict, Failed, Transient
from support.app import RUN
from support.world import LOST_REQUEST, REFUSED, Fault, raising

READ = {"compensability": "read_only"}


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
