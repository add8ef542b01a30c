"""What is particular to LangChain and LangGraph."""

import asyncio
from typing import Annotated, Any

import pytest

pytest.importorskip("langchain.agents", reason="needs the langchain extra")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.callbacks import BaseCallbackHandler, CallbackManagerForToolRun, Callbacks
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import ParentCommand
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ValidationError

from amends import DecisionError, DefinitionError, Failed, Orchestrator, SagaFailed, compensable, current
from amends.integrations.langchain import AmendsMiddleware, protect, tool_node, watch
from frameworks.rig import call
from frameworks.with_langchain import PROMPT, THREAD, by_hand, scripted, told
from support.world import LOST_REPLY, REFUSED, raising

TRIP = [call("flight")], [call("hotel")]


def agent_with(model, tools, *, outer=(), inner=(), **options):
    middleware = [*outer, AmendsMiddleware(), *inner]
    return create_agent(model, tools, middleware=middleware, **{"checkpointer": InMemorySaver(), **options})


def approval_of(result):
    return Command(resume={"approval": result["__interrupt__"][0].value["approval"], "type": "approve"})


def test_a_graph_that_is_not_watched_is_refused_before_any_effect(travel, orchestrator):
    with pytest.raises(DefinitionError, match=r"watch\(\)"), orchestrator.scope():
        agent_with(scripted(*TRIP), travel.tools).invoke(PROMPT, THREAD)

    assert travel.world.calls == []


def test_the_human_in_the_loop_middleware_leaves_the_run_waiting(travel, orchestrator):
    agent = watch(agent_with(scripted(*TRIP), travel.tools, outer=[HumanInTheLoopMiddleware({"hotel": True})]))

    for request in (PROMPT, None):  # with no answer, it pauses again
        with orchestrator.scope("trip") as scope:
            agent.invoke(request, {**THREAD, "callbacks": [BaseCallbackHandler()]})
        assert (travel.world.effects, scope.report.status) == ("+flight", "waiting")

    with orchestrator.scope("trip") as scope:
        agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert (travel.world.effects, scope.report.status) == ("+flight +hotel", "completed")


@pytest.mark.parametrize("dropped", [False, True], ids=["read to the end", "dropped at the pause"])
@pytest.mark.parametrize("pause", ["breakpoint", "middleware"])
def test_a_stream_that_pauses_leaves_the_run_waiting(travel, orchestrator, pause, dropped):
    pauses = {
        "breakpoint": {"interrupt_after": ["tools"]},
        "middleware": {"outer": [HumanInTheLoopMiddleware({"hotel": True})]},
    }
    agent = watch(agent_with(scripted(*TRIP), travel.tools, **pauses[pause]))

    with orchestrator.scope() as scope:
        stream = agent.stream(PROMPT, THREAD, stream_mode="updates")
        for update in stream:
            if dropped and "__interrupt__" in update:
                break
    stream.close()

    assert (travel.world.effects, scope.report.status) == ("+flight", "waiting")


def test_a_watched_subgraph_that_pauses_leaves_the_run_waiting(travel, orchestrator):
    pausing = [HumanInTheLoopMiddleware({"hotel": True})]
    inner = watch(agent_with(scripted(*TRIP), travel.tools, outer=pausing, checkpointer=None))
    graph = StateGraph(MessagesState).add_node("travel", inner).add_edge(START, "travel").compile(InMemorySaver())

    with orchestrator.scope("trip") as scope:
        graph.invoke(PROMPT, THREAD)
    assert scope.report.status == "waiting"

    with orchestrator.scope("trip") as scope:
        graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert (travel.world.effects, scope.report.status) == ("+flight +hotel", "completed")


def test_an_agent_inside_a_tool_pauses_the_outer_one(travel, orchestrator):
    inner = agent_with(scripted([call("flight")], [call("mail")]), travel.tools, checkpointer=None)

    def clerk() -> str:
        """Have the trip booked."""
        return inner.invoke(PROMPT)["messages"][-1].text

    agent = watch(agent_with(scripted([call("clerk")]), [clerk]))
    with orchestrator.scope() as scope:
        agent.invoke(approval_of(agent.invoke(PROMPT, THREAD)), THREAD)

    assert (travel.world.effects, scope.report.status) == ("+flight +mail", "completed")


def test_a_thread_that_finishes_does_not_release_one_that_is_paused(travel, orchestrator):
    agent = watch(agent_with(scripted([call("hotel")]), travel.tools, interrupt_before=["tools"]))

    with orchestrator.scope() as scope:
        agent.invoke(PROMPT, THREAD)
        assert "__interrupt__" not in agent.invoke(PROMPT, {"configurable": {"thread_id": "other"}})

    assert scope.report.status == "waiting"


