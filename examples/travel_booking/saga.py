"""The trip: six steps in order. What undoes each one is declared with it, in `tools.py`."""

from datetime import date

from pydantic import BaseModel, PositiveInt

from amends import Saga

from . import tools
from .services import Services


class Trip(BaseModel):
    """The saga's input, checked before anything is booked."""

    city: str
    day: date
    nights: PositiveInt
    email: str


OSAKA = {"city": "Osaka", "day": "2030-03-01", "nights": 3, "email": "traveller@example.com"}


def trip_saga(services: Services) -> Saga:
    """A parameter is filled, by its name, from the input or from an earlier step's result."""
    return (
        Saga("trip", input=Trip)
        .step("flight", tools.flight_tool(services.airline))
        # The flight is not cancelled for as long as the room stands.
        .step("hotel", tools.hotel_tool(services.hotel), depends_on=["flight"])
        .step(
            "payment",
            tools.payment_tool(services.payments),
            args=lambda flight, hotel: {"amount": flight.price + hotel.price},
        )
        .step("calendar", tools.calendar_tool(services.calendar))
        .step("mail", tools.mail_tool(services.mail))
        # What cannot be undone goes last.
        .step(
            "ticket",
            tools.ticket_tool(services.ticketing),
            args=lambda flight: {"flight_id": flight.id},
        )
    )
