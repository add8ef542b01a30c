"""Every single fault at every call of the travel example. Test your own saga the same way."""

import itertools

import pytest

from amends.testing import Case, explore
from examples.travel_booking.agent import agent, agent_tools
from examples.travel_booking.saga import OSAKA, trip_saga
from examples.travel_booking.services import Airline, Services


@pytest.fixture
def fresh_services(tmp_path):
    numbers = itertools.count()
    return lambda: Services(tmp_path / str(next(numbers)))


def saga_case(services):
    return Case(saga=trip_saga(services), input=OSAKA, observe=services.standing)


def test_the_saga_survives_every_single_fault(fresh_services):
    explore(lambda: saga_case(fresh_services())).assert_clean()


def test_the_agent_survives_every_single_fault(fresh_services):
    def make_case():
        services = fresh_services()
        tools = agent_tools(services)
        return Case(agent=lambda: agent(tools), tools=list(tools.values()), observe=services.standing)

    explore(make_case).assert_clean()


class IgnoresKeys(Airline):
    def find(self, key):
        return None


class IgnoresCancellations(Airline):
    def cancel(self, flight_id):
        pass


@pytest.mark.parametrize("broken_airline", [IgnoresKeys, IgnoresCancellations])
def test_an_airline_that_breaks_its_word_is_found_out(fresh_services, broken_airline):
    def make_case():
        services = fresh_services()
        services.airline = broken_airline(services.folder)
        return saga_case(services)

    with pytest.raises(AssertionError, match="seat to Osaka"):
        explore(make_case).assert_clean()
