"""Returns and errors that look like an answer about a step's effect, and are none."""

import subprocess
import sys

import httpx
import pytest
from tenacity import Retrying, stop_after_attempt, wait_fixed

from amends import Compensation, Failed, Saga, compensable
from support.app import RUN
from support.world import LOST_REPLY


def answer(status):
    return httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(status))).post("http://shop.test")


def refuse():
    raise Failed("no")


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
