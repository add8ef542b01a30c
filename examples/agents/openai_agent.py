"""An OpenAI Agents SDK agent whose bookings are undone: python -m examples.agents.openai_agent [--model NAME]"""

import argparse
import tempfile

from agents import Agent, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from amends import Failed, Orchestrator, SagaFailed, compensable
from amends.integrations.openai_agents import Runner, protect, report_message

bookings: set[str] = set()


def cancel(result: str) -> None:
    bookings.discard(result)


@function_tool
@compensable(compensate=cancel)
def book_flight(city: str) -> str:
    """Book a flight."""
    bookings.add(booking := f"flight to {city}")
    return booking


@function_tool
@compensable(compensate=cancel)
def book_hotel(city: str) -> str:
    """Book a hotel."""
    raise Failed(f"{city} has no rooms")


def scripted_model() -> ScriptedModel:
    turns = [[function_call(name, {"city": "Osaka"}, call_id=name)] for name in ("book_flight", "book_hotel")]
    return ScriptedModel([*turns, [assistant_message("Your flight is booked, but I found no hotel.")]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model; it needs OPENAI_API_KEY")
    model = parser.parse_args().model or scripted_model()
    set_tracing_disabled(True)
    agent = Agent(name="travel", model=model, tools=protect([book_flight, book_hotel]))

    with tempfile.TemporaryDirectory() as folder, Orchestrator(f"{folder}/trips.db") as orchestrator:
        try:
            with orchestrator.scope("trip-1"):
                result = Runner.run_sync(agent, "Book a flight to Osaka, then a hotel there.")
                print("Agent:", result.final_output)
        except SagaFailed as failure:
            print("For the conversation:", report_message(failure.report)["content"])
    print("Bookings that stand:", sorted(bookings))


if __name__ == "__main__":
    main()
