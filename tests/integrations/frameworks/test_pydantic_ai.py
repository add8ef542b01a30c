"""What is particular to Pydantic AI."""

import asyncio
from dataclasses import replace

import pytest

pytest.importorskip("pydantic_ai", reason="needs the pydantic-ai extra")

import pydantic_ai
from pydantic_ai import CallDeferred, FunctionToolset, ModelRetry, RunContext, Tool, ToolApproved, ToolDenied
from pydantic_ai.capabilities import HandleDeferredToolCalls

from amends import DefinitionError, SagaFailed, compensable, current
from amends.integrations.pydantic_ai import protect
from frameworks.rig import call
from frameworks.with_pydantic_ai import PROMPT, agent_with, scripted, scripted_from, told
from support.world import raising

TRIP = [call("flight")], [call("mail")]


@pytest.fixture
def send(orchestrator):
    def send(agent, paused=None, atomic=True, **results):
        request = {"user_prompt": PROMPT}
        if paused:
            answers = paused.output.build_results(**results)
            request = {"message_history": paused.all_messages(), "deferred_tool_results": answers}
        with orchestrator.scope("trip", atomic=atomic):
            return asyncio.run(agent.run(**request))

    return send


def answering(answer):
    def handle(ctx, requests):
        (id,) = (each.tool_call_id for each in requests.approvals)
        return requests.build_results(approvals={id: answer}, answered_by={id: "support"})

    return HandleDeferredToolCalls(handle)


def test_a_handlers_grant_is_recorded(travel, send, orchestrator):
    send(agent_with(scripted(*TRIP), travel.tools, answering(True)))

    report = orchestrator.report("trip")
    assert (travel.world.effects, report.status) == ("+flight +mail", "completed")
    assert report.steps["mail"].approver == "support"


def test_a_handlers_denial_is_recorded(travel, send, orchestrator):
    with pytest.raises(SagaFailed):
        send(agent_with(scripted(*TRIP), travel.tools, answering(ToolDenied("no"))))

    assert travel.world.effects == "+flight -flight"
    assert orchestrator.report("trip").steps["mail"].message == "rejected by support: no"


@pytest.mark.parametrize("inline", [False, True])
def test_edited_arguments_reject_the_call_and_ask_again(travel, send, orchestrator, inline):
    edit = ToolApproved(override_args={"item": "edited"})
    model = scripted([call("payment", item="original")])
    agent = agent_with(model, travel.tools, *([answering(edit)] if inline else []))

    paused = send(agent, atomic=False)
    if not inline:
        send(agent, paused, atomic=False, approvals={"payment": edit})

    assert travel.world.calls == []
    assert [approval.arguments for approval in orchestrator.approvals()] == [{"item": "edited"}]
    assert orchestrator.report("trip").failed == ["payment"]


def test_a_pause_carries_the_approval(travel, send, orchestrator):
    paused = send(agent_with(scripted(*TRIP), travel.tools))

    (approval,) = orchestrator.approvals()
    assert paused.output.metadata["mail"] == {"approval": approval.id, "description": str(approval)}


