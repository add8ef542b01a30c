"""Telling apart definitions of one name, by what their functions capture.

Deploys change bodies and move modules, so neither identifies a definition. What does is the data that it was built
around: the variables of a closure, the values that a partial pins, and the object of a method.
"""

import inspect
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from amends.define.frameworks import is_a
from amends.values.digests import SCALARS, digest, spell

_DEEPEST_OBJECT = 3
_DEEPEST_FUNCTION = 8
_LARGEST_DICT = 64  # A larger dict is a store or a cache, not a record.
_CLIENTS_OWN_HEADERS = ("user-agent", "accept", "accept-encoding", "connection")  # They change with its version.
_PROCESS = os.urandom(8).hex()
# It has what described each live object before any call changed it.
_first_seen: dict[int, tuple[object, list[str]]] = {}


class Captures:
    """The data that some functions capture, from what outlasts a deploy to what only this process knows."""

    def __init__(self) -> None:
        self.values: set[str] = set()  # Text, ids and whole numbers, which may name a customer or a region.
        self.details: set[str] = set()  # The functions' names, any switches, and what the hooks capture.
        self.bodies: list[CodeType] = []
        self.objects: list[tuple[str, object]] = []  # It has each constant by value, and any other object by identity.
        self.complete = True  # It is false if a closure's variable had no value yet.

    @classmethod
    def of(cls, acting: Iterable[object], hooks: Iterable[object] = ()) -> "Captures":
        """Reads what the functions capture. Hooks contribute no `values`, because a deploy may add a hook."""
        captures = cls()
        for functions, into in ((acting, captures.values), (hooks, captures.details)):
            for fn in functions:
                captures._add("", fn, into, ())
        return captures

    @classmethod
    def joined(cls, parts: Mapping[str, "Captures"]) -> "Captures":
        captures = cls()
        for name, part in parts.items():
            captures.values.update(f"{name}:{each}" for each in part.values)
            captures.details.update(f"{name}:{each}" for each in part.details)
            captures.bodies += part.bodies
            captures.objects += part.objects
        return captures

    def code(self, listed: "Captures | None", salt: str) -> str | None:
        """Returns the most durable digest that the listed namesake does not share, or None if it is the same code."""
        if listed is None:
            return next(self._codes(salt)) if self.values else None
        if listed.objects == self.objects:
            return None
        pairs = zip(self._codes(salt), listed._codes(salt), strict=True)
        return next((ours for ours, theirs in pairs if ours != theirs), None)

    def made(self, code: str | None, salt: str) -> bool:
        """Tells whether these functions may serve a run that recorded that code."""
        return not code or code.partition(" ")[0] in self._codes(salt)

    def _codes(self, salt: str) -> Iterator[str]:
        yield (code := digest(salt, sorted(self.values)))
        yield (code := digest(code, sorted(self.details)))
        yield (code := digest(code, [_body(each) for each in self.bodies]))
        yield digest(code, _PROCESS, self.objects)

    def _add(self, label: str, value: Any, into: set[str], callers: tuple[int, ...]) -> None:
        kind = type(value)
        if value is None or issubclass(kind, SCALARS):
            self.objects.append((label, text := _labelled(label, value)))
            (self.details if value is None or kind in (bool, float) else into).add(text)
        elif id(value) in callers or len(callers) > _DEEPEST_FUNCTION:
            return
        elif kind is FunctionType:
            self._add_function(value, into, (*callers, id(value)))
        elif kind is MethodType or kind is BuiltinMethodType:
            self._add(label, value.__func__ if kind is MethodType else value.__qualname__, into, callers)
            self._add("self", value.__self__, into, callers)
        elif issubclass(kind, partial):
            self._add(label, value.func, into, (*callers, id(value)))
            for name, pinned in (*enumerate(value.args), *value.keywords.items()):
                self._add(str(name), pinned, into, (*callers, id(value)))
                if type(pinned) in (bool, float):
                    into.add(_labelled(str(name), pinned))
        elif issubclass(kind, tuple):
            for position, each in enumerate(value):
                self._add(f"{label}.{position}", each, into, (*callers, id(value)))
        else:
            self.objects.append((label, id(value)))
            into.update(f"{label}{each}" for each in _described_once(value))

    def _add_function(self, fn: FunctionType, into: set[str], callers: tuple[int, ...]) -> None:
        tool = fn.__dict__.get("__amends__")
        if tool is not None and tool.wrapper is fn:
            self._add("", tool.action.function.fn, into, callers)
            return
        body = fn.__code__
        self.bodies.append(body)
        self.objects.append(("", id(body)))
        self.details.add(fn.__qualname__)
        for name, cell in zip(body.co_freevars, fn.__closure__ or (), strict=True):
            try:
                value = cell.cell_contents
            except ValueError:
                self.complete = False
            else:
                self._add(name, value, into, callers)
        # A lambda's default is the usual way to capture a loop's variable. A deploy may add any other default.
        defaults = zip(reversed(body.co_varnames[: body.co_argcount]), reversed(fn.__defaults__ or ()), strict=False)
        for name, value in (*defaults, *(fn.__kwdefaults__ or {}).items()):
            self._add(name, value, into if body.co_name == "<lambda>" else self.details, callers)


