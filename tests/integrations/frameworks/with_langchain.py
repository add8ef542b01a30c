import copy
import pickle
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import BaseTool, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolRuntime, tools_condition
from langgraph.types import Command, interrupt

from amends.integrations import langchain as integration
from frameworks.rig import Chat, Rig

THREAD = {"configurable": {"thread_id": "chat"}}
PROMPT = {"messages": [("user", "Book the trip.")]}


class Model(FakeMessagesListChatModel):
    responses: list[Any]
    read: list[Any] = []  # noqa: RUF012

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        self.read[:] = messages
        if isinstance(self.responses[self.i], Exception):
            raise self.responses[self.i]
        return super()._generate(messages, *args, **options)


def scripted(*turns):
    def reply(turn):
        return AIMessage("", tool_calls=[{"name": call.tool, "args": call.arguments, "id": call.id} for call in turn])

    return Model(
        responses=[*(each if isinstance(each, Exception) else reply(each) for each in turns), AIMessage("Done.")]
    )


def by_hand(model, node):
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", node)
    return graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")


def told(model):
    return {message.tool_call_id: message.text for message in model.read if isinstance(message, ToolMessage)}


def answer(pause, verdict):
    kind = "approve" if verdict.approved else "reject"
    return {"approval": pause.value.get("approval"), "type": kind, "by": "support", "message": verdict.note}


class FrameworkRig(Rig):
    integration = integration
    context_type = ToolRuntime

    def run(self, tools, script, after, answers):
        agent, model, request = self._prepare(tools, script, after, answers)
        return self._chat(agent, model, agent.invoke(request, THREAD).get("__interrupt__", ()))

    async def arun(self, tools, script, after, answers):
        agent, model, request = self._prepare(tools, script, after, answers)
        if self.mode == "async":
            return self._chat(agent, model, (await agent.ainvoke(request, THREAD)).get("__interrupt__", ()))
        updates = [update async for update in agent.astream(request, THREAD, stream_mode="updates")]
        return self._chat(agent, model, [pause for update in updates for pause in update.get("__interrupt__", ())])

    def _prepare(self, tools, script, after, answers):
        model, saver, request = scripted(*script), InMemorySaver(), PROMPT
        tools = [each if isinstance(each, BaseTool) else tool(each) for each in tools]
        if after:
            pauses, storage, writes, blobs = pickle.loads(after.saved)
            for thread, namespaces in storage.items():
                saver.storage[thread].update(namespaces)
            saver.writes.update(writes)
            saver.blobs.update(blobs)
            given = {
                pause.id: answer(pause, answers[pause.value["tool_call_id"]])
                for pause in pauses
                if pause.value["tool_call_id"] in answers
            }
            request = Command(resume=given) if given else None
        if self.framework == "langchain":
            graph = create_agent(model, tools, middleware=[integration.AmendsMiddleware()], checkpointer=saver)
        else:
            graph = by_hand(model, integration.tool_node(tools)).compile(saver)
        return integration.watch(graph), model, request

    def _chat(self, agent, model, pauses):
        saver = agent.checkpointer
        storage = {thread: dict(namespaces) for thread, namespaces in saver.storage.items()}
        saved = pickle.dumps((list(pauses), storage, dict(saver.writes), dict(saver.blobs)))
        return Chat(told(model), [pause.value["tool_call_id"] for pause in pauses], saved)

    def tool(self, function):
        return tool(function)

    def schema(self, tool):
        return copy.deepcopy(convert_to_openai_tool(tool))

    def pausing_tool(self):
        @tool
        def confirm(runtime: ToolRuntime) -> str:
            """Ask."""
            return interrupt({"tool_call_id": runtime.tool_call_id})["type"]

        return confirm

    def reads(self, message):
        model = scripted()
        create_agent(model).invoke({"messages": [message]})
        return model.read[0].text
