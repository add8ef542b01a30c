"""The default target of a call: what it is taken to act on when its step has no `target` hook."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import BaseModel

from amends.core.values import is_withheld
from amends.definition.arguments import Arguments, kind_of
from amends.definition.contents import comparable
from amends.definition.encoding import encode
from amends.definition.tool import Tool
from amends.definition.values import Unstorable


def default_target(tool: Tool, arguments: Mapping[str, Any]) -> str:
    """Returns a digest of the tool and of the stored arguments that name its target."""
    snapshot = tool.action.hooks.get("snapshot")
    names = (name for name in (*tool.parameters, *arguments) if name in arguments)
    ordered = {name: _with_default(tool, name, arguments[name]) for name in names}
    if snapshot is not None and not snapshot.takes_any_keyword:
        named = [_comparable(tool, name, stored) for name, stored in ordered.items() if name in snapshot.defaults]
    else:
        named = list(_through_first_text(_leading_values(tool, ordered)))
    return "#" + hashlib.sha256(json.dumps([_namespace(tool), named], sort_keys=True).encode()).hexdigest()[:32]


def _with_default(tool: Tool, name: str, stored: Any) -> Any:
    """A call has the same target whether or not it spells out a default."""
    if kind_of(stored) == "default" and name in tool.default_digests and name not in tool.unrecorded:
        with suppress(Unstorable):
            return tool.codec(name).store(tool.parameters[name])
    return stored


def _comparable(tool: Tool, name: str, stored: Any) -> Any:
    return stored if is_withheld(stored) else tool.codec(name).comparable(stored)


def _leading_values(tool: Tool, arguments: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yields each argument as its live value and its comparable form. A lone model or mapping yields its parts."""
    is_default = Arguments(tool, "").is_default
    is_alone = sum(not (is_withheld(stored) or is_default(name, stored)) for name, stored in arguments.items()) == 1
    for name, stored in arguments.items():
        value = None if is_withheld(stored) else tool.codec(name).load(stored)
        if is_alone:
            with suppress(Unstorable):  # Only its holder can store such a part, so the whole value names the target.
                yield from ((part, comparable(encode([key, part]))) for key, part in _parts(value))
        yield value, _comparable(tool, name, stored)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """Returns the fields of a model or a dataclass, or the items of a mapping."""
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        names = type(value).model_fields if isinstance(value, BaseModel) else value.__dataclass_fields__
        return ((name, getattr(value, name, None)) for name in names)
    return value.items() if isinstance(value, Mapping) else ()


def _through_first_text(values: Iterable[tuple[Any, Any]]) -> Iterator[Any]:
    for value, spelled in values:
        yield spelled
        if type(value) is str:
            return


def _namespace(tool: Tool) -> str:
    """Names the tool. Steps of a saga that run the same plain function count as one tool."""
    if "/" not in tool.name or tool.wrapper is not None:
        return tool.name
    function = tool.action.function.fn
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{name}:{function.__code__.co_firstlineno}" if name.endswith("<lambda>") else name
