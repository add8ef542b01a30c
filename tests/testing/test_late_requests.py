"""When the explorer's late requests land, and the keys that its calls get."""

import pytest

from amends import Saga, current
from amends.testing import Case, explore


@pytest.mark.parametrize(
    ("options", "lands_after"), [({}, 35), ({"timeout": 8}, 13), ({"timeout": 8, "settle": 2}, 10)]
)
def test_a_late_request_lands_at_the_last_moment_that_its_step_allows(options, lands_after):
    lookups = []

    def make_case():
        charges = []
        lookups.clear()

        def charge() -> None:
            charges.append(current().key)

        def find():
            lookups.append((current().deadline.timestamp() - options.get("timeout", 30), bool(charges)))
            return bool(charges) or None

        saga = Saga("pay").step("charge", charge, lookup=find, compensate=charges.clear, **options)
        return Case(saga=saga, observe=lambda: len(charges))

    explore(make_case, replay=["late landing of charge"]).assert_clean()

    timed_out_at, (found_at, is_found) = lookups[0][0], lookups[-1]
    assert is_found
    assert not any(found for _, found in lookups[:-1])
    assert found_at - timed_out_at + options.get("timeout", 30) == pytest.approx(lands_after, abs=0.01)


def test_default_keys_are_the_same_in_every_schedule_and_exploration():
    keys = set()

    def make_case():
        seats = []

        def book() -> None:
            keys.add(current().key)
            seats.append("12A")

        return Case(saga=Saga("trip").step("seat", book, compensate=seats.clear), observe=lambda: list(seats))

    for _ in range(2):
        explore(make_case).assert_clean()
    assert len(keys) == 1
