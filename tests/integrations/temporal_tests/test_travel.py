"""The travel saga, unchanged: the eight basic cases, and workers that die. Its services are the judge."""

import signal
import threading

import pytest

from amends import DecisionError, SagaFailed, current
from examples.travel_booking.faults import FAULTS, Fault
from examples.travel_booking.saga import OSAKA, trip_saga
from examples.travel_booking.services import Airline, Hotel, Payments, Refused, Services
from support.processes import eventually

BOOKED = {"airline", "hotel", "payments", "calendar", "mail"}


class NoSeats(Airline):
    def book(self, city, day, *, key):
        raise Refused("no seats")


class NoRooms(Hotel):
    def book(self, city, day, nights, *, key):
        raise Refused("no rooms")


class NoRefunds(Payments):
    def refund(self, amount, *, key):
        raise Refused("the account is closed")


@pytest.fixture
def book(temporal, tmp_path):
    """Starts a worker and books the trip. Returns the report, the services and the saga."""

    def book(fault, **options):
        services = (FAULTS[fault] if isinstance(fault, str) else Fault("", fault)).services(tmp_path)
        temporal.worker(saga := trip_saga(services), **options)
        return temporal.run(saga, OSAKA), services, saga

    return book


def test_the_whole_trip_is_booked(book):
    report, services, _ = book("none", approver=lambda approval: approval.step == "ticket")
    assert report.status == "completed"
    assert set(services.standing()) == {*BOOKED, "ticketing"}
    assert report.steps["flight"].external_id == services.airline.records()[0].id


def test_1_the_first_step_fails_and_nothing_is_compensated(book, temporal):
    report, services, saga = book({"airline": NoSeats})
    assert (report.status, report.failed, report.compensated) == ("compensated", ["flight"], [])
    assert not any(service.records() for service in services.all())
    with pytest.raises(SagaFailed, match="no seats"):
        temporal.run(saga, OSAKA, check=True)
    assert temporal.activities() == ["flight action"]


def test_2_the_second_step_fails_and_only_the_first_is_compensated(book, temporal):
    report, services, _ = book({"hotel": NoRooms})
    assert (report.status, report.failed, report.compensated) == ("compensated", ["hotel"], ["flight"])
    assert [flight.cancelled for flight in services.airline.records()] == [True]
    assert services.standing() == {}
    assert temporal.activities() == ["flight action", "hotel action", "flight compensation"]


def test_3_the_charge_lands_and_its_reply_is_lost(book, temporal):
    report, services, _ = book("lost-reply", approver=lambda approval: True)
    assert report.status == "completed"
    assert [payment.id for payment in services.payments.records()] == [report.steps["payment"].external_id]
    told = [entry.type for entry in temporal.history(temporal.id) if entry.step == "payment"]
    assert told == ["intent", "outcome", "looked_up"]


def test_4_a_compensation_times_out_and_resumes_under_the_same_key(book, temporal, monkeypatch):
    keys, overdue = [], threading.Event()

    class Stalls(Airline):
        def cancel(self, flight_id):
            keys.append(current().key)
            if len(keys) == 1:
                assert overdue.wait(60)
                raise TimeoutError("the airline never answered")
            super().cancel(flight_id)

    def on_event(entry):
        if getattr(entry.event, "outcome", None) == "overdue":
            overdue.set()

    monkeypatch.setattr("amends.define.call.DEFAULT_TIMEOUT", 2.0)  # the example leaves it at 30 s
    report, services, _ = book({"airline": Stalls, "hotel": NoRooms}, on_event=on_event)
    assert overdue.is_set()
    assert (report.status, services.standing()) == ("compensated", {})
    assert keys == [report.steps["flight"].compensation_key] * 2


def test_5_someone_else_changes_the_target(book, temporal):
    report, services, saga = book("conflict")
    assert (report.status, report.steps["calendar"].compensation) == ("needs_attention", "conflict")
    assert "dinner with the client" in str(report)
    assert set(services.standing()) == {"calendar"}

    temporal.resolve(temporal.id, "calendar", "force", by="support")
    assert (temporal.run(saga).status, services.standing()) == ("compensated", {})


def test_6_the_run_stops_just_before_the_ticket(book, temporal):
    report, services, saga = book("ticket")
    assert (report.status, set(services.standing())) == ("waiting", BOOKED)
    [approval] = temporal.approvals(temporal.id)
    assert (approval.step, approval.irreversible) == ("ticket", True)

    temporal.approve(approval.id, by="traveller")
    report = temporal.run(saga)
    assert (report.status, report.steps["ticket"].approver) == ("completed", "traveller")
    assert len(services.ticketing.records()) == 1
    with pytest.raises(DecisionError, match="past its pivot"):
        temporal.undo(temporal.id, by="traveller")


