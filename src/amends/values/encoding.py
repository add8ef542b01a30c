"""Writes a live value as JSON data that says what it was, so that no annotation is needed to read it."""

import json
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from math import isfinite
from typing import Any

from pydantic import BaseModel, RootModel, TypeAdapter
from pydantic.fields import FieldInfo

from amends.core.values import TAG, plain
from amends.values.classes import describe, serialized_fields
from amends.values.contents import SECRETS, Unstorable, check_parts, same
from amends.values.scalars import LONGEST_INT, SCALARS, Tag

# The keys are the kinds that the ledger holds, so they must not change.
COLLECTIONS: dict[str, Any] = {
    cls.__name__: cls for cls in (list, tuple, set, frozenset, deque, dict, OrderedDict, Counter, defaultdict)
}
FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool, tuple, deque, Decimal, Counter)}

_KINDS = {cls: kind for kind, cls in COLLECTIONS.items()} | {scalar.type: kind for kind, scalar in SCALARS.items()}
_ONLY_TEXT = frozenset({str})
_DEEPEST = 190  # A JSON parser stops at 200 levels, and an event holds its values a few levels down.


def encode(value: Any, depth: int = 0) -> Any:
    """Returns a copy of plain JSON data as it is, and tags everything else."""
    cls = type(value)
    if cls is str or value is None or cls is bool:
        return value
    if (cls is int and value.bit_length() <= LONGEST_INT) or (cls is float and isfinite(value)):
        return value
    if depth > _DEEPEST:
        raise Unstorable("it is nested too deeply, or holds itself")
    if cls is list:
        return [encode(each, depth + 1) for each in value]
    if cls is dict and TAG not in value and _ONLY_TEXT.issuperset(map(type, value)):
        return {key: each if type(each) is str else encode(each, depth + 1) for key, each in value.items()}
    return _tagged(value, depth + 1)


@lru_cache(maxsize=256)
def adapter(cls: type) -> TypeAdapter[Any]:
    return TypeAdapter(cls)


def could_be_masked(value: Any) -> bool:
    """Whether a serializer may be masking the value.

    For times, decimals and enums it only chooses a spelling, which could lose their zone or their digits.
    """
    return not isinstance(value, date | time | timedelta | Decimal | Enum)


def _tagged(value: Any, depth: int) -> Tag:
    cls = type(value)
    if (kind := _KINDS.get(cls)) in SCALARS:
        return {TAG: kind, **SCALARS[kind].write(value)}
    if isinstance(value, SECRETS) or hasattr(cls, "__next__"):
        check_parts(value)
    if isinstance(value, Enum):
        return {TAG: "enum", "value": encode(value.value, depth), **describe(cls)}
    if isinstance(value, BaseModel) or is_dataclass(cls):
        decorators = getattr(cls, "__pydantic_decorators__", None)
        return _object(value, depth) if decorators and decorators.model_serializers else _record(value, depth)
    base = next((base for base in cls.__mro__ if base in _KINDS), None)
    if base is None:
        if not hasattr(cls, "__get_pydantic_core_schema__"):
            raise Unstorable(f"it holds an object of the unknown type {cls.__qualname__}")
        return _object(value, depth)
    kind = _KINDS[base]
    body = SCALARS[kind].write(value) if kind in SCALARS else _collection(value, depth)
    return {TAG: kind, **body, **({} if cls is base else describe(cls))}


def _collection(value: Any, depth: int) -> Tag:
    if isinstance(value, dict):
        return _mapping(value, depth)
    items = [encode(each, depth + 1) for each in value]
    if isinstance(value, set | frozenset):  # A set's order differs between processes.
        items.sort(key=lambda item: (json.dumps(plain(item)), json.dumps(item)))
    if isinstance(value, deque) and value.maxlen is not None:
        return {"value": items, "maxlen": value.maxlen}
    return {"value": items, **({"fields": list(value._fields)} if hasattr(value, "_fields") else {})}


