"""Attempts are counted in the ledger, back off, and are capped."""

from decimal import Decimal
from itertools import pairwise

import pytest
import tenacity

from amends import Transient
from support.ledgers import in_memory
from support.world import BUSY, REFUSED, Fault, raising


def busy_at(times, clock):
    return Fault(lands=False, then=lambda: times.append(clock.now()), raises=BUSY.raises)


def waits(times):
    return [later - earlier for earlier, later in pairwise(times)]


def test_by_default_there_are_six_attempts_with_growing_waits(app, world, clock):
    world.always("hotel", busy_at(times := [], clock))
    app.play(world.saga("flight hotel"))

    report = app.expect("compensated", "+flight -flight", failed="hotel")
    assert report.steps["hotel"].attempts == len(times) == 6
    assert 0 < waits(times)[0] < waits(times)[-1]
    assert len(set(world.keys("hotel"))) == 1


@in_memory
@pytest.mark.parametrize(
    ("stop", "wait", "expected"),
    [
        (tenacity.stop_after_attempt(3), tenacity.wait_fixed(2), [2, 2]),
        (tenacity.stop_after_attempt(4), tenacity.wait_exponential(), [1, 2, 4]),
        (tenacity.stop_after_delay(7), tenacity.wait_fixed(3), [3, 3, 3]),
        (tenacity.stop_before_delay(7), tenacity.wait_fixed(3), [3, 3]),
    ],
)
def test_tenacity_gives_the_stop_and_the_wait(app, world, clock, stop, wait, expected):
    world.always("hotel", busy_at(times := [], clock))
    app.play(world.saga("hotel", hotel={"retry": tenacity.Retrying(stop=stop, wait=wait)}))

    app.expect("compensated", "", failed="hotel")
    assert waits(times) == pytest.approx(expected, abs=0.01)


def test_a_short_retry_after_is_waited_for(app, world, clock):
    began = clock.now()
    world.script("hotel", raising(lambda: Transient("slow down", retry_after=9)))
    app.play(world.saga("hotel"))

    app.expect("completed", "+hotel")
    assert clock.now() - began >= 9


def test_a_long_wait_parks_the_run_until_it_is_due(app, world, clock):
    world.script("hotel", raising(lambda: Transient("slow down", retry_after=60)))
    saga = world.saga("flight hotel")
    assert app.play(saga, check=True).status == "waiting"

    clock.advance(59)
    assert app.recover() == []
    app.expect("waiting", "+flight")

    clock.advance(2)
    assert [report.status for report in app.recover()] == ["completed"]
    app.expect("completed", "+flight +hotel")


def test_a_failing_compensation_is_capped_across_restarts_and_a_person_is_told(boot, world, clock):
    retry = tenacity.Retrying(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(60))
    saga = world.saga("flight hotel", flight={"undo": {"retry": retry}})
    world.script("hotel", REFUSED)
    world.always("undo flight", busy_at(times := [], clock))
    told = []
    boot().play(saga)
    for _ in range(8):
        clock.advance(31)
        (app := boot(sagas=[saga], on_attention=told.append)).recover()
        app.close()

    boot().expect("needs_attention", "+flight", unresolved="flight")
    assert len(times) == 3
    assert min(waits(times)) >= 60
    assert [report.status for report in told] == ["needs_attention"]


def test_a_compensation_has_all_its_attempts_after_the_action_used_its_own(app, world):
    world.script("flight", BUSY)
    world.always("hotel", BUSY)
    world.script("undo flight", *[BUSY] * 5)
    app.play(world.saga("flight hotel", flight={"retry": 2}))

    app.expect("compensated", "+flight -flight")
    assert world.calls.count("undo flight") == 6


@in_memory
@pytest.mark.parametrize(
    ("after", "status"),
    [("120", "waiting"), (Decimal(120), "waiting"), ("soon", "completed"), (1e12, "compensated")],
)
def test_no_retry_after_makes_a_refusal_unknown_or_a_run_unreadable(app, world, after, status):
    world.script("flight", raising(lambda: Transient("busy", retry_after=after)))
    app.play(world.saga("flight"))
    assert [report.status for report in app.runs()] == [status]
