"""The same trip as an agent's tool calls: `python -m examples.travel_booking.agent`.

Nobody declares the steps here. Each call of a tool inside the scope becomes one.
"""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from amends import Orchestrator, SagaFailed

from . import tools
from .faults import FAULTS
from .services import Refused, Services
from .show import heading, show

Tools = dict[str, Callable[..., Any]]


def agent_tools(services: Services) -> Tools:
    """Plain functions with signatures and docstrings, as any agent framework takes them."""
    made: list[Callable[..., Any]] = [
        tools.flight_tool(services.airline),
        tools.hotel_tool(services.hotel),
        tools.payment_tool(services.payments),
        tools.calendar_tool(services.calendar),
        tools.mail_tool(services.mail),
        tools.ticket_tool(services.ticketing),
    ]
    return {tool.__name__: tool for tool in made}


def agent(tool: Tools) -> str:
    """Stands in for a model. Like most agents, it turns a tool's error into an apology."""
    day = date(2030, 3, 1)
    try:
        flight = tool["book_flight"]("Osaka", day)
        room = tool["book_hotel"]("Osaka", day, nights=3)
        tool["charge_card"](flight.price + room.price)
        tool["add_to_calendar"]("Osaka", day)
        tool["send_itinerary"]("traveller@example.com", "Osaka")
        tool["issue_ticket"](flight.id)
    except Refused as error:
        return f"Sorry, {error}."
    return "Your trip is booked."


def chat(folder: Path, services: Services) -> None:
    toolbox = agent_tools(services)
    with Orchestrator(
        folder / "ledger.db",
        tools=list(toolbox.values()),  # What `recover()` could undo after a crash.
        approver=lambda approval: True,  # The traveller has agreed to the ticket.
    ) as orchestrator:
        # The agent hides the failure, but the scope saw it: it turns back and raises SagaFailed.
        with suppress(SagaFailed), orchestrator.scope("chat-7") as scope:
            print(f"Agent: {agent(toolbox)}\n")
        show(scope.report, services)


def main() -> None:
    for fault in FAULTS["none"], FAULTS["declined"]:
        heading(fault.story)
        with tempfile.TemporaryDirectory() as folder:
            chat(Path(folder), fault.services(folder))


if __name__ == "__main__":
    main()