@pytest.mark.parametrize("grant", [True, False])
def test_a_decorated_tool_may_pause_by_itself(travel, send, orchestrator, grant):
    @compensable(compensate=travel.world.undo("seat"))
    def seat(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        return travel.world.create("seat", current().key)

    agent = agent_with(scripted([call("seat")]), [seat])

    send(agent, send(agent, atomic=False), atomic=False, approvals={"seat": grant})

    report = orchestrator.report("trip")
    assert (travel.world.effects, report.failed) == (("+seat", []) if grant else ("", ["seat"]))
    assert report.status == "completed"


def test_an_external_call_leaves_the_run_waiting(travel, send, orchestrator):
    def ask() -> str:
        raise CallDeferred

    agent = agent_with(scripted([call("flight"), call("ask")]), [*travel.tools, ask])

    paused = send(agent)
    assert orchestrator.report("trip").status == "waiting"

    send(agent, paused, calls={"ask": "window"})
    assert (travel.world.effects, orchestrator.report("trip").status) == ("+flight", "completed")


@pytest.mark.parametrize("way", ["iter", "events", "stream_sync"])
def test_every_way_to_run_sees_pauses_and_denials(travel, orchestrator, way):
    agent = agent_with(scripted([call("flight")], [call("hotel")], [call("mail")]), [])
    tools = [FunctionToolset([travel.tools[0], Tool(travel.tools[1], requires_approval=True), travel.tools[-1]])]

    async def iterate(**request):
        async with agent.iter(**request) as run:
            async for _ in run:
                pass
        return run.result.output, run.result.all_messages()

    async def events(**request):
        async with agent.run_stream_events(**request) as stream:
            result = [event async for event in stream][-1].result
        return result.output, result.all_messages()

    def run(**request):
        with orchestrator.scope("trip"):
            if way != "stream_sync":
                return asyncio.run({"iter": iterate, "events": events}[way](toolsets=tools, **request))
            with agent.run_stream_sync(toolsets=tools, **request) as result:
                return result.get_output(), result.all_messages()

    requests, history = run(user_prompt=PROMPT)
    assert orchestrator.report("trip").status == "waiting"
    requests, history = run(message_history=history, deferred_tool_results=requests.build_results(approve_all=True))

    with pytest.raises(SagaFailed):
        run(message_history=history, deferred_tool_results=requests.build_results(approvals={"mail": False}))
    assert travel.world.effects == "+flight +hotel -hotel -flight"


@pytest.mark.parametrize(("options", "words"), [({}, "unknown"), ({"fails_on": ModelRetry}, "use a real date")])
def test_model_retry_proves_nothing_unless_the_tool_says_so(travel, send, options, words):
    travel.world.script("flight", raising(lambda: ModelRetry("use a real date")))
    model = scripted([call("flight")])

    with pytest.raises(SagaFailed) as failure:
        send(agent_with(model, [travel.tool("flight", **options)]))

    assert words in told(model)["flight"]
    assert failure.value.report.status == ("compensated" if options else "needs_attention")


def test_a_tool_that_the_framework_times_out_is_not_repeated(travel, send):
    travel.world.asynchronous = True
    travel.world.hold("hotel")
    model = scripted([call("hotel")], [call("hotel", "again")])

    with pytest.raises(SagaFailed):
        send(agent_with(model, [Tool(travel.tool("hotel"), timeout=3)]))

    assert travel.world.calls == ["hotel"]
    assert "unknown" in told(model)["again"]


def test_protect_takes_a_tool_that_has_only_a_schema(travel, send, orchestrator):
    def book(ctx, **arguments):
        return travel.world.create(arguments["city"], current().key)

    original = Tool.from_schema(book, "book", "Book.", {"type": "object"}, takes_ctx=True)
    tools = protect([original], {"book": {"compensate": lambda city: travel.world.remove(f"{city}-1", "")}})

    send(agent_with(scripted([call("book", city="osaka")]), tools))
    orchestrator.undo("trip", by="support")
    orchestrator.recover()

    assert travel.world.effects == "+osaka -osaka"


def test_protect_refuses_a_toolset():
    with pytest.raises(DefinitionError, match=r"toolset\.tools\.values"):
        protect(FunctionToolset())


def test_a_model_that_asks_again_after_the_frameworks_timeout_gets_the_first_calls_result(travel, orchestrator):
    gate = travel.world.hold("flight")
    limits = iter([0.5])

    def turns():
        yield [call("flight")]
        gate.open()
        yield [call("flight", "again")]

    async def limit(ctx, definition):
        return replace(definition, timeout=next(limits, None))

    model = scripted_from(turns())
    with orchestrator.scope() as scope:
        asyncio.run(agent_with(model, [Tool(travel.tools[0], prepare=limit)]).run(PROMPT))

    assert (travel.world.effects, scope.report.status) == ("+flight", "completed")
    assert "is unknown" in told(model)["flight"] and told(model)["again"] == "flight-1"
