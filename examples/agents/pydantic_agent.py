"""A Pydantic AI agent whose bookings are undone: python -m examples.agents.pydantic_agent [--model PROVIDER:NAME]"""

import argparse
import tempfile

import pydantic_ai
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from amends import Failed, Orchestrator, SagaFailed, compensable
from amends.integrations.pydantic_ai import AmendsCapability, report_message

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


def scripted_model() -> FunctionModel:
    calls = [ToolCallPart(name, {"city": "Osaka"}) for name in ("book_flight", "book_hotel")]
    turns = iter([*calls, TextPart("Your flight is booked, but I found no hotel.")])
    return FunctionModel(lambda messages, info: ModelResponse([next(turns)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model; it needs its provider's package and key")
    model = parser.parse_args().model or scripted_model()
    pydantic_ai.BANNER_ENABLED = False  # showing it starts a check for new versions
    agent = Agent(model, tools=[book_flight, book_hotel], capabilities=[AmendsCapability()])

    with tempfile.TemporaryDirectory() as folder, Orchestrator(f"{folder}/trips.db") as orchestrator:
        try:
            with orchestrator.scope("trip-1"):
                result = agent.run_sync("Book a flight to Osaka, then a hotel there.")
                print("Agent:", result.output)
        except SagaFailed as failure:
            print("For the conversation:", report_message(failure.report).parts[0].content)
    print("Bookings that stand:", sorted(bookings))


if __name__ == "__main__":
    main()
