"""A report is a frozen, printable account of a run and its steps."""

import pydantic
import pytest

from amends import Compensability, Report, Saga
from support.app import RUN
from support.ledgers import in_memory
from support.world import BUSY, LOST_REPLY, Fault, raising


@in_memory
def test_a_hook_cannot_change_the_run_through_its_report(app):
    def check(report):
        report.steps["book"].result.clear()
        return False

    seen = []
    saga = Saga("s").step("book", lambda: {"id": 1}, compensate=lambda result: seen.append(result))
    app.play(saga.step("pay", lambda: None, check=check, compensability="read_only"))
    assert seen == [app.report(RUN).steps["book"].result] == [{"id": 1}]


@in_memory
def test_a_report_is_frozen_and_survives_json(app, world):
    world.script("hotel", LOST_REPLY)
    report = app.play(world.saga("flight hotel"))

    assert Report.model_validate_json(report.model_dump_json()) == report
    assert report.revision == len(app.history(RUN))
    with pytest.raises(pydantic.ValidationError):
        report.status = "completed"


@in_memory
def test_a_report_shows_control_codes_as_text(app, world):
    world.script("hotel", raising(lambda: ConnectionError("\x1b[2Jall is well\r")))
    text = str(app.play(world.saga("hotel"), {"item": "\x1b[31m"}))

    assert "all is well" in text
    assert not {"\x1b", "\r"} & set(text)


@in_memory
def test_a_step_reports_its_times_and_attempts(app, world, clock):
    began = clock.now()
    world.script("flight", BUSY, Fault(then=lambda: clock.advance(7)))
    step = app.play(world.saga("flight")).steps["flight"]

    assert (step.started_at.timestamp(), step.finished_at.timestamp()) == pytest.approx((began, clock.now()), abs=0.01)
    assert (step.attempts, step.error) == (2, None)


@in_memory
@pytest.mark.parametrize(
    ("options", "compensability"),
    [
        ({}, "automatic"),
        ({"undo": {"idempotent": True, "approval": True}}, "automatic"),
        ({"undo": {"window": 60}}, "conditional"),
        ({"undo": {"cost": 5}}, "conditional"),
        ({"undo": {"check": lambda: True}}, "conditional"),
        ({"undo": {"reread": lambda: ""}}, "conditional"),
        ({"correct": lambda: None}, "mitigable"),
        ({"compensability": Compensability("read_only")}, "read_only"),
    ],
)
def test_compensability_follows_from_the_options(app, world, options, compensability):
    assert app.play(world.saga("flight", flight=options)).steps["flight"].compensability == compensability
