"""The trip over CalDAV, a mock of Stripe and SMTP. None of them honours an idempotency key."""

import smtplib
from collections.abc import Callable, Iterator
from datetime import date
from email.message import EmailMessage
from typing import Any

import httpx
import vobject
from pydantic import BaseModel

from amends import Compensation, Saga, Transient, compensable, current
from amends.integrations.http import classify

SENDER = "trips@example.com"


class Event(BaseModel):
    uid: str
    title: str
    etag: str


def trip_saga(calendar: httpx.Client, stripe: httpx.Client, smtp: tuple[str, int]) -> Saga:
    return (
        Saga("trip")
        .step("calendar", calendar_tool(calendar))
        .step("payment", payment_tool(stripe))
        .step("mail", mail_tool(*smtp))
    )


def calendar_tool(calendar: httpx.Client) -> Callable[..., Event]:
    """The key is the event's address, so a GET finds it. The ETag guards other people's edits."""

    def remove_event(result: Event) -> None:
        condition = {} if current().forced else {"If-Match": result.etag}
        calendar.delete(f"{result.uid}.ics", headers=condition).raise_for_status()

    @compensable(
        compensate=Compensation(
            remove_event,
            classify=classify,  # Turns a 412 into a conflict.
            reread=lambda result: read_event(calendar, result.uid),
            version="etag",
            lookup=lambda result: None if read_event(calendar, result.uid) else True,
        ),
        classify=classify,
        lookup=lambda: read_event(calendar, current().key),
        external_id=lambda result: result.uid,
    )
    def add_to_calendar(city: str, day: date) -> Event:
        return write_event(calendar, current().key, f"Trip to {city}", day, {"If-None-Match": "*"})

    return add_to_calendar


def read_event(calendar: httpx.Client, uid: str) -> Event | None:
    response = calendar.get(f"{uid}.ics")
    if response.status_code == 404:
        return None
    event = vobject.readOne(response.raise_for_status().text).vevent
    return Event(uid=uid, title=event.summary.value, etag=response.headers["ETag"])


def write_event(calendar: httpx.Client, uid: str, title: str, day: date, condition: dict[str, str]) -> Event:
    document = vobject.iCalendar()
    event = document.add("vevent")
    for name, value in {"uid": uid, "summary": title, "dtstart": day}.items():
        event.add(name).value = value
    headers = {"Content-Type": "text/calendar; charset=utf-8", **condition}
    response = calendar.put(f"{uid}.ics", content=document.serialize(), headers=headers)
    return Event(uid=uid, title=title, etag=response.raise_for_status().headers["ETag"])


def payment_tool(stripe: httpx.Client) -> Callable[..., str]:
    """This mock ignores Idempotency-Key, so the key goes in the metadata, to be looked up."""

    def create(kind: str, **fields: object) -> str:
        response = stripe.post(kind, data={**fields, "metadata[key]": current().key})
        return str(response.raise_for_status().json()["id"])

    def find(kind: str, **filters: str) -> str | None:
        """One that is still pending counts: Stripe has accepted it, and a second would move the money twice."""
        for item in list_all(stripe, kind, **filters):
            if item["metadata"].get("key") == current().key and item["status"] not in ("failed", "canceled"):
                return str(item["id"])
        return None

    def refund(result: str) -> str:
        return create("refunds", charge=result)

    @compensable(
        compensate=Compensation(refund, classify=classify, lookup=lambda result: find("refunds", charge=result)),
        classify=classify,  # Turns the 402 of a declined card into a clean failure.
        lookup=lambda customer: find("charges", customer=customer),
        external_id=lambda result: result,
    )
    def charge_card(customer: str, card: str, cents: int) -> str:
        return create("charges", customer=customer, source=card, amount=cents, currency="usd")

    return charge_card


def list_all(stripe: httpx.Client, kind: str, **filters: str) -> Iterator[dict[str, Any]]:
    """Every page: a lookup that stopped at the first could say "no trace" of a real charge."""
    while True:
        page = stripe.get(kind, params=filters).raise_for_status().json()
        yield from page["data"]
        if not page["has_more"]:
            return
        filters["starting_after"] = page["data"][-1]["id"]


def mail_tool(host: str, port: int) -> Callable[..., None]:
    """SMTP has neither keys nor lookups. If the reply is lost, only a person can say what happened."""

    def send(to: str, subject: str) -> None:
        message = EmailMessage()
        message["From"], message["To"], message["Subject"] = SENDER, to, subject
        message["Message-ID"] = f"<{current().key}@example.com>"  # What that person looks for.
        try:
            connection = smtplib.SMTP(host, port, local_hostname="localhost", timeout=10)
        except OSError as error:
            raise Transient("could not connect to the mail server") from error
        with connection:
            connection.send_message(message)

    def send_correction(email: str, city: str) -> None:
        send(email, f"Cancelled: Your trip to {city}")

    @compensable(
        correct=Compensation(send_correction, fails_on=smtplib.SMTPRecipientsRefused),
        fails_on=smtplib.SMTPRecipientsRefused,
    )
    def send_itinerary(email: str, city: str) -> None:
        send(email, f"Your trip to {city}")

    return send_itinerary
