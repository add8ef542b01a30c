"""Finding the texts of a call that are kept out of the ledger, and so must be kept out of its error text."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel

from amends.core.values import is_withheld
from amends.define.arguments import SELF
from amends.define.function import Function
from amends.define.tool import SPECIAL, Tool
from amends.values.codec import SECRETS

SHORTEST_DEFAULT = 4  # Shorter defaults, such as "," or "usd", would be masked all over ordinary text.
_SHORTEST_PART = 8  # Text inside a larger value is masked from this length.


def secrets_of(tool: Tool, function: Function, values: Mapping[str, Any], stored: Mapping[str, Any]) -> Iterator[str]:
    """Yields the texts that a tool's function got, passed, provided or by default, which the ledger does not show."""
    for name, value in {**function.parameters, **values}.items():
        is_filled_by_us = name in values and name in SPECIAL and name not in tool.parameters
        if name in SELF or is_filled_by_us or isinstance(value, Enum):
            continue
        with suppress(Exception):  # A value that cannot be read must not lose the call's outcome.
            if name in tool.unrecorded:
                if name not in tool.injected:  # A framework's state holds the whole conversation.
                    yield from texts_in(value)
            elif name not in stored or is_withheld(stored[name]):
                yield from texts_in(value, SHORTEST_DEFAULT)


def texts_in(value: Any, shortest: int = 1) -> Iterator[str]:
    """Yields what to mask of a value that is kept out of the ledger: its text, and the longer texts that it holds."""
    seen: dict[int, object] = {}
    pending = [(value, shortest)]
    while pending:
        part, shortest = pending.pop()
        if isinstance(part, SECRETS):
            inner = part.get_secret_value()
            pending.append((str(inner) if isinstance(inner, int) else inner, 1))
        elif isinstance(part, bytes):
            pending += [(part.decode(errors="replace"), shortest), (repr(part)[2:-1], max(shortest, _SHORTEST_PART))]
        elif isinstance(part, str):
            if len(text := str.strip(part)) >= shortest:
                yield text
            if "\n" in text:  # A traceback indents the lines of a group's members.
                pending += ((line, _SHORTEST_PART) for line in text.split("\n"))
            elif text.startswith(("Bearer ", "Basic ")):
                pending.append((text.partition(" ")[2], _SHORTEST_PART))
        elif id(part) not in seen:
            seen[id(part)] = part
            pending += ((each, _SHORTEST_PART) for each in _members(part))


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, BaseModel):
        return (each for _, each in value)
    if is_dataclass(value) and not isinstance(value, type):
        return (getattr(value, field.name, None) for field in fields(value))
    return ()
