"""Each action, with what undoes it and how to find out whether it happened.

The six services offer different guarantees, so each tool is declared differently. The saga and
the agent use the same tools. `current().key` is the same for every attempt at one call, also
after a restart.
"""

from collections.abc import Callable
from datetime import date
from decimal import Decimal

from amends import Compensation, Conflict, compensable, current

from .services import (
    Airline,
    Calendar,
    Event,
    Flight,
    Hotel,
    Mail,
    Message,
    Payment,
    Payments,
    Refused,
    Room,
    StaleVersion,
    Ticket,
    Ticketing,
)


def flight_tool(airline: Airline) -> Callable[..., Flight]:
    """The airline honours idempotency keys, so a call in doubt is simply made again."""

    def cancel_flight(result: Flight) -> None:
        airline.cancel(result.id)

    @compensable(
        compensate=Compensation(cancel_flight, idempotent=True),
        idempotent=True,
        fails_on=Refused,  # Proves that nothing happened. Any other exception means "unknown".
        external_id=lambda result: result.id,
        timeout=10,
    )
    def book_flight(city: str, day: date) -> Flight:
        """Hold a seat on a flight."""
        return airline.book(city, day, key=current().key)

    return book_flight


def hotel_tool(hotel: Hotel) -> Callable[..., Room]:
    """The hotel would book twice, so a call in doubt is looked up. Cancelling may cost a fee."""

    def cancel_hotel(result: Room) -> None:
        hotel.cancel(result.id)

    @compensable(
        compensate=Compensation(
            cancel_hotel,
            idempotent=True,
            cost=lambda result: result.cancellation_fee,  # Any fee needs a person's approval.
        ),
        lookup=lambda: hotel.find(current().key),
        fails_on=Refused,
        external_id=lambda result: result.id,
    )
    def book_hotel(city: str, day: date, nights: int) -> Room:
        """Book a hotel room."""
        return hotel.book(city, day, nights, key=current().key)

    return book_hotel


def payment_tool(payments: Payments) -> Callable[..., Payment]:
    """The processor would charge twice and refund twice, so both directions have a lookup."""

    def find_payment() -> Payment | None:
        return payments.find(current().key)

    def refund(result: Payment) -> Payment:
        return payments.refund(result.amount, key=current().key)

    @compensable(
        compensate=Compensation(refund, lookup=find_payment, fails_on=Refused),
        lookup=find_payment,
        fails_on=Refused,
        external_id=lambda result: result.id,
    )
    def charge_card(amount: Decimal) -> Payment:
        """Charge the traveller's card."""
        return payments.charge(amount, key=current().key)

    return charge_card


def calendar_tool(calendar: Calendar) -> Callable[..., Event]:
    """Other people edit the calendar, so the event is removed only if it is as we left it."""

    def remove_event(result: Event) -> None:
        # `reread` finds an earlier edit. Only a conditional write stops one that comes just now.
        try:
            calendar.remove(result.id, if_version=None if current().forced else result.version)
        except StaleVersion as error:
            raise Conflict(str(error)) from error

    def is_removed(result: Event) -> bool | None:
        return True if calendar.get(result.id).cancelled else None  # None means "no trace".

    @compensable(
        compensate=Compensation(
            remove_event,
            reread=lambda result: calendar.get(result.id),
            version="version",
            lookup=is_removed,
        ),
        lookup=lambda: calendar.find(current().key),
        fails_on=Refused,
        external_id=lambda result: result.id,
    )
    def add_to_calendar(city: str, day: date) -> Event:
        """Put the trip in the team's calendar."""
        return calendar.add(f"Trip to {city}", day, key=current().key)

    return add_to_calendar


def mail_tool(mail: Mail) -> Callable[..., Message]:
    """A mail cannot be unsent. It can be corrected, and the report tells the two apart."""

    def find_message() -> Message | None:
        return mail.find(current().key)

    def send_correction(result: Message) -> Message:
        subject = f"Cancelled: {result.subject}"
        return mail.send(result.to, subject, corrects=result.id, key=current().key)

    @compensable(
        correct=Compensation(send_correction, lookup=find_message, fails_on=Refused),
        lookup=find_message,
        fails_on=Refused,
        external_id=lambda result: result.id,
    )
    def send_itinerary(email: str, city: str) -> Message:
        """Mail the itinerary to the traveller."""
        return mail.send(email, f"Your trip to {city}", key=current().key)

    return send_itinerary


def ticket_tool(ticketing: Ticketing) -> Callable[..., Ticket]:
    """A ticket is final: it waits for approval, and once it is issued nothing is undone."""

    @compensable(
        compensability="irreversible",
        idempotent=True,
        fails_on=Refused,
        external_id=lambda result: result.id,
    )
    def issue_ticket(flight_id: str) -> Ticket:
        """Issue the non-refundable ticket for a held seat."""
        return ticketing.issue(flight_id, key=current().key)

    return issue_ticket
