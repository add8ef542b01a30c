"""The callback handler that tells a scope when a graph pauses."""

from collections.abc import Hashable
from typing import Any
from uuid import UUID

from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent
from langgraph.errors import GraphInterrupt

from amends.adapters.agents import active_scope, suspend


class Watcher(GraphCallbackHandler):
    """Keeps the scope waiting from the time that a thread is interrupted until that thread is run again."""

    run_inline = raise_error = True
    # For a handler that listens to models but not to chat models, LangChain renders the whole conversation as text.
    ignore_llm = ignore_chat_model = ignore_agent = ignore_retriever = True

    def __init__(self) -> None:
        self._threads: dict[UUID | None, Hashable] = {}  # of each chain that is running

    def on_chain_start(self, *_: Any, run_id: UUID, metadata: dict[str, Any] | None = None, **__: Any) -> None:
        metadata = metadata or {}
        self._threads[run_id] = thread = ("langgraph", str(metadata.get("thread_id", run_id)))
        if "langgraph_node" not in metadata and (scope := active_scope()):
            scope.resume(thread)

    def on_chain_end(self, *_: Any, run_id: UUID, **__: Any) -> None:
        self._threads.pop(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        """Hears of an interrupt sooner than `on_interrupt`, which a subgraph or a dropped stream never reaches."""
        thread = self._threads.pop(run_id, run_id)
        if isinstance(error, GraphInterrupt):
            suspend(active_scope(), thread)

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        suspend(active_scope(), self._threads.get(event.run_id, event.checkpoint_id))
