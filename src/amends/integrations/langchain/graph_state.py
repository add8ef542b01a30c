"""What a tool call reads from its graph and keeps there: its turn, the answers to its interrupts, and its reply."""

import uuid
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from amends.adapters import private_names
from amends.adapters.agents import CallId, ModelCall, digest

with private_names("langchain"):
    from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, CONFIG_KEY_SCRATCHPAD, NS_SEP
    from langgraph._internal._scratchpad import PregelScratchpad

    attrgetter("resume", "get_null_resume")(PregelScratchpad)

_CHANNEL = "amends:reply"


def identify(request: ToolCallRequest, messages_key: str) -> CallId:
    """Names a call's turn by the id of the model's message or, if there is none, by the graph's task."""
    call, state, config = request.tool_call, request.state, request.runtime.config
    messages = state.get(messages_key) if isinstance(state, Mapping) else getattr(state, messages_key, state)
    task = config["configurable"]["checkpoint_ns"]
    position, reply = 0, task
    for index in reversed(range(len(messages) if isinstance(messages, list) else 0)):
        if isinstance(message := messages[index], AIMessage):  # type: ignore[index]
            if same_id := [each for each in message.tool_calls if each["id"] == call["id"]]:
                position, reply = index, message.id or reply
            if same_id.count(call) > 1:  # equal calls with one id are told apart by their places in the message
                sent_as = config["metadata"]["langgraph_path"][1]  # a number, if each call has a task of its own
                places = (place for place, each in enumerate(same_id) if each is call)
                reply += f" {sent_as if isinstance(sent_as, int) else next(places, 0)}"
            break
    # A graph inside a tool has its parent's checkpointer in its config, even if it does not use it.
    resumable = NS_SEP not in task and config["configurable"].get(CONFIG_KEY_CHECKPOINTER) is not None
    agent = " ".join(filter(str.isdigit, task.split(NS_SEP)))  # LangGraph numbers the graphs that one task runs
    id = digest(call["id"] or "", call["name"], call["args"])
    return ModelCall.identify(id, position, reply, resumable=resumable, agent=agent)


def resume_values(config: RunnableConfig) -> list[Any]:
    """Returns the answers that the task holds. `interrupt` cannot say whether it has one without pausing."""
    scratchpad = config["configurable"][CONFIG_KEY_SCRATCHPAD]
    return [value for value in (*scratchpad.resume, scratchpad.get_null_resume(False)) if value is not None]


class SavedReply:
    """A finished call's reply, kept with the graph's checkpoint.

    When one call of a `ToolNode` pauses, LangGraph drops the replies of the others and runs them again. The ledger
    may hold only a part of such a reply, whereas the checkpointer would have stored all of it.
    """

    def __init__(self, saver: BaseCheckpointSaver[Any], config: RunnableConfig, task_id: str) -> None:
        self._saver, self._config, self._task_id = saver, config, task_id

    @classmethod
    def of(cls, request: ToolCallRequest, call: CallId) -> "SavedReply | None":
        """Returns None for a graph with no checkpointer, which cannot be resumed."""
        saver, info = (
            request.runtime.config["configurable"].get(CONFIG_KEY_CHECKPOINTER),
            request.runtime.execution_info,
        )
        if saver is None or info is None:
            return None
        graph = info.checkpoint_ns.rpartition(NS_SEP)[0]
        where = {"thread_id": info.thread_id, "checkpoint_ns": graph, "checkpoint_id": info.checkpoint_id}
        return cls(saver, {"configurable": where}, str(uuid.uuid5(uuid.NAMESPACE_OID, call.text())))

    def put(self, reply: Any) -> None:
        self._saver.put_writes(self._config, [(_CHANNEL, reply)], self._task_id)

    async def aput(self, reply: Any) -> None:
        await self._saver.aput_writes(self._config, [(_CHANNEL, reply)], self._task_id)

    def get(self) -> Any:
        return self._find(self._saver.get_tuple(self._config))

    async def aget(self) -> Any:
        return self._find(await self._saver.aget_tuple(self._config))

    def _find(self, checkpoint: CheckpointTuple | None) -> Any:
        writes = (checkpoint and checkpoint.pending_writes) or ()
        return next((value for task_id, _, value in writes if task_id == self._task_id), None)
