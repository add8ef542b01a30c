"""The default target of a call: what it is taken to act on when its step has no `target` hook."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from amends.core.values import TAG, is_withheld
from amends.definition.arguments import Arguments, kind_of
from amends.definition.contents import comparable
from amends.definition.tool import Tool
from amends.definition.values import Unstorable


def default_target(tool: Tool, arguments: Mapping[str, Any]) -> str:
    """Returns a digest of the tool and of the stored arguments that name its target."""
    snapshot = tool.action.hooks.get("snapshot")
    ordered = {
        name: _with_default(tool, name, arguments[name]) for name in (*tool.parameters, *arguments) if name in arguments
    }
    if snapshot is not None and not snapshot.takes_any_keyword:
        named = [_comparable(tool, name, stored) for name, stored in ordered.items() if name in snapshot.defaults]
    else:
        named = _through_first_text(tool, ordered)
    return "#" + hashlib.sha256(json.dumps([_namespace(tool), named], sort_keys=True).encode()).hexdigest()[:32]


def _with_default(tool: Tool, name: str, stored: Any) -> Any:
    """A call has the same target whether or not it spells out a default."""
    if name in tool.default_digests and kind_of(stored) == "default" and name not in tool.unrecorded:
        with suppress(Unstorable):
            return tool.codec(name).store(tool.parameters[name])
    return stored


def _comparable(tool: Tool, name: str, stored: Any) -> Any:
    try:
        return stored if is_withheld(stored) else tool.codec(name).comparable(stored)
    except Unstorable:  # It does not fit today's type, which is no reason to refuse the call here.
        return stored


def _through_first_text(tool: Tool, arguments: Mapping[str, Any]) -> list[Any]:
    """Returns the leading arguments in their comparable forms, or the leading parts of a lone model or mapping."""
    leading = []
    for name, stored in arguments.items():
        value = _unwrapped(stored)
        if type(value) is dict and (parts := _parts(value)) and _is_alone(tool, arguments):
            for key, part in parts.items():
                leading.append([key, comparable(part)])
                if type(part) is str:
                    return leading
        leading.append(_comparable(tool, name, stored))
        if type(value) is str:
            break
    return leading


def _unwrapped(stored: Any) -> Any:
    while type(stored) is dict and stored.get(TAG) in ("verbatim", "root"):
        stored = stored["value"]
    return stored


def _parts(stored: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the fields of a model or a dataclass, or the items of a mapping."""
    if TAG not in stored:
        return stored
    inner = stored.get("value")
    if type(inner) is not dict:
        return None
    return inner if "keys" in stored else _parts(inner)


def _is_alone(tool: Tool, arguments: Mapping[str, Any]) -> bool:
    is_default = Arguments(tool, "").is_default
    return sum(not (is_withheld(stored) or is_default(name, stored)) for name, stored in arguments.items()) == 1


def _namespace(tool: Tool) -> str:
    """Names the tool. Steps of a saga that run the same plain function count as one tool."""
    if "/" not in tool.name or tool.wrapper is not None:
        return tool.name
    function = tool.action.function.fn
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{name}:{function.__code__.co_firstlineno}" if name.endswith("<lambda>") else name
