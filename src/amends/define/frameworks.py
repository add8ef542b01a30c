"""The agent frameworks' pauses, contexts and tool classes, known by name so that no framework is imported."""

from functools import lru_cache
from typing import Any, get_args, get_origin

from amends.errors import Paused

# Each class is given as its top-level package and its name.
_PAUSES = {("langgraph", "GraphBubbleUp"), ("pydantic_ai", "ApprovalRequired"), ("pydantic_ai", "CallDeferred")}
_HANDOFFS = {("langgraph", "ParentCommand")}  # It travels like a pause, but the call is never made again.
_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("langchain_core", "BaseCallbackManager"),
    ("langchain_core", "BaseRunManager"),
    ("langchain_core", "InjectedToolArg"),
    ("langchain_core", "RunnableConfig"),
    ("langchain_core", "_DirectlyInjectedToolArg"),
    ("mcp", "Context"),
    ("pydantic_ai", "RunContext"),
}
# These are the attributes in which each framework's tool object keeps its function.
_TOOLS = {
    ("agents", "FunctionTool"): ("__wrapped__",),
    ("langchain_core", "BaseTool"): ("func", "coroutine", "_run", "_arun"),
    ("pydantic_ai", "Tool"): ("function",),
}


def is_a(value: object, packages: str, names: str) -> bool:
    """Acts as `isinstance` for classes that may not be installed. `packages` and `names` are separated by spaces."""
    cls: type = type(value)
    return _derives_from(cls, packages, names)


@lru_cache(maxsize=4096)
def _derives_from(cls: type, packages: str, names: str) -> bool:
    return any(package in packages.split() and name in names.split() for package, name in class_names(cls))


@lru_cache(maxsize=256)
def class_names(cls: type) -> list[tuple[str, str]]:
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__]


def _is_one_of(kind: type, names: set[tuple[str, str]]) -> bool:
    return not names.isdisjoint(class_names(kind))


def is_pause(error: BaseException) -> bool:
    kind = type(error)
    return isinstance(error, Paused) or (_is_one_of(kind, _PAUSES) and not _is_one_of(kind, _HANDOFFS))


def function_of(tool: Any) -> Any:
    """Returns the decorated function inside a framework's tool object. Anything else is returned as it is."""
    return functions_of(tool)[0]


def functions_of(tool: Any) -> list[Any]:
    """Returns every decorated function inside a tool object, since one may hold a sync and an async form."""
    names = (name for kind, names in _TOOLS.items() if _is_one_of(type(tool), {kind}) for name in names)
    return [fn for name in names if hasattr(fn := getattr(tool, name, None), "__amends__")] or [tool]


def is_context(annotation: Any) -> bool:
    """Tells whether a framework fills a parameter of this type with its own state, which is never stored."""
    kind = get_origin(annotation) or annotation
    return _is_one_of(kind if isinstance(kind, type) else type(kind), _CONTEXTS) or any(
        map(is_context, get_args(annotation))
    )
