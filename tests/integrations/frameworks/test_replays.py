"""What a replayed call gives its framework, when the ledger holds only a part of its result."""

import asyncio

import pytest

from amends import AmendsError, Orchestrator, compensable
from frameworks.rig import YES, call


@pytest.fixture
def made():
    return []


@pytest.mark.parametrize("restart", [False, True])
def test_a_replay_gives_the_whole_result_or_says_that_it_is_a_part(rig, travel, made, restart):
    @compensable(compensate=lambda: None, record=lambda result: result.split()[0], approval=True)
    def seat() -> str:
        """Book a seat."""
        made.append("seat")
        return "7A by the window"

    with Orchestrator(travel.ledger, tools=[seat]) as first, Orchestrator(travel.ledger, tools=[seat]) as second:
        paused = rig.talk(first.scope("trip"), [seat], call("seat"))
        rig.talk(first.scope("trip"), [seat], after=paused, answers={"seat": YES})
        chat = rig.talk((second if restart else first).scope("trip"), [seat], after=paused, answers={"seat": YES})

    part = 'seat already happened, but only this much of its result is stored: "7A". Do not call it again.'
    assert (made, chat.told["seat"]) == (["seat"], part if restart else "7A by the window")


@pytest.mark.parametrize("framework", ["pydantic-ai"])
def test_a_tool_return_is_replayed_whole_or_stops_the_agent(rig, travel, made):
    from pydantic_ai import ToolReturn

    @compensable(compensate=lambda: None, record=lambda result: result.return_value, approval=True)
    def seat() -> ToolReturn:
        made.append("seat")
        return ToolReturn("7A", metadata={"price": 12})

    with Orchestrator(travel.ledger, tools=[seat]) as orchestrator:
        paused = rig.talk(orchestrator.scope("trip"), [seat], call("seat"))
        for _ in range(2):
            chat = rig.talk(orchestrator.scope("trip"), [seat], after=paused, answers={"seat": YES})
            assert b'"metadata":{"price":12}' in chat.saved
    with Orchestrator(travel.ledger, tools=[seat]) as later, pytest.raises(AmendsError, match=r"ToolReturn .* is lost"):
        rig.talk(later.scope("trip"), [seat], after=paused, answers={"seat": YES})
    assert made == ["seat"]


class BookingGraph:
    """One `ToolNode` that books with a `Command`, beside a call that needs approval."""

    def __init__(self, travel, made, asynchronous, **options):
        from langchain_core.messages import ToolMessage
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolRuntime
        from langgraph.types import Command

        from amends.integrations.langchain import tool_node, watch

        class State(MessagesState):
            booking: str

        def book(runtime: ToolRuntime):
            """Book."""
            made.append("book")
            reply = ToolMessage("booked", tool_call_id=runtime.tool_call_id)
            return Command(update={"booking": "B-1", "messages": [reply]}, goto="confirm")

        if options:
            book.__annotations__["return"] = Command
        self.tools = [
            compensable(compensate=lambda: made.append("undo"), **options)(book),
            travel.tool("pay", approval=True),
        ]
        inner = StateGraph(State).add_node("tools", tool_node(self.tools)).add_edge(START, "tools")
        inner.add_node("confirm", lambda state: made.append("confirm"))
        outer = StateGraph(State).add_node("inner", inner.compile()).add_edge(START, "inner")
        self.saver, self._ledger, self._asynchronous = InMemorySaver(), travel.ledger, asynchronous
        self._graph = watch((outer if asynchronous else inner).compile(self.saver))

    def send(self, request):
        """Each request meets a new orchestrator, as after a restart."""
        thread = {"configurable": {"thread_id": "chat"}}
        with Orchestrator(self._ledger, tools=self.tools) as orchestrator, orchestrator.scope("trip"):
            if self._asynchronous:
                return asyncio.run(self._graph.ainvoke(request, thread))
            return self._graph.invoke(request, thread)

    def pause(self):
        """Returns the request that approves."""
        from langchain_core.messages import AIMessage
        from langgraph.types import Command

        calls = [{"name": name, "args": {}, "id": name} for name in ("pay", "book")]
        (pause,) = self.send({"messages": [AIMessage("", tool_calls=calls)]})["__interrupt__"]
        return Command(resume={"approval": pause.value["approval"], "type": "approve"})


RECORD = {"record": lambda result: result.update["booking"]}


@pytest.mark.parametrize("options", [RECORD, {}], ids=["recorded", "not annotated"])
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async, in a subgraph"])
def test_a_command_survives_a_siblings_approval_and_a_restart(travel, made, asynchronous, options):
    pytest.importorskip("langchain.agents", reason="needs the langchain extra")
    graph = BookingGraph(travel, made, asynchronous, **options)

    state = graph.send(graph.pause())

    assert (state["booking"], made, travel.world.effects) == ("B-1", ["book", "confirm"], "+pay")
    assert sorted(message.text for message in state["messages"][1:]) == ["booked", "pay-1"]


def test_a_command_that_is_lost_stops_the_graph(travel, made):
    pytest.importorskip("langchain.agents", reason="needs the langchain extra")
    graph = BookingGraph(travel, made, False, **RECORD)
    graph.saver.put_writes = _dropping_replies(graph.saver.put_writes)
    approval = graph.pause()

    with pytest.raises(AmendsError, match=r"book already happened and was not repeated, but the Command .* is lost"):
        graph.send(approval)

    assert made == ["book", "undo"]


def _dropping_replies(put_writes):
    return lambda config, writes, *more: put_writes(config, [w for w in writes if w[0] != "amends:reply"], *more)