@pytest.mark.parametrize("decided_in_the_ledger", [False, True])
def test_a_tools_own_interrupt_gets_its_own_answer_after_an_approval(travel, orchestrator, decided_in_the_ledger):
    @compensable(compensate=travel.world.undo("seat"), approval=True)
    def seat() -> str:
        """Book a seat."""
        side = interrupt("Aisle or window?")
        return travel.world.create(side, current().key)

    agent = watch(agent_with(scripted([call("seat")]), [seat]))

    def send(request):
        with orchestrator.scope("trip"):
            return agent.invoke(request, THREAD)

    approval = approval_of(send(PROMPT))
    if decided_in_the_ledger:
        orchestrator.approve(approval.resume["approval"], by="support")
    assert send(approval)["__interrupt__"][0].value == "Aisle or window?"
    send(Command(resume="window"))

    assert (travel.world.effects, orchestrator.report("trip").status) == ("+window", "completed")


def test_each_approval_of_one_tool_call_needs_its_own_answer(travel, orchestrator):
    payment = travel.tool("payment", approval=True)

    def pay_twice() -> str:
        """Pay the deposit and the rest."""
        return payment("deposit") + payment("rest")

    agent, request = watch(agent_with(scripted([call("pay_twice")]), [pay_twice])), PROMPT
    for effects in ("", "+payment", "+payment +payment"):
        with orchestrator.scope("trip") as scope:
            result = agent.invoke(request, THREAD)
        assert travel.world.effects == effects
        request = "__interrupt__" in result and approval_of(result)

    assert scope.report.status == "completed"


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (lambda id: True, ValidationError),
        (lambda id: {"type": "approve"}, ValidationError),
        (lambda id: {"approval": id, "type": "edit"}, ValidationError),
        (lambda id: {"approval": "other:4", "type": "approve"}, DecisionError),
        (lambda id: {"approval": id, "type": "approve", "by": " "}, DecisionError),
        (lambda id: {"approval": id, "type": "reject", "by": 7}, ValidationError),
    ],
)
@pytest.mark.parametrize("by_id", [False, True])
def test_a_wrong_answer_is_refused_and_can_be_given_again(travel, orchestrator, answer, error, by_id):
    agent = watch(agent_with(scripted([call("flight")], [call("mail")]), travel.tools))
    with orchestrator.scope("trip"):
        paused = agent.invoke(PROMPT, THREAD)
    (pause,) = paused["__interrupt__"]
    wrong = answer(pause.value["approval"])

    with pytest.raises(error), orchestrator.scope("trip"):
        agent.invoke(Command(resume={pause.id: wrong} if by_id else wrong), THREAD)
    assert (travel.world.effects, orchestrator.report("trip").status) == ("+flight", "waiting")

    with orchestrator.scope("trip"):
        agent.invoke(approval_of(paused), THREAD)
    assert travel.world.effects == "+flight +mail"


def test_an_error_handler_keeps_its_words_for_a_failure_but_hides_no_doubt_or_approval(travel, orchestrator):
    travel.world.script("flight", REFUSED)
    travel.world.script("hotel", LOST_REPLY)
    model = scripted(*TRIP, [call("payment")])
    graph = watch(by_hand(model, tool_node(travel.tools, handle_tool_errors="Oops.")).compile(InMemorySaver()))

    with orchestrator.scope():
        result = graph.invoke(PROMPT, THREAD)

    assert told(model)["flight"] == "Oops."
    assert "unknown" in told(model)["hotel"]
    assert result["__interrupt__"][0].value["name"] == "payment"


def test_an_error_handlers_words_lose_the_secrets_of_the_error(travel, orchestrator):
    travel.world.script("flight", raising(lambda: Failed("https://air.example/book?key=hunter2 said no")))
    model = scripted([call("flight")])

    with orchestrator.scope(atomic=False):
        watch(by_hand(model, tool_node(travel.tools, handle_tool_errors=True)).compile()).invoke(PROMPT)

    assert "book?key=*** said no" in told(model)["flight"]


def test_the_retry_middleware_does_not_repeat_a_lost_reply(travel, orchestrator):
    travel.world.script("hotel", LOST_REPLY)
    model = scripted([call("hotel")])

    with pytest.raises(SagaFailed), orchestrator.scope():
        watch(agent_with(model, travel.tools, inner=[ToolRetryMiddleware(initial_delay=0)])).invoke(PROMPT, THREAD)

    assert travel.world.effects == "+hotel"
    assert "Do not call it again" in told(model)["hotel"]


def test_an_error_of_a_tool_that_is_not_decorated_is_left_to_the_framework(travel, orchestrator):
    def hotel() -> str:
        """Book a hotel."""
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), orchestrator.scope():
        watch(agent_with(scripted(*TRIP), [travel.tool("flight"), hotel])).invoke(PROMPT, THREAD)

    assert travel.world.effects == "+flight -flight"


