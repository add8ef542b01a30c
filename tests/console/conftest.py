"""A console on the travel example's ledger."""

import pytest

from amends import Orchestrator
from examples.travel_booking.faults import FAULTS
from examples.travel_booking.saga import OSAKA, trip_saga


class Trips:
    """Runs of the travel example on one ledger. Each has services of its own."""

    def __init__(self, folder):
        self.folder, self.ledger = folder, folder / "ledger.db"
        self.desk = Orchestrator(self.ledger)
        self._services = {}

    def book(self, fault, run_id=None, **changes):
        run_id = run_id or fault
        self._services[run_id] = FAULTS[fault].services(self.folder / str(len(self._services)))
        return self.go_on(run_id, {**OSAKA, **changes})

    def go_on(self, run_id, trip=None):
        with Orchestrator(self.ledger) as worker:
            return worker.run(trip_saga(self._services[run_id]), trip, run_id=run_id, check=False)

    def standing(self, run_id):
        return self._services[run_id].standing()

    def signed(self, run_id):
        return [entry.text for entry in self.desk.history(run_id) if entry.by]


@pytest.fixture
def trips(tmp_path):
    trips = Trips(tmp_path)
    yield trips
    trips.desk.close()
