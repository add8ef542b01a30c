"""Other libraries' classes that mean something to us, known by name so that none is imported."""

from typing import Any, get_args, get_origin

from amends.errors import Paused

# (top-level package, class name)
_PAUSES = {("langgraph", "GraphBubbleUp"), ("pydantic_ai", "ApprovalRequired"), ("pydantic_ai", "CallDeferred")}
_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("langchain_core", "BaseCallbackManager"),
    ("langchain_core", "InjectedToolArg"),
    ("langchain_core", "RunnableConfig"),
    ("langchain_core", "_DirectlyInjectedToolArg"),
    ("mcp", "Context"),
    ("pydantic_ai", "RunContext"),
}


def _is_one_of(kind: type, names: set[tuple[str, str]]) -> bool:
    return any((base.__module__.partition(".")[0], base.__name__) in names for base in kind.__mro__)


def is_pause(error: BaseException) -> bool:
    return isinstance(error, Paused) or _is_one_of(type(error), _PAUSES)


def is_context(annotation: Any) -> bool:
    """True of a parameter that a framework fills with its own state, which is never stored."""
    kind = get_origin(annotation) or annotation
    return _is_one_of(kind if isinstance(kind, type) else type(kind), _CONTEXTS) or any(
        map(is_context, get_args(annotation))
    )
