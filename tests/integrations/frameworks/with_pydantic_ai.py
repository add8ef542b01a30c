import json

import pydantic_ai
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RetryPromptPart,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDenied,
    ToolReturnPart,
)
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from amends.integrations import pydantic_ai as integration
from frameworks.rig import Chat, Rig

pydantic_ai.BANNER_ENABLED = False  # showing it starts a check for new versions
PROMPT = "Book the trip."


def scripted(*turns):
    return scripted_from(iter(turns))


def scripted_from(remaining):
    def next_turn(messages):
        model.read = [part for message in messages for part in message.parts]
        if isinstance(turn := next(remaining, ()), Exception):
            raise turn
        return turn

    async def reply(messages, info):
        calls = [ToolCallPart(call.tool, call.arguments, call.id) for call in next_turn(messages)]
        return ModelResponse(calls or [TextPart("Done.")])

    async def stream(messages, info):
        calls = [DeltaToolCall(c.tool, json.dumps(c.arguments), tool_call_id=c.id) for c in next_turn(messages)]
        yield dict(enumerate(calls)) or "Done."

    model = FunctionModel(reply, stream_function=stream)
    model.read = []
    return model


def told(model):
    replies = (part for part in model.read if isinstance(part, ToolReturnPart | RetryPromptPart))
    return {part.tool_call_id: str(part.content) for part in replies}


def agent_with(model, tools, *capabilities):
    capabilities = [integration.AmendsCapability(), *capabilities]
    return Agent(model, tools=tools, output_type=[str, DeferredToolRequests], capabilities=capabilities)


class FrameworkRig(Rig):
    integration = integration
    context_type = RunContext

    def run(self, tools, script, after, answers):
        agent = agent_with(scripted(*script), tools)
        result = agent.run_sync(**self._request(after, answers))
        return self._chat(agent, result, result.output)

    async def arun(self, tools, script, after, answers):
        agent = agent_with(scripted(*script), tools)
        if self.mode == "async":
            result = await agent.run(**self._request(after, answers))
            return self._chat(agent, result, result.output)
        async with agent.run_stream(**self._request(after, answers)) as result:
            return self._chat(agent, result, await result.get_output())

    def _request(self, after, answers):
        if not after:
            return {"user_prompt": PROMPT}
        results = DeferredToolResults(answered_by=dict.fromkeys(answers, "support"))
        for id in after.paused:  # it resumes only with an answer to each
            verdict = answers.get(id)
            results.approvals[id] = True if verdict is None or verdict.approved else ToolDenied(verdict.note)
        return {
            "message_history": ModelMessagesTypeAdapter.validate_json(after.saved),
            "deferred_tool_results": results,
        }

    def _chat(self, agent, result, output):
        paused = [call.tool_call_id for call in output.approvals] if isinstance(output, DeferredToolRequests) else []
        return Chat(told(agent.model), paused, result.all_messages_json())

    def tool(self, function):
        return Tool(function)

    def schema(self, tool):
        return tool.tool_def

    def pausing_tool(self):
        def confirm() -> str:
            return "approve"

        return Tool(confirm, requires_approval=True)

    def reads(self, message):
        model = scripted()
        Agent(model).run_sync("And now?", message_history=[message])
        return model.read[0].content