def test_a_command_to_the_parent_graph_is_no_pause(orchestrator):
    @compensable(compensate=lambda: None)
    def hand_off() -> None:
        raise ParentCommand(Command(graph=Command.PARENT))

    with pytest.raises(Exception, match="unknown"), orchestrator.scope() as scope:
        hand_off()

    assert scope.report.status == "needs_attention"


def test_injected_parameters_are_not_stored_and_a_command_is_passed_on(orchestrator):
    @tool
    @compensable(compensate=lambda: None, record=lambda: None)
    def seat(
        row: int,
        state: Annotated[dict[str, Any], InjectedState],
        id: Annotated[str, InjectedToolCallId],
        config: RunnableConfig,
        callbacks: Callbacks = None,
    ) -> Command:
        """Book a seat."""
        text = f"{len(state['messages'])} {config['configurable']['thread_id']}"
        return Command(update={"messages": [ToolMessage(text, tool_call_id=id)]})

    model = scripted([call("seat", row=7)])
    with orchestrator.scope() as scope:
        watch(agent_with(model, [seat])).invoke(PROMPT, THREAD)

    assert (told(model), scope.report.steps["seat"].arguments) == ({"seat": "2 chat"}, {"row": 7})


def vendor_tools(world):
    def book(city: str) -> str:
        return world.create(city, current().key)

    async def abook(city: str) -> str:
        return book(city)

    class Subclass(BaseTool):
        name: str = "book"
        description: str = "Book."

        def _run(self, city: str, run_manager: CallbackManagerForToolRun | None = None) -> str:
            assert run_manager is not None
            return book(city)

    class AsyncSubclass(Subclass):
        async def _arun(self, city: str, run_manager=None) -> str:
            return self._run(city, run_manager)

    class Overriding(StructuredTool):
        def _run(self, city: str) -> str:
            return book(city)

    class WithState(BaseModel):
        city: str
        state: Annotated[dict[str, Any], InjectedState]

    def book_with_state(city, state, callbacks=None):
        assert state["messages"]
        return book(city)

    return {
        "subclass": Subclass(),
        "subclass with _arun": AsyncSubclass(),
        "two functions": StructuredTool.from_function(book, abook, description="Book."),
        "overriding": Overriding.from_function(lambda city: "", name="book", description="Book."),
        "injected by schema": StructuredTool.from_function(
            book_with_state, None, "book", "Book.", args_schema=WithState
        ),
        "single input": Tool("book", book, "Book."),
    }


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("kind", vendor_tools(None))
def test_protect_takes_every_kind_of_tool_and_another_worker_can_undo_it(travel, orchestrator, kind, asynchronous):
    original = vendor_tools(travel.world)[kind]
    tools = protect([original], {"book": {"compensate": lambda city: travel.world.remove(f"{city}-1", "")}})
    agent = watch(agent_with(scripted([call("book", city="osaka")]), tools))

    with orchestrator.scope("trip"):
        asyncio.run(agent.ainvoke(PROMPT, THREAD)) if asynchronous else agent.invoke(PROMPT, THREAD)
    with Orchestrator(travel.ledger, tools=tools) as worker:
        worker.undo("trip", by="support")
        (report,) = worker.recover()

    assert (travel.world.effects, report.steps["book"].arguments) == ("+osaka -osaka", {"city": "osaka"})
    assert tools[0].args == original.args


def test_a_middleware_that_retries_a_waiting_call_asks_for_one_approval(travel, orchestrator):
    retry = ToolRetryMiddleware(initial_delay=0)
    agent = watch(agent_with(scripted([call("mail")]), travel.tools, inner=[retry]))

    with orchestrator.scope("trip"):
        paused = agent.invoke(PROMPT, THREAD)
    assert len(orchestrator.approvals()) == 1
    with orchestrator.scope("trip") as scope:
        agent.invoke(approval_of(paused), THREAD)

    assert (travel.world.effects, scope.report.status) == ("+mail", "completed")


@pytest.mark.parametrize("defer", [False, True])
def test_a_tool_with_an_artifact_can_be_replayed_or_queued(orchestrator, defer):
    made = []

    @tool(response_format="content_and_artifact")
    @compensable(compensate=made.clear, defer=defer)
    def draw():
        """Draw a chart."""
        made.append("chart")
        return "drawn", {"points": 3}

    turn = scripted([call("draw")]).invoke("Draw.")
    with orchestrator.scope():
        for _ in range(2):
            graph = StateGraph(MessagesState).add_node("tools", tool_node([draw])).add_edge(START, "tools")
            result = watch(graph.compile()).invoke({"messages": [turn]})

    (reply,) = (each for each in result["messages"] if isinstance(each, ToolMessage))
    assert (made, reply.artifact) == (["chart"], None if defer else {"points": 3})
    assert ("is queued" if defer else "drawn") in reply.content
