import asyncio

from agents import Agent, FunctionTool, RunContextWrapper, RunState, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from amends.integrations import openai_agents as integration
from amends.integrations.openai_agents import Runner, protect
from frameworks.rig import Chat, Rig

set_tracing_disabled(True)
PROMPT = "Book the trip."


def scripted(*turns):
    def reply(turn):
        return [function_call(call.tool, call.arguments, call_id=call.id) for call in turn]

    steps = [each if isinstance(each, Exception) else reply(each) for each in turns]
    return ScriptedModel([*steps, [assistant_message("Done.")]])


def told(model):
    items = model.last_call.input if model.last_call else ()
    return {item["call_id"]: item["output"] for item in items if item.get("type") == "function_call_output"}


class FrameworkRig(Rig):
    integration = integration
    context_type = RunContextWrapper

    def run(self, tools, script, after, answers):
        agent, request = asyncio.run(self._prepare(tools, script, after, answers))
        return self._chat(agent, Runner.run_sync(agent, request, answered_by="support"))

    async def arun(self, tools, script, after, answers):
        agent, request = await self._prepare(tools, script, after, answers)
        if self.mode == "async":
            return self._chat(agent, await Runner.run(agent, request, answered_by="support"))
        result = Runner.run_streamed(agent, request, answered_by="support")
        async for _ in result.stream_events():
            pass
        return self._chat(agent, result)

    async def _prepare(self, tools, script, after, answers):
        tools = [each if isinstance(each, FunctionTool) else function_tool(each) for each in tools]
        plain = {each.name: None for each in tools if not hasattr(each.__wrapped__, "__amends__")}
        agent = Agent(name="travel", model=scripted(*script), tools=protect(tools, plain))
        if not after:
            return agent, PROMPT
        state = await RunState.from_string(agent, after.saved)
        for item in state.get_interruptions():
            if (verdict := answers.get(item.call_id)) is None:
                continue
            if verdict.approved:
                state.approve(item)
            else:
                state.reject(item, rejection_message=verdict.note)
        return agent, state

    def _chat(self, agent, result):
        paused = [item.call_id for item in result.interruptions]
        return Chat(told(agent.model), paused, result.to_state().to_string() if paused else None)

    def tool(self, function):
        return function_tool(function)

    def schema(self, tool):
        return tool.name, tool.description, tool.params_json_schema, tool.strict_json_schema

    def pausing_tool(self):
        @function_tool(needs_approval=True)
        def confirm() -> str:
            return "approve"

        return confirm

    def reads(self, message):
        model = scripted()
        asyncio.run(Runner.run(Agent(name="travel", model=model), [message]))
        return model.last_call.input[0]["content"]
