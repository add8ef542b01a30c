"""The default target of a call: what it is taken to act on when its step has no `target` hook."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Literal, get_args, get_origin, get_type_hints

from amends.core.values import TAG, is_withheld
from amends.define.arguments import Arguments, kind_of
from amends.define.tool import Tool
from amends.values.classes import mentioned
from amends.values.codec import Codec, Unstorable
from amends.values.contents import comparable
from amends.values.digests import digest


def default_target(tool: Tool, arguments: Mapping[str, Any]) -> str:
    """Returns a digest of the tool and of the stored arguments that name its target."""
    snapshot, ordered = tool.action.hooks.get("snapshot"), _in_order(tool, arguments)
    if snapshot is not None and not snapshot.takes_any_keyword:
        named = [_comparable(tool, name, stored) for name, stored in ordered.items() if name in snapshot.defaults]
    else:
        named = _through_first_text(tool, ordered, any_text=snapshot is not None)
    return "#" + digest(_namespace(tool), named)


def subject_of_call(tool: Tool, arguments: Mapping[str, Any]) -> str | None:
    """Returns a digest of what a call acts on, if its snapshot names no argument and so gives too wide a target."""
    snapshot = tool.action.hooks.get("snapshot")
    if (
        snapshot is None
        or "target" in tool.action.hooks
        or any(map(arguments.__contains__, snapshot.defaults.keys() - tool.unrecorded))
    ):
        return None
    return digest(_through_first_text(tool, _in_order(tool, arguments)))


def _in_order(tool: Tool, arguments: Mapping[str, Any]) -> dict[str, Any]:
    names = (name for name in (*tool.parameters, *arguments) if name in arguments)
    return {name: _with_default(tool, name, arguments[name]) for name in names}


def _with_default(tool: Tool, name: str, stored: Any) -> Any:
    """Fills in an argument's default, so that a call has the same target whether or not it spells that out."""
    if name in tool.default_digests and kind_of(stored) == "default" and name not in tool.unrecorded:
        with suppress(Unstorable):
            return tool.codec(name).store(tool.parameters[name])
    return stored


def _comparable(tool: Tool, name: str, stored: Any) -> Any:
    try:
        return stored if is_withheld(stored) else tool.codec(name).comparable(stored)
    except Unstorable:  # It does not fit today's type, which is no reason to refuse the call here.
        return stored


def _through_first_text(tool: Tool, arguments: Mapping[str, Any], *, any_text: bool = False) -> list[Any]:
    """Returns the leading arguments in their comparable forms, or the leading parts of a lone model or mapping.

    A default or a choice names nothing, so it ends them only with `any_text`, which errs towards a wider target.
    """
    leading = []
    for name, stored in arguments.items():
        value = _unwrapped(stored)
        if type(value) is dict and (parts := _parts(value)) and _is_alone(tool, arguments):
            for key, part in parts.items():
                leading.append([key, comparable(part)])
                if type(part) is str and (any_text or _is_text_field(tool.codec(name), value, key, part)):
                    return leading
        leading.append(_comparable(tool, name, stored))
        if type(value) is str and (
            any_text or not (value == tool.parameters.get(name) or _is_choice(tool.codec(name)))
        ):
            break
    return leading


@lru_cache(maxsize=1024)
def _is_choice(codec: Codec) -> bool:
    return _offers_only_choices(codec.annotation)


def _offers_only_choices(annotation: Any) -> bool:
    parts = list(mentioned(annotation, into_models=False))
    is_open = annotation is str or any(get_origin(part) is not Literal and str in get_args(part) for part in parts)
    return not is_open and any(get_origin(part) is Literal for part in parts)


def _is_text_field(codec: Codec, stored: dict[str, Any], key: str, text: str) -> bool:
    """Tells whether text in a model, a dataclass or a typed dict is neither its field's default nor a choice."""
    name = stored.get("names", {}).get(key, key) if TAG in stored else key
    with suppress(Exception):  # A class that is not loaded, or whose annotations cannot be resolved, shows no choices.
        cls = codec.class_of(stored)
        field = (getattr(cls, "__pydantic_fields__", None) or getattr(cls, "__dataclass_fields__", {})).get(name)
        annotation = getattr(field, "annotation", None) or get_type_hints(cls).get(name)
        return not (text == getattr(field, "default", None) or _offers_only_choices(annotation))
    return True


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
