"""Ctrl-C can strike anywhere in a ledger's code, and must leave it and other handles usable."""

import itertools
import sys
from contextlib import closing, suppress

import pytest

from amends.ledger.location import open_ledger
from amends.ledger.protocol import Record, Summary, Write
from support.interrupts import can_take_a_signal
from support.ledgers import LEDGERS, on_durable_ledgers
from support.processes import PATIENCE, in_thread


@pytest.fixture
def ledger(request):
    return LEDGERS[request.param](request)


def write(run_id, **keys):
    records = [Record("{}", "one"), Record("{}", "two")]
    return Write(Summary(run_id, "trip", "running", 2, "head", 1.0, 1.0), records, **keys)


USES = {
    "write": lambda store, name: store.write([write(name)], 0),
    "write with a key": lambda store, name: store.write([write(name, claims=[("charge", name)])], 0),
    "read": lambda store, name: store.read("other 0"),
    "claim": lambda store, name: store.claim("other 0", name, 0, 0),
}


def interrupted_at(point, work):
    """Interrupts `work` at one of the moments where Python runs signal handlers. Says whether it came."""
    points = itertools.count()

    def interrupt(frame, event, argument):
        if can_take_a_signal(event, argument) and "amends" in frame.f_globals["__name__"] and next(points) == point:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        with suppress(KeyboardInterrupt):
            work()
            return False
    finally:
        sys.setprofile(None)
    return True


@on_durable_ledgers
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_interrupt_at_any_point_leaves_no_lock_and_no_half_write(ledger, use):
    def at_every_point():
        with closing(open_ledger(ledger)) as store, closing(open_ledger(ledger)) as other:
            for point in itertools.count():
                came = interrupted_at(point, lambda name=f"run {point}": use(store, name))
                assert other.write([write(f"other {point}")], 0) == store.write([write(f"next {point}")], 0) == [None]
                assert store.read(f"other {point}")
                assert (stored := other.read(f"run {point}")) is None or len(stored.records) == 2
                if not came:
                    break
        return point

    assert in_thread(at_every_point).result(3 * PATIENCE) > 8
