"""What can go wrong. Each fault swaps a service for one that misbehaves; the saga stays as it is."""

import os
import signal
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from .services import (
    Calendar,
    Event,
    Hotel,
    Mail,
    Message,
    Payment,
    Payments,
    Refused,
    Service,
    Services,
)


class CardDeclined(Payments):
    def charge(self, amount: Decimal, *, key: str) -> Payment:
        raise Refused("the card was declined")


class ReplyLost(Payments):
    def charge(self, amount: Decimal, *, key: str) -> Payment:
        super().charge(amount, key=key)
        raise ConnectionResetError("the connection broke before the reply came")


class KilledAfterCharging(Payments):
    def charge(self, amount: Decimal, *, key: str) -> Payment:
        payment = super().charge(amount, key=key)
        os.kill(os.getpid(), signal.SIGKILL)
        return payment


class HotelWithFee(Hotel):
    cancellation_fee = 40


class EditedByAttendee(Calendar):
    def add(self, title: str, day: date, *, key: str) -> Event:
        event = super().add(title, day, key=key)
        self.rename(event.id, f"{title}, and dinner with the client")
        return event


class MailboxUnknown(Mail):
    def send(self, to: str, subject: str, *, corrects: str | None = None, key: str) -> Message:
        raise Refused(f"there is no mailbox {to}")


@dataclass(frozen=True)
class Fault:
    story: str
    swaps: dict[str, type[Service[Any]]] = field(default_factory=dict)

    def services(self, folder: str | Path) -> Services:
        """The services in `folder`, with this fault in them."""
        services = Services(folder)
        for name, faulty in self.swaps.items():
            setattr(services, name, faulty(services.folder))
        return services


FAULTS = {
    "none": Fault("Nothing goes wrong."),
    "declined": Fault(
        "The card is declined, so the room and the seat are given back.",
        {"payments": CardDeclined},
    ),
    "lost-reply": Fault(
        "The card is charged, but the reply is lost. A blind retry would charge it twice.",
        {"payments": ReplyLost},
    ),
    "crash": Fault(
        "The card is charged, and the process gets kill -9 before it can note that.",
        {"payments": KilledAfterCharging},
    ),
    "fee": Fault(
        "The card is declined, and cancelling the room costs a fee that you must approve.",
        {"payments": CardDeclined, "hotel": HotelWithFee},
    ),
    "conflict": Fault(
        "The mail bounces, but an attendee has edited the event that would be removed.",
        {"calendar": EditedByAttendee, "mail": MailboxUnknown},
    ),
    "ticket": Fault("All goes well, up to the ticket. It cannot be undone, so you decide."),
}
