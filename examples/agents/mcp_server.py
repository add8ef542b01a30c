"""An MCP server whose tools can be undone, and a client that tries it: python -m examples.agents.mcp_server"""

import asyncio
import tempfile
from pathlib import Path

from mcp import Client
from mcp.server import MCPServer

from amends import Failed, Orchestrator, compensable
from amends.integrations.mcp import Amends

bookings: set[str] = set()


def cancel(result: str) -> None:
    bookings.discard(result)


@compensable(compensate=cancel)
def book_flight(city: str) -> str:
    """Book a flight."""
    bookings.add(booking := f"flight to {city}")
    return booking


@compensable(compensate=cancel)
def book_hotel(city: str) -> str:
    """Book a hotel."""
    raise Failed(f"{city} has no rooms")


async def main(ledger: Path) -> None:
    with Orchestrator(ledger, tools=[book_flight, book_hotel]) as orchestrator:
        server = MCPServer("trips", extensions=[Amends(orchestrator)], log_level=None)
        server.add_tool(book_flight)
        server.add_tool(book_hotel)

        async with Client(server) as client:  # to serve a real client instead: await server.run_stdio_async()
            for tool, arguments in [
                ("book_flight", {"city": "Osaka"}),
                ("book_hotel", {"city": "Osaka"}),
                ("amends_undo", {"reason": "no trip without a hotel"}),
            ]:
                result = await client.call_tool(tool, arguments)
                print(f"> {tool}\n{result.content[0].text}\nBookings: {sorted(bookings)}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "trips.db")))
