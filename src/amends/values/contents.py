"""Finds what a live value holds, tells whether two values are the same, and spells equal values alike."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime, time
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from functools import cached_property, lru_cache
from types import MemberDescriptorType
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from amends.core.values import TAG
from amends.values.scalars import zone_of

SECRETS = (SecretStr, SecretBytes, Secret)
_SCALARS = frozenset({str, int, float, bool, type(None)})
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
_NO_MEANING_IN_KIND = frozenset({"verbatim", "str", "int", "float", "enum", "list", "tuple", "deque"})


class Unstorable(Exception):
    """A value cannot be stored or loaded. The message says why, without quoting the value."""


def parts(value: Any) -> Iterator[Any]:
    """Yields the value and all that would be stored with it, except plain scalars."""
    seen: dict[int, object] = {}
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if type(part) in _SCALARS or id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if isinstance(part, list | tuple | set | frozenset | deque):
            waiting += part
        elif isinstance(part, Mapping):
            waiting += (*part, *part.values())
        elif isinstance(part, BaseModel):
            declared = type(part).model_fields
            waiting += (each for name, each in part if name not in declared or not declared[name].exclude)
        elif is_dataclass(part) and not isinstance(part, type):
            waiting += (getattr(part, field.name, None) for field in fields(part))


def check_parts(value: Any) -> None:
    """Refuses secrets and iterators. It looks at the live value, since a serializer may show or mask a secret."""
    for part in parts(value):
        if isinstance(part, SECRETS):
            raise Unstorable("it holds a secret")
        if hasattr(type(part), "__next__"):
            raise Unstorable("it holds an iterator, which storing would use up; make that a list")


def same(one: Any, other: Any, *, or_base: bool = False, public: bool = False) -> bool:
    """Whether two values are equal at every depth, in class, zone, set fields and attributes too.

    With `or_base`, `other` may have a base class in place of a subclass that reads the same. With `public`, a model's
    private attributes and excluded fields do not count.
    """
    if one is other:
        return True
    cls = type(one)
    if cls is not type(other):
        if not (or_base and isinstance(one, type(other))):
            return False
        if not isinstance(one, list | tuple | dict | set | frozenset | deque):
            return bool(one == other) and str(one) == str(other)
    elif cls is str or cls is int:
        return bool(one == other)
    elif cls is not list and cls is not dict:
        if isinstance(one, BaseModel):
            return _same_models(one, other, public)
        if isinstance(one, Enum) or not same(_attributes(one), _attributes(other), public=public):
            return False
    if isinstance(one, (list, tuple, deque)):
        return len(one) == len(other) and all(
            same(*pair, or_base=or_base, public=public) for pair in zip(one, other, strict=True)
        )
    if isinstance(one, dict):
        return _same_items(one, other, or_base, public)
    if isinstance(one, set | frozenset):
        return _same_items(dict.fromkeys(one), dict.fromkeys(other), or_base, public)
    if isinstance(one, datetime | time):
        return (one.isoformat(), one.fold, zone_of(one)) == (other.isoformat(), other.fold, zone_of(other))
    if isinstance(one, float | complex) or (isinstance(one, Decimal) and one.is_nan()):
        return repr(one) == repr(other)
    if is_dataclass(one):
        return True
    if _equals_only_itself(type(one)):
        return _attributes(one) is not None
    equal = one == other
    return bool(equal.all() if hasattr(equal, "all") else equal)  # An array compares item by item.


def _same_models(one: BaseModel, other: BaseModel, public: bool) -> bool:
    """Compares two models. An undeclared private attribute, like a client's `_request_id`, never counts."""
    excluded = {name for name, field in type(one).__pydantic_fields__.items() if field.exclude} if public else ()
    if not (one.__pydantic_fields_set__ ^ other.__pydantic_fields_set__).issubset(excluded):
        return False
    for name in ("__pydantic_extra__",) if public else ("__pydantic_extra__", "__pydantic_private__"):
        mine, theirs = getattr(one, name), getattr(other, name)
        if (mine or theirs) and not same(mine, theirs, public=public):
            return False
    mine, theirs = (
        {name: each for name, each in (_attributes(model) or {}).items() if name[0] != "_" and name not in excluded}
        for model in (one, other)
    )
    return _same_items(mine, theirs, False, public)