def test_7_the_approval_is_rejected(book, temporal):
    report, services, saga = book("ticket")
    temporal.reject(report.todo[0].approval.id, by="traveller", note="too dear")
    with pytest.raises(DecisionError, match="not pending"):
        temporal.approve(report.todo[0].approval.id, by="support")
    report = temporal.run(saga)
    assert (report.status, report.corrected, services.standing()) == ("compensated", ["mail"], {})
    assert not services.ticketing.records()


def test_7_the_approval_expires(book, temporal):
    _, services, _ = book("ticket", approval_ttl=0.5)
    assert temporal.wait(temporal.handle().result())["status"] == "compensated"
    assert temporal.report(temporal.id).steps["ticket"].message == "the approval expired"
    assert services.standing() == {}
    assert not services.ticketing.records()


def test_8_a_refund_fails_and_a_person_takes_over_with_the_printed_command(book, temporal):
    told = []
    swaps = {"payments": NoRefunds, "mail": FAULTS["conflict"].swaps["mail"]}
    report, services, saga = book(swaps, on_attention=told.append)
    assert (report.status, report.unresolved) == ("needs_attention", ["flight", "hotel", "payment"])
    assert [each.todo for each in told] == [report.todo]
    assert set(services.standing()) == {"airline", "hotel", "payments"}

    Payments(services.folder).refund(950, key="by hand")
    done = temporal.shell(report.todo[0].commands["compensated"])
    assert done.returncode == 0, done.stderr
    assert (temporal.run(saga).status, services.standing()) == ("compensated", {})
    assert [entry.by for entry in temporal.history(temporal.id) if entry.by] == [
        temporal.shell("whoami").stdout.strip()
    ]


def test_a_fee_waits_for_approval(book, temporal):
    report, services, saga = book("fee")
    assert (report.status, report.todo[0].approval.cost) == ("waiting", 40)
    assert set(services.standing()) == {"airline", "hotel"}
    assert temporal.shell(report.todo[0].commands["approve"]).returncode == 0
    assert (temporal.run(saga).status, services.standing()) == ("compensated", {})


def test_a_worker_is_killed_after_charging_and_another_finishes_the_trip(temporal, tmp_path):
    services = Services(tmp_path)
    victim = temporal.worker_process("crash", tmp_path)
    temporal.start(saga := trip_saga(services), OSAKA, run_id=temporal.id)
    assert victim.wait(60) == -signal.SIGKILL
    assert len(services.payments.records()) == 1

    temporal.worker(saga, approver=lambda approval: True)
    report = temporal.run(saga)
    assert (report.status, report.steps["payment"].attempts) == ("completed", 1)
    assert [len(service.records()) for service in services.all()] == [1] * 6
    assert len(temporal.replay(temporal.histories())) == 1


def test_a_worker_is_killed_while_compensating_and_another_finishes_that(temporal, tmp_path, monkeypatch):
    monkeypatch.setattr("amends.define.call.DEFAULT_TIMEOUT", 4.0)  # the repeat waits this out
    services = FAULTS["declined"].services(tmp_path)
    victim = temporal.worker_process("crash-undoing", tmp_path, timeout=4.0)
    temporal.start(saga := trip_saga(services), OSAKA, run_id=temporal.id)
    assert victim.wait(60) == -signal.SIGKILL
    assert set(services.standing()) == {"airline"}

    temporal.worker(saga)
    report = temporal.run(saga)
    assert (report.status, report.steps["hotel"].compensation_attempts) == ("compensated", 2)
    assert services.standing() == {}


def test_a_frozen_worker_is_not_overlapped_and_its_late_outcome_counts(temporal, tmp_path, monkeypatch):
    monkeypatch.setattr("amends.define.call.DEFAULT_TIMEOUT", 600.0)  # however slow the test, it is not yet over
    services = Services(tmp_path)
    sleeper = temporal.worker_process("frozen", tmp_path)
    temporal.start(saga := trip_saga(services), OSAKA, run_id=temporal.id)
    eventually((tmp_path / "frozen").exists)

    temporal.worker(saga, lease=5)
    eventually(lambda: sum("no trace yet" in each.text for each in temporal.history(temporal.id)) > 1)
    report = temporal.report(temporal.id)
    assert (report.status, report.steps["payment"].status) == ("running", "unknown")  # Its request may still land.
    assert not services.payments.records()

    (tmp_path / "thawed").touch()
    sleeper.send_signal(signal.SIGCONT)
    eventually(lambda: temporal.approvals(temporal.id))
    assert len(services.payments.records()) == 1
    told = [
        getattr(entry.event, "outcome", entry.type)
        for entry in temporal.history(temporal.id)
        if entry.step == "payment" and entry.type in ("outcome", "owner_lost")
    ]
    assert told[-2:] == ["owner_lost", "succeeded"]
