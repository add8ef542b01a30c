"""A LangChain agent whose bookings are undone: python -m examples.agents.langchain_agent [--model PROVIDER:NAME]"""

import argparse
import tempfile

from langchain.agents import create_agent
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage
from langsmith import tracing_context

from amends import Failed, Orchestrator, SagaFailed, compensable
from amends.integrations.langchain import AmendsMiddleware, report_message, watch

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


class Scripted(FakeMessagesListChatModel):
    def bind_tools(self, tools, **options):
        return self


def scripted_model() -> Scripted:
    calls = [{"name": name, "args": {"city": "Osaka"}, "id": name} for name in ("book_flight", "book_hotel")]
    turns = [AIMessage("", tool_calls=[call]) for call in calls]
    return Scripted(responses=[*turns, AIMessage("Your flight is booked, but I found no hotel.")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a real model; it needs its provider's LangChain package and key")
    model = parser.parse_args().model or scripted_model()
    agent = watch(create_agent(model, [book_flight, book_hotel], middleware=[AmendsMiddleware()]))

    with tempfile.TemporaryDirectory() as folder, Orchestrator(f"{folder}/trips.db") as orchestrator:
        try:
            with orchestrator.scope("trip-1"), tracing_context(enabled=False):
                result = agent.invoke({"messages": [("user", "Book a flight to Osaka, then a hotel there.")]})
                print("Agent:", result["messages"][-1].text)
        except SagaFailed as failure:
            print("For the conversation:", report_message(failure.report).text)
    print("Bookings that stand:", sorted(bookings))


if __name__ == "__main__":
    main()
