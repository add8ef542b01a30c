"""The trip against radicale, localstripe and aiosmtpd, judged by what those servers hold."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from amends import MemoryLedger, Orchestrator, Saga
from amends.testing import FakeClock
from examples.real_services import INSTALL, PACKAGES

if not all(map(find_spec, PACKAGES)):
    pytest.skip(f"run `{INSTALL}`", allow_module_level=True)

import httpx

from examples.real_services import stories
from examples.real_services.saga import payment_tool
from examples.real_services.servers import start_servers
from examples.real_services.traveller import Traveller

EVENT, CHARGE, MAIL = ["Trip to Osaka"], [95000], ["Your trip to Osaka"]
REFUNDED, CORRECTED = [95000, -95000], ["Cancelled: Your trip to Osaka", *MAIL]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with start_servers(tmp_path_factory.mktemp("servers")) as servers:
        yield servers


@pytest.fixture
def traveller(servers, tmp_path):
    with Traveller(servers, tmp_path.name) as traveller:
        yield traveller
    assert servers.caldav.doomed + servers.smtp.doomed + servers.stripe.doomed == []


@pytest.fixture
def orchestrator(tmp_path):
    with Orchestrator(tmp_path / "ledger.db") as orchestrator:
        yield orchestrator


@pytest.fixture
def play(orchestrator, traveller):
    return lambda story: [
        (report.status, traveller.events(), traveller.payments(), traveller.inbox())
        for report in story(orchestrator, traveller)
    ]


def test_lost_replies_leave_one_event_and_one_charge(play):
    assert play(stories.lost_replies) == [("completed", EVENT, CHARGE, MAIL)]


def test_a_declined_card_leaves_nothing(play):
    assert play(stories.declined_card) == [("compensated", [], [], [])]


def test_a_refund_whose_reply_is_lost_is_paid_once(play):
    assert play(stories.lost_refund) == [("compensated", [], REFUNDED, CORRECTED)]


def test_an_attendees_edit_survives_until_a_person_forces_the_removal(play):
    assert play(stories.edited_event) == [
        ("needs_attention", ["Dinner with the client"], REFUNDED, CORRECTED),
        ("compensated", [], REFUNDED, CORRECTED),
    ]


def test_a_mail_in_doubt_is_not_sent_again_and_is_corrected_once_a_person_confirms_it(play):
    assert play(stories.lost_mail) == [
        ("needs_attention", [], REFUNDED, MAIL),
        ("compensated", [], REFUNDED, CORRECTED),
    ]


def test_the_etag_stops_an_edit_made_between_the_reread_and_the_delete(orchestrator, traveller):
    booked = orchestrator.run(traveller.saga, traveller.trip())

    def edit_just_before(request):
        if request.method == "DELETE":
            traveller.rename_event(booked.steps["calendar"].external_id, "Just in time")

    traveller.calendar.event_hooks["request"].append(edit_just_before)
    orchestrator.undo(booked.run_id, by="traveller")
    [report] = orchestrator.recover()
    assert report.steps["calendar"].compensation == "conflict"
    assert traveller.events() == ["Just in time"]


def test_a_lost_charge_is_found_beyond_the_first_page(play, traveller):
    for _ in range(12):
        charge = {"customer": traveller.customer, "source": "pm_card_visa", "currency": "usd"}
        traveller.stripe.post("charges", data={**charge, "amount": 1}).raise_for_status()
    assert play(stories.lost_replies) == [("completed", EVENT, [1] * 12 + CHARGE, MAIL)]


def test_without_amends_a_retry_under_one_key_charges_twice(servers, traveller):
    charge = {"customer": traveller.customer, "source": "pm_card_visa", "currency": "usd"}
    request = {"data": {**charge, "amount": 5}, "headers": {"Idempotency-Key": "one"}}
    servers.stripe.drop_reply_to(b"POST /v1/charges")
    with pytest.raises(httpx.RemoteProtocolError):
        traveller.stripe.post("charges", **request)
    traveller.stripe.post("charges", **request)
    assert traveller.payments() == [5, 5]


def test_one_command_starts_the_servers_and_plays_every_story():
    command = [sys.executable, "-m", "examples.real_services"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=90)
    assert all(story.__doc__ in output for story in stories.STORIES)
    assert f"localstripe  {REFUNDED}" in output


@pytest.mark.parametrize(("first", "charges"), [("pending", ["pending"]), ("failed", ["failed", "succeeded"])])
def test_a_charge_whose_reply_was_lost_is_made_again_only_if_it_failed(first, charges):
    """localstripe settles a card's charge at once, so this service is a mock."""
    made = []

    def answer(request):
        if request.method == "GET":
            return httpx.Response(200, json={"data": made, "has_more": False})
        key = httpx.QueryParams(request.content.decode())["metadata[key]"]
        made.append({"id": f"ch_{len(made)}", "metadata": {"key": key}, "status": "succeeded" if made else first})
        if len(made) == 1:
            raise httpx.ReadError("the reply was lost")
        return httpx.Response(200, json=made[-1])

    stripe = httpx.Client(base_url="http://127.0.0.1/v1/", transport=httpx.MockTransport(answer))
    with Orchestrator(MemoryLedger(), clock=FakeClock()) as orchestrator:
        report = orchestrator.run(
            Saga("pay").step("pay", payment_tool(stripe)), {"customer": "c", "card": "x", "cents": 5}
        )
    assert [charge["status"] for charge in made] == charges
    assert report.steps["pay"].result == made[-1]["id"]
