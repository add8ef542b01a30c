"""LangChain and LangGraph: `watch(create_agent(model, tools, middleware=[AmendsMiddleware()]))`."""

from collections.abc import Callable, Iterable
from typing import Any

from amends import Report
from amends.adapters import needs_extra
from amends.adapters.agents import Decorate, OptionsByName, advice, protect_each

with needs_extra("langchain"):
    import langchain.agents  # noqa: F401  (the modules below need it)
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.tools import Tool as SimpleTool
    from langchain_core.tools import tool as as_tool

from amends.integrations.langchain.middleware import AmendsMiddleware, ApprovalAnswer, tool_node, watch

__all__ = ["AmendsMiddleware", "ApprovalAnswer", "protect", "report_message", "tool_node", "watch"]


def protect(
    tools: Iterable[BaseTool | Callable[..., Any]], options_by_name: OptionsByName | None = None
) -> list[BaseTool]:
    """Returns copies of tools, as if decorated with the options listed. An unlisted tool is refused."""
    objects = (each if isinstance(each, BaseTool) else as_tool(each) for each in tools)
    return protect_each(((each.name, each) for each in objects), options_by_name, _decorated)


def report_message(report: Report) -> HumanMessage:
    """Add this to the conversation after a run has turned back, or the model believes that its bookings stand."""
    return HumanMessage(advice.report_for_conversation(report))


def _decorated(tool: BaseTool, decorate: Decorate) -> BaseTool:
    """Decorates whichever does the tool's work: its function, or the `_run` and `_arun` that a subclass defines."""
    hidden = getattr(tool.args_schema, "model_fields", {}).keys() - tool.args.keys()
    copied = tool.model_copy()
    for method, field in (("_run", "func"), ("_arun", "coroutine")):
        inherited = (getattr(kind, method) for kind in (BaseTool, StructuredTool, SimpleTool))
        name = field if getattr(type(tool), method) in inherited else method
        if function := getattr(tool, name, None):
            vars(copied)[name] = decorate(function, {"callbacks", "run_manager", *hidden} - tool.args.keys())
    return copied