def _mapping(value: dict[Any, Any], depth: int) -> Tag:
    """Shows each key as text. `keys` maps that text to the key, where the two differ."""
    shown, keys = {}, {}
    for key, each in value.items():
        name = stored = encode(key, depth + 1)
        if type(key) is not str:
            text = plain(stored)
            name = text if isinstance(text, str) else json.dumps(text)
            while name in shown or (name in value and name != key):
                name += "'"
            keys[name] = stored
        shown[name] = encode(each, depth + 1)
    factory = getattr(value, "default_factory", None) if isinstance(value, defaultdict) else None
    if factory is not None and factory not in FACTORIES.values():
        raise Unstorable("it holds a defaultdict whose factory cannot be stored; make that a dict")
    return {"value": shown, "keys": keys, **({"factory": factory.__name__} if factory else {})}


def _object(value: Any, depth: int) -> Tag:
    """Writes an object whose class tells pydantic how to serialize the whole of it."""
    check_parts(value)
    cls: Any = type(value)
    written = adapter(cls).dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False)
    tag = {TAG: "object", "value": encode(written, depth), **describe(cls)}
    return tag | ({"set": sorted(value.model_fields_set)} if isinstance(value, BaseModel) else {})


def _record(value: Any, depth: int) -> Tag:
    """Writes a model or a dataclass field by field, under the names that its JSON would have."""
    cls: Any = type(value)
    declared: dict[str, FieldInfo] = getattr(cls, "__pydantic_fields__", {})
    is_model = isinstance(value, BaseModel)
    if is_model:
        live = {name: each for name, each in vars(value).items() if name in declared} | (value.__pydantic_extra__ or {})
    else:
        live = {field.name: getattr(value, field.name) for field in fields(value) if hasattr(value, field.name)}
    written = _serialized(value, live) if serialized_fields(cls) else live
    if is_model and cls.__pydantic_root_model__:
        return {TAG: "root", "value": encode(written["root"], depth), **describe(cls)}
    aliases = _aliases(cls)
    shown = {aliases.get(name, name): each for name, each in written.items()} if aliases else written
    tag: Tag = {TAG: "model" if is_model else "dataclass", "value": encode(shown, depth), **describe(cls)}
    if is_model and bytes in map(type, written.values()) and cls.model_config.get("ser_json_bytes", "utf8") == "utf8":
        for name in (name for name, each in shown.items() if type(each) is bytes and TAG not in written):
            with suppress(UnicodeDecodeError):  # A model's JSON shows its bytes as text.
                tag["value"][name] = {TAG: "bytes", "value": shown[name].decode(), "utf8": True}
    if aliases and (names := {aliases[name]: name for name in written if name in aliases}):
        tag["names"] = names
    if is_model and not value.__pydantic_fields_set__.issuperset(written):
        unset = [name for name in written if name not in value.__pydantic_fields_set__]
        tag["unset"] = [aliases.get(name, name) for name in unset]
        if generated := [name for name in unset if not _is_default(declared.get(name), live[name])]:
            tag["generated"] = [aliases.get(name, name) for name in generated]
    return tag


@lru_cache(maxsize=1024)
def _aliases(cls: Any) -> dict[str, str]:
    """Returns the names that a class's JSON has for its fields, where they differ."""
    declared: dict[str, FieldInfo] = getattr(cls, "__pydantic_fields__", {})
    aliases = ((name, field.serialization_alias) for name, field in declared.items())
    return {name: alias for name, alias in aliases if alias and alias != name}


def _serialized(value: Any, live: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields as their serializers give them, so that what one masks or omits stays out of the ledger."""
    check_parts(value)
    cls: Any = type(value)
    chosen = serialized_fields(cls)
    options: dict[str, Any] = {"mode": "json", "by_alias": False, "round_trip": True, "warnings": False}
    if isinstance(value, RootModel):
        output = {"root": value.model_dump(**options)}
    else:
        output = adapter(cls).dump_python(value, include=set(chosen), **options)
    written = {name: each for name, each in live.items() if name in output or name not in chosen}
    for name in chosen & written.keys():
        with suppress(Unstorable):
            changes_nothing = not isinstance(live[name], bytes) and plain(encode(live[name])) == output[name]
            if changes_nothing or not could_be_masked(live[name]):
                continue
        written[name] = output[name]
    return written


def _is_default(field: FieldInfo | None, value: Any) -> bool:
    """Whether an unset field has its default, rather than a value that a factory made or that was changed in place."""
    if field is None or field.default_factory is None:
        return field is not None and same(field.default, value)
    return isinstance(value, list | dict | set) and not value