def marks(values: Iterable[str], salt: str) -> str:
    """Returns a short digest of each name that holds captured values, with a digest of those values."""
    by_name: dict[str, list[str]] = {}
    for value in sorted(values):
        by_name.setdefault(value.partition("=")[0], []).append(value)
    return " ".join(f"{digest(salt, name)[:8]}:{digest(salt, held)[:12]}" for name, held in by_name.items())


def contradict(one: str, other: str) -> bool:
    """Tells whether two `marks` differ under a name that both have. A store that gained a key is the same store."""
    ours, theirs = (dict(mark.split(":") for mark in each.split()) for each in (one, other))
    return any(theirs.get(name, held) != held for name, held in ours.items())


def _labelled(label: str, value: Any) -> str:
    return f"{label}={spell(value)!r}"


def _body(body: CodeType) -> list[Any]:
    constants = [_body(each) if isinstance(each, CodeType) else spell(each) for each in body.co_consts]
    return [os.path.basename(body.co_filename), body.co_code.hex(), body.co_names, constants]


def _described_once(value: object) -> list[str]:
    key = id(value)
    if seen := _first_seen.get(key):
        return seen[1]
    lines = list(_describe("", value, _DEEPEST_OBJECT))
    with suppress(TypeError):  # A dict or a list has no weak references.
        _first_seen[key] = weakref.ref(value, partial(_first_seen.pop, key)), lines
    return lines


def _describe(label: str, value: Any, depth: int) -> Iterator[str]:
    """Yields the values that say whose an object is. Lists and counters are left out, since they change with use."""
    kind = type(value)
    if issubclass(kind, SCALARS):
        if kind not in (bool, float):
            yield _labelled(label, value)
    elif not depth:
        return
    elif issubclass(kind, tuple):
        for position, each in enumerate(value):
            yield from _describe(f"{label}.{position}", each, depth - 1)
    elif issubclass(kind, dict):
        for key, each in list(dict.items(value)) if dict.__len__(value) <= _LARGEST_DICT else ():
            if isinstance(key, str) and (type(each) is not int or key.lower().endswith("id")):
                yield from _describe(f"{label}.{key}", each, depth - 1)
    elif is_a(value, "httpx httpx2 requests multidict", "Headers CaseInsensitiveDict CIMultiDict"):
        headers = ((name.lower(), text) for name, text in value.items())
        yield from (_labelled(f"{label}.{name}", text) for name, text in headers if name not in _CLIENTS_OWN_HEADERS)
    elif kind is SimpleNamespace or not (issubclass(kind, type) or _is_machinery(kind)):
        constructor = getattr(inspect.unwrap(kind.__init__), "__code__", None)
        given = constructor.co_varnames if constructor else ()
        for name, each in _attributes(value).items():
            is_state = issubclass(type(each), (dict, int, Enum) if name.startswith("_") else dict)
            if name.lstrip("_") in given or not is_state:
                yield from _describe(f"{label}.{name}", each, depth - 1)


def _is_machinery(kind: type) -> bool:
    """Tells whether a class is one like a lock or a socket, which differs by process and belongs to no customer."""
    package = str(kind.__module__).partition(".")[0]
    return package == "amends" or package in sys.stdlib_module_names


def _attributes(value: object) -> dict[str, Any]:
    """Reads an object's attributes past `__getattr__`, so that no lazy object or proxy is set off."""
    found: dict[str, Any] = {}
    with suppress(Exception):
        found |= object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType:
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found