def _same_items(one: dict[Any, Any], other: dict[Any, Any], or_base: bool, public: bool) -> bool:
    if len(one) != len(other):
        return False
    keys = {key: key for key in other}
    for key, value in one.items():
        if type(key) is str and keys.get(key) is key:
            if value is not other[key] and not same(value, other[key], or_base=or_base, public=public):
                return False
            continue
        candidates = [keys[key]] if key in keys else keys  # A key that holds NaN equals no other.
        if not any(
            same(key, each, or_base=or_base, public=public) and same(value, other[each], or_base=or_base, public=public)
            for each in candidates
        ):
            return False
    return True


def _equals_only_itself(cls: Any) -> bool:
    return cls.__eq__ is object.__eq__


def _attributes(value: Any) -> dict[str, Any] | None:
    """Returns what an object holds besides its items, without the caches that it can fill again."""
    cls: Any = type(value)
    if (layout := _layout(cls)) is None:
        return None
    slots, caches = layout
    found = dict(getattr(value, "__dict__", ()))
    for name in caches:
        found.pop(name, None)
    for name in slots:
        found[name] = getattr(value, name, None)
    return found or None


@lru_cache(maxsize=1024)
def _layout(cls: Any) -> tuple[list[str], set[str]] | None:
    """Returns the slots that `==` may not look at, and the caches, or None for a class that holds only its value."""
    if cls.__module__.partition(".")[0] in ("builtins", "pathlib", "ipaddress"):
        return None
    members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
    slots = [name for name, member in members.items() if isinstance(member, MemberDescriptorType)]
    caches = {"__orig_class__", *(name for name, member in members.items() if isinstance(member, cached_property))}
    return slots if _equals_only_itself(cls) or is_dataclass(cls) else [], caches


def comparable(stored: Any) -> Any:
    """Returns one spelling for the stored forms of equal values: 10.0 is 10, and a time is its instant."""
    if type(stored) is list:
        return [comparable(each) for each in stored]
    if type(stored) is not dict:
        return int(stored) if type(stored) is float and stored.is_integer() else stored
    if TAG not in stored:
        return {name: comparable(each) for name, each in stored.items()}
    if "value" not in stored:  # The value is withheld.
        return stored
    kind, value = stored[TAG], stored["value"]
    if "keys" in stored:
        items, keys = ({name: comparable(each) for name, each in part.items()} for part in (value, stored["keys"]))
        return {TAG: "dict", "value": items, "keys": keys} if keys else items
    if kind == "Decimal":
        value = _spelled(Decimal(value), value)
    elif kind == "datetime":
        value = _spelled(datetime.fromisoformat(value), value)
    elif kind in ("set", "frozenset"):
        return {TAG: "set", "value": sorted(comparable(value), key=json.dumps)}
    else:
        value = comparable(value)
    if kind in _NO_MEANING_IN_KIND:
        return value
    if "unset" in stored:  # A default that nobody passed does not count.
        defaults = set(stored["unset"]) - set(stored.get("generated", ()))
        value = {name: each for name, each in value.items() if name not in defaults}
    name = stored["class"].partition(":")[2] if kind in ("model", "dataclass", "root", "object") else kind
    return {TAG: name, "value": value}


def respell(stored: Any, live: Any, *, scalars: bool = False) -> Any:
    """Sorts what came from a set in an untagged form. With `scalars`, 10.0 becomes 10 too."""
    if isinstance(stored, list) and isinstance(live, set | frozenset):
        return sorted(stored, key=json.dumps)
    if isinstance(stored, list) and isinstance(live, list | tuple | deque) and len(stored) == len(live):
        return [respell(*pair, scalars=scalars) for pair in zip(stored, live, strict=True)]
    if isinstance(stored, dict) and isinstance(live, Mapping) and len(stored) == len(live):
        pairs = zip(stored.items(), live.values(), strict=True)
        return {name: respell(each, source, scalars=scalars) for (name, each), source in pairs}
    return _spelled(live, stored) if scalars else stored


def _spelled(live: Any, stored: Any) -> Any:
    if isinstance(live, Decimal) and live.is_finite():
        return str(live.normalize(_EXACT))
    if isinstance(live, datetime) and live.tzinfo is not None:
        return str(live - datetime.fromtimestamp(0, UTC))
    return int(stored) if isinstance(stored, float) and stored.is_integer() else stored
