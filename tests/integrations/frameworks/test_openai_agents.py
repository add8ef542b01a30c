"""What is particular to the OpenAI Agents SDK."""

import asyncio
import json

import pytest

pytest.importorskip("agents", reason="needs the openai-agents extra")

import agents
from agents import Agent, FunctionTool, WebSearchTool, function_tool, tool_namespace
from agents.testing import ScriptedModel, assistant_message, function_call

from amends import DefinitionError, Failed, Orchestrator, SagaFailed, compensable, current
from amends.integrations.openai_agents import Runner, protect
from frameworks.rig import call
from frameworks.with_openai_agents import PROMPT, scripted, told
from support.world import LOST_REPLY, REFUSED


def agent_with(model, tools, options=None, **more):
    tools = [function_tool(each) if callable(each) else each for each in tools]
    return Agent(name="travel", model=model, tools=protect(tools, options), **more)


@pytest.fixture
def send(orchestrator):
    def send(agent, request=PROMPT):
        with orchestrator.scope("trip"):
            return asyncio.run(Runner.run(agent, request))

    return send


def approved(result, **options):
    state = result.to_state()
    for item in result.interruptions:
        state.approve(item, **options)
    return state


@pytest.mark.parametrize("name", ["flight", "mail"])
def test_the_sdks_own_runner_is_refused_before_any_effect(travel, orchestrator, name):
    with pytest.raises(Exception, match="Import Runner from amends"), orchestrator.scope():
        asyncio.run(agents.Runner.run(agent_with(scripted([call(name)]), travel.tools), PROMPT))

    assert travel.world.calls == []


def test_always_approve_covers_one_call(travel, send, orchestrator):
    agent = agent_with(scripted([call("payment")], [call("payment", "more", item="more")]), travel.tools)

    send(agent, approved(send(agent), always_approve=True))

    assert (travel.world.effects, orchestrator.report("trip").status) == ("+payment", "waiting")
    assert "a person must approve it first" in told(agent.model)["more"]


@pytest.mark.parametrize("ours", [False, True])
def test_a_tools_own_needs_approval_still_holds_and_one_answer_serves_both(travel, send, orchestrator, ours):
    async def large(context, arguments, call_id):
        return arguments["item"] == "large"

    tool = function_tool(travel.tool("payment", approval=lambda item: ours and item == "large"), needs_approval=large)
    agent = agent_with(scripted(*([call("payment", item, item=item)] for item in ("small", "large"))), [tool])

    paused = send(agent)
    assert (travel.world.effects, orchestrator.report("trip").status) == ("+payment", "waiting")

    send(agent, approved(paused))
    assert (travel.world.effects, orchestrator.report("trip").status) == ("+payment +payment", "completed")


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize("atomic", [False, True])
def test_a_call_that_only_the_sdk_asks_about_is_not_made_unless_it_is_approved(travel, atomic, defer):
    tool = function_tool(travel.tool("payment", defer=defer), needs_approval=True)
    agent = agent_with(scripted([call("payment")]), [tool])

    with Orchestrator(travel.ledger, policy=lambda proposal: None) as orchestrator:
        with orchestrator.scope("trip", atomic=atomic):
            paused = asyncio.run(Runner.run(agent, PROMPT))
        orchestrator.recover()
        state = paused.to_state()
        state.reject(paused.interruptions[0])
        with orchestrator.scope("trip", atomic=atomic) as scope:
            asyncio.run(Runner.run(agent, state))

    assert (travel.world.calls, scope.report.status) == ([], "completed")


def test_a_grant_in_the_ledger_does_not_answer_the_tools_own_needs_approval(travel, send, orchestrator):
    agent = agent_with(scripted([call("mail")]), [function_tool(travel.tools[-1], needs_approval=True)])
    paused = send(agent)
    orchestrator.approve(orchestrator.approvals()[0].id, by="support")

    assert send(agent, paused.to_state()).interruptions
    assert travel.world.calls == []


@pytest.mark.parametrize("grant", [True, False])
def test_an_agent_used_as_a_tool_pauses_the_outer_one(travel, send, orchestrator, grant):
    inner = agent_with(scripted([call("flight")], [call("mail")]), travel.tools).as_tool("clerk", "Books.")
    outer = agent_with(scripted([call("clerk", input="Book.")]), [inner], {"clerk": None})
    paused = send(outer)
    state = paused.to_state()
    (state.approve if grant else state.reject)(paused.interruptions[0])

    if grant:
        send(outer, state)
    else:
        with pytest.raises(SagaFailed):
            send(outer, state)

    assert travel.world.effects == ("+flight +mail" if grant else "+flight -flight")


def test_an_agent_that_was_handed_off_to_pauses_too(travel, send):
    clerk = agent_with(scripted([call("mail")]), travel.tools)
    desk = Agent(name="desk", model=scripted([call("transfer_to_travel")]), handoffs=[clerk])

    send(desk, approved(send(desk)))

    assert travel.world.effects == "+mail"


def test_a_namespaced_tool_pauses_and_is_answered(travel, send):
    tools = tool_namespace(name="post", description="Mail.", tools=[function_tool(travel.plain("mail"))])
    model = ScriptedModel([[function_call("mail", {}, call_id="a", namespace="post")], [assistant_message("Done.")]])
    agent = agent_with(model, tools, {"post.mail": {"compensability": "irreversible"}})

    send(agent, approved(send(agent)))

    assert travel.world.effects == "+mail"


