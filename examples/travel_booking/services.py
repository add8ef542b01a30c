"""Six pretend services, which know nothing of amends.

Each keeps its records in a file of its own, apart from the ledger, so a duplicate or a forgotten
booking shows there whatever a report says.
"""

import json
import secrets
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel


class Refused(Exception):
    """The service said no, and did nothing."""


class StaleVersion(Refused):
    """The record has changed since the version that the caller named."""


class Record(BaseModel, frozen=True):
    id: str
    cancelled: bool = False


class Flight(Record, frozen=True):
    city: str
    day: date
    price: Decimal

    def __str__(self) -> str:
        return f"seat to {self.city} on {self.day}"


class Room(Record, frozen=True):
    city: str
    day: date
    nights: int
    price: Decimal
    cancellation_fee: Decimal

    def __str__(self) -> str:
        fee = f", {self.cancellation_fee} to cancel" if self.cancellation_fee else ""
        return f"{self.nights} nights in {self.city} from {self.day}{fee}"


class Payment(Record, frozen=True):
    amount: Decimal  # Negative for a refund.

    def __str__(self) -> str:
        return f"{'refund' if self.amount < 0 else 'charge'} of {abs(self.amount)}"


class Event(Record, frozen=True):
    title: str
    day: date
    version: int = 1

    def __str__(self) -> str:
        return f'"{self.title}" on {self.day}'


class Message(Record, frozen=True):
    to: str
    subject: str
    corrects: str | None = None

    def __str__(self) -> str:
        return f'"{self.subject}" to {self.to}'


class Ticket(Record, frozen=True):
    flight_id: str

    def __str__(self) -> str:
        return "non-refundable ticket"


R = TypeVar("R", bound=Record)


class Service(Generic[R]):
    """Records in a JSON Lines file. A change appends a line, and the last line of an id counts."""

    name: str
    prefix: str
    model: type[R]

    def __init__(self, folder: Path) -> None:
        self.path = folder / f"{self.name}.jsonl"

    def records(self) -> list[R]:
        latest = {line["id"]: line for line in self._lines()}
        return [self.model.model_validate(line) for line in latest.values()]

    def get(self, record_id: str) -> R:
        return {record.id: record for record in self.records()}[record_id]

    def find(self, key: str) -> R | None:
        """The record that was made under the caller's key, as it was when it was made."""
        made = (self.model.model_validate(line) for line in self._lines() if line["key"] == key)
        return next(made, None)

    def standing(self) -> list[str]:
        """What is in force now, without the ids, which differ from run to run."""
        return [str(record) for record in self.records() if not record.cancelled]

    def _create(self, key: str, **fields: Any) -> R:
        record_id = f"{self.prefix}-{secrets.token_hex(3).upper()}"
        return self._append(self.model(id=record_id, **fields), key)

    def _update(self, record_id: str, **changes: Any) -> R:
        return self._append(self.get(record_id).model_copy(update=changes), key=None)

    def _append(self, record: R, key: str | None) -> R:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps({**record.model_dump(mode="json"), "key": key}) + "\n")
        return record

    def _lines(self) -> list[dict[str, Any]]:
        if not self.path.exists():
            return []
        return [json.loads(line) for line in self.path.read_text().splitlines()]


class Airline(Service[Flight]):
    name, prefix, model = "airline", "FL", Flight

    def book(self, city: str, day: date, *, key: str) -> Flight:
        """A repeat under the same key returns the first booking."""
        return self.find(key) or self._create(key, city=city, day=day, price=620)

    def cancel(self, flight_id: str) -> None:
        self._update(flight_id, cancelled=True)


class Hotel(Service[Room]):
    name, prefix, model = "hotel", "HO", Room
    cancellation_fee = 0

    def book(self, city: str, day: date, nights: int, *, key: str) -> Room:
        """The key is only noted: a repeat books another room."""
        return self._create(
            key,
            city=city,
            day=day,
            nights=nights,
            price=110 * nights,
            cancellation_fee=self.cancellation_fee,
        )

    def cancel(self, room_id: str) -> None:
        self._update(room_id, cancelled=True)


class Payments(Service[Payment]):
    """The key is only noted: a repeat moves the money again."""

    name, prefix, model = "payments", "PA", Payment

    def charge(self, amount: Decimal, *, key: str) -> Payment:
        return self._create(key, amount=amount)

    def refund(self, amount: Decimal, *, key: str) -> Payment:
        return self._create(key, amount=-amount)

    def standing(self) -> list[str]:
        balance = sum(payment.amount for payment in self.records())
        return [f"{balance} paid"] if balance else []


class Calendar(Service[Event]):
    name, prefix, model = "calendar", "EV", Event

    def add(self, title: str, day: date, *, key: str) -> Event:
        return self._create(key, title=title, day=day)

    def rename(self, event_id: str, title: str) -> None:
        self._update(event_id, title=title, version=self.get(event_id).version + 1)

    def remove(self, event_id: str, *, if_version: int | None) -> None:
        version = self.get(event_id).version
        if if_version not in (None, version):
            raise StaleVersion(f"event {event_id} is at version {version}, not {if_version}")
        self._update(event_id, cancelled=True, version=version + 1)


class Mail(Service[Message]):
    name, prefix, model = "mail", "MA", Message

    def send(self, to: str, subject: str, *, corrects: str | None = None, key: str) -> Message:
        return self._create(key, to=to, subject=subject, corrects=corrects)

    def standing(self) -> list[str]:
        """The inbox, less each mail that was corrected and the one correction that it needed."""
        unanswered: dict[str, Message] = {}
        for message in self.records():
            if message.corrects in unanswered:
                del unanswered[message.corrects]
            else:
                unanswered[message.id] = message
        return [str(message) for message in unanswered.values()]


class Ticketing(Service[Ticket]):
    name, prefix, model = "ticketing", "TK", Ticket

    def issue(self, flight_id: str, *, key: str) -> Ticket:
        """A repeat under the same key returns the first ticket."""
        return self.find(key) or self._create(key, flight_id=flight_id)


class Services:
    """The outside world. Every process that is given the same folder sees the same one."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.airline = Airline(self.folder)
        self.hotel = Hotel(self.folder)
        self.payments = Payments(self.folder)
        self.calendar = Calendar(self.folder)
        self.mail = Mail(self.folder)
        self.ticketing = Ticketing(self.folder)

    def all(self) -> list[Service[Any]]:
        return [self.airline, self.hotel, self.payments, self.calendar, self.mail, self.ticketing]

    def standing(self) -> dict[str, list[str]]:
        """What is in force, by service. It is empty before a trip and after one that was undone."""
        return {service.name: held for service in self.all() if (held := service.standing())}

    def __str__(self) -> str:
        lines = []
        for service in self.all():
            records = [
                f"{record.id}  {record}{'  (cancelled)' if record.cancelled else ''}" for record in service.records()
            ]
            lines += [f"{service.name:<10} {record}" for record in records or ["-"]]
        return "\n".join(lines)
