"""Names a value's class in the ledger, and finds it again among the classes that the process has loaded.

Nothing is imported by a stored name, and only a class of the stored kind is ever returned.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel, EncodedBytes, EncodedStr, Json, PlainSerializer, WrapSerializer
from pydantic.fields import FieldInfo

_SERIALIZERS: Any = (PlainSerializer, WrapSerializer, EncodedBytes, EncodedStr, Json)
_FOUNDATIONS = frozenset({"builtins", "abc", "typing", "enum", "pydantic", "collections"})

# This holds the class last seen under each name and fields. A class made inside a function can be found no other way.
_seen: dict[tuple[str, frozenset[str]], type] = {}


class ClassNotLoaded(Exception):
    """A stored value names a class that this process does not have."""


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


@lru_cache(maxsize=1024)
def field_names(cls: Any) -> frozenset[str]:
    if issubclass(cls, BaseModel):
        return frozenset(cls.model_fields)
    return (
        frozenset(field.name for field in fields(cls)) if is_dataclass(cls) else frozenset(getattr(cls, "_fields", ()))
    )


def describe(cls: type) -> dict[str, Any]:
    """Returns the entries of a tag that identify a class, and remembers the class for `find`."""
    name, bases = name_of(cls), _bases(cls)
    _seen[name, field_names(cls)] = cls
    return {"class": name, "bases": list(bases)} if bases else {"class": name}


@lru_cache(maxsize=1024)
def _bases(cls: Any) -> list[str]:
    return [name_of(base) for base in cls.__mro__[1:] if base.__module__.partition(".")[0] not in _FOUNDATIONS]


def find(name: str, names: Collection[str], fits: Callable[[type], bool], annotated: Collection[type]) -> Any:
    """Returns the class that a stored value names. `names` are its stored fields, which tell namesakes apart."""
    for cls in annotated:
        if name_of(cls) == name and fits(cls):
            return cls
    key = name, frozenset(names)
    if key in _seen and fits(_seen[key]):
        return _seen[key]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` itself would run a module's lazy imports.
    if isinstance(found, type) and fits(found):
        return found
    namesakes = [cls for cls in _loaded() if cls.__qualname__ == path and fits(cls)]
    if at_home := [cls for cls in namesakes if cls.__module__ == module]:
        _seen[key] = max(reversed(at_home), key=lambda cls: field_names(cls) == key[1])
        return _seen[key]
    # A script's module has another name once a worker imports it, and a deploy may move a class.
    moved = [cls for cls in namesakes if "__main__" in (module, cls.__module__) or key[1]]
    moved = [cls for cls in moved if field_names(cls) == key[1]]
    if len(moved) == 1:
        _seen[key] = moved[0]
        return _seen[key]
    raise ClassNotLoaded(f"its class, {module}.{path}, is not loaded in this process; import it, or annotate the value")


def _loaded() -> list[type]:
    found: list[type] = [object]
    known = {id(object)}
    for cls in found:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in known:
                known.add(id(subclass))
                found.append(subclass)
    return found


def mentioned(annotation: Any, *, into_models: bool) -> Iterator[Any]:
    """Yields all that an annotation is made of: classes, their fields' annotations, and `Annotated` metadata."""
    seen: dict[int, Any] = {}
    waiting = [annotation]
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        yield part
        if origin := get_origin(part):
            waiting += map(type, get_args(part)) if origin is Literal else get_args(part)
            waiting += () if origin is Annotated else [origin]
        elif isinstance(part, FieldInfo):
            waiting += (part.annotation, *part.metadata)
        elif type(part).__name__ == "TypeAliasType":
            waiting.append(part.__value__)
        elif isinstance(part, type) and issubclass(part, BaseModel):
            waiting += part.model_fields.values() if into_models else ()
        elif isinstance(part, type) and (is_dataclass(part) or issubclass(part, dict | tuple)):
            with suppress(NameError, TypeError):
                waiting += get_type_hints(part, include_extras=True).values()
            waiting += (field.default for field in fields(part)) if is_dataclass(part) else ()


def has_serializer(annotation: Any) -> bool:
    """Whether the annotation chooses how a value is written, which it may do to mask, encrypt or omit it."""
    return any(
        isinstance(part, _SERIALIZERS) or (isinstance(part, FieldInfo) and _omits(part))
        for part in mentioned(annotation, into_models=False)
    )


def _omits(field: FieldInfo) -> bool:
    return bool(field.exclude or getattr(field, "exclude_if", None))


@lru_cache(maxsize=1024)
def serialized_fields(cls: Any) -> frozenset[str]:
    """Returns the fields of a model or a pydantic dataclass for which the class chooses what is written."""
    declared = getattr(cls, "__pydantic_fields__", None)
    if not declared:
        return frozenset()
    named = {name for each in cls.__pydantic_decorators__.field_serializers.values() for name in each.info.fields}
    if "*" in named or getattr(cls, "model_config", {}).get("json_encoders"):
        return frozenset(declared)
    return frozenset(name for name, field in declared.items() if name in named or has_serializer(field))