def test_a_failure_function_keeps_its_words_for_a_failure_but_hides_no_doubt(travel, send):
    travel.world.script("flight", REFUSED)
    travel.world.script("hotel", LOST_REPLY)
    tools = [function_tool(each, failure_error_function=lambda context, error: "Oops.") for each in travel.tools]
    agent = agent_with(scripted([call("flight"), call("hotel")]), tools)

    with pytest.raises(SagaFailed):
        send(agent)

    assert told(agent.model)["flight"] == "Oops."
    assert "unknown" in told(agent.model)["hotel"]


@pytest.mark.parametrize(("name", "arguments"), [("flight", "{"), ("flight", '{"item": []}'), ("mail", '{"item": []}')])
def test_bad_arguments_are_no_step_and_no_pause(travel, send, orchestrator, name, arguments):
    model = ScriptedModel([[function_call(name, arguments, call_id="a")], [assistant_message("Done.")]])

    assert send(agent_with(model, travel.tools)).final_output == "Done."
    assert orchestrator.report("trip").steps == {}


def test_a_stream_that_outlives_its_scope_has_no_effect(travel, orchestrator):
    agent = agent_with(scripted([call("flight")]), travel.tools)

    async def stream():
        with orchestrator.scope():
            result = Runner.run_streamed(agent, PROMPT)
        return [event async for event in result.stream_events()]

    asyncio.run(stream())

    assert travel.world.calls == []
    assert "has ended" in told(agent.model)["flight"]


@pytest.mark.parametrize("strict", [False, True])
def test_protect_takes_a_tool_that_has_only_a_schema(travel, send, strict):
    async def invoke(context, arguments):
        if (city := json.loads(arguments)["city"]) == "atlantis":
            raise Failed("no such city")
        return travel.world.create(city, current().key)

    schema = {"type": "object", "properties": {"city": {"type": "string"}, "note": {"type": "string"}}}
    original = FunctionTool("book", "Book.", {**schema, "required": ["city"]}, invoke, strict_json_schema=strict)
    options = {"book": {"compensate": lambda city: travel.world.remove(f"{city}-1", "")}}
    turns = ([call("book", city, city=city, note="")] for city in ("osaka", "atlantis"))
    agent = agent_with(scripted(*turns), [original], options)

    with pytest.raises(SagaFailed):
        send(agent)

    assert travel.world.effects == "+osaka -osaka"
    assert "no such city" in told(agent.model)["atlantis"]
    assert agent.tools[0].params_json_schema == original.params_json_schema
    Orchestrator(travel.ledger, tools=agent.tools).close()


def test_protect_sees_the_failure_of_a_callable_object_which_the_sdk_would_swallow(travel, send):
    class Hotel:
        async def __call__(self, city: str) -> str:
            raise Failed("sold out")

    tools = [travel.tool("flight"), function_tool(Hotel(), name_override="hotel")]
    model = scripted([call("flight")], [call("hotel", city="Osaka")])

    with pytest.raises(SagaFailed):
        send(agent_with(model, tools, {"hotel": {"compensate": travel.world.undo("hotel")}}))

    assert travel.world.effects == "+flight -flight"


def test_protect_passes_a_hosted_tool_on_only_if_it_is_listed_with_none():
    search = WebSearchTool()

    assert protect([search], {"web_search": None}) == [search]
    with pytest.raises(DefinitionError, match="how to undo web_search"):
        protect([search])
    with pytest.raises(DefinitionError, match="cannot be recorded"):
        protect([search], {"web_search": {"compensability": "read_only"}})


def test_protect_refuses_a_bare_function(travel):
    with pytest.raises(DefinitionError, match="wrap it in function_tool"):
        protect(travel.tools)


def test_the_sdks_timeout_is_told_as_unknown(send):
    @function_tool(timeout=0.5)
    @compensable(compensate=lambda: None)
    async def flight() -> None:
        await asyncio.Event().wait()

    agent = agent_with(scripted([call("flight")]), [flight])
    with pytest.raises(SagaFailed):
        send(agent)

    assert "is unknown" in told(agent.model)["flight"]


@agents.tool_input_guardrail
def no_mail(data):
    return agents.ToolGuardrailFunctionOutput.reject_content("no mail today")


@pytest.mark.parametrize("inline", [False, True])
def test_an_approved_call_that_a_guardrail_stops_is_never_made(travel, inline):
    agent = agent_with(scripted([call("mail")]), [function_tool(travel.tools[-1], tool_input_guardrails=[no_mail])])

    with Orchestrator(travel.ledger, approver=lambda approval: inline or None) as orchestrator:
        with orchestrator.scope(atomic=False) as scope:
            result = asyncio.run(Runner.run(agent, PROMPT))
            if not inline:
                asyncio.run(Runner.run(agent, approved(result)))
        orchestrator.recover()

    assert (travel.world.effects, scope.report.status, scope.report.failed) == ("", "completed", ["mail"])


def test_a_call_that_a_guardrail_stops_before_its_approval_waits_for_nobody(travel, orchestrator):
    agent = agent_with(scripted([call("mail")]), [function_tool(travel.tools[-1], tool_input_guardrails=[no_mail])])
    config = agents.RunConfig(tool_execution=agents.ToolExecutionConfig(pre_approval_tool_input_guardrails=True))

    with orchestrator.scope(atomic=False) as scope:
        asyncio.run(Runner.run(agent, PROMPT, run_config=config))

    assert (travel.world.effects, scope.report.status, scope.report.failed) == ("", "completed", ["mail"])
