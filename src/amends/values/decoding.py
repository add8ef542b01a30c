"""Rebuilds a live value from its tagged form."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_json

from amends.core.values import TAG
from amends.values.classes import find, serialized_fields
from amends.values.contents import Unstorable
from amends.values.encoding import COLLECTIONS, FACTORIES, adapter
from amends.values.scalars import SCALARS, Tag

_NESTED = (list, dict)
_COLLECTION_TYPES = frozenset(COLLECTIONS.values())
_FITS: dict[str, Callable[[type], bool]] = {
    "enum": lambda cls: issubclass(cls, Enum),
    "root": lambda cls: issubclass(cls, RootModel),
    "model": lambda cls: issubclass(cls, BaseModel),
    "dataclass": is_dataclass,
    "object": lambda cls: hasattr(cls, "__get_pydantic_core_schema__") or hasattr(cls, "__pydantic_validator__"),
}


class Decoder:
    """Builds fresh values. `annotated` are the classes to look among first.

    With `as_data`, the user's own classes are left out: a model becomes a dict, and an enum its value.
    """

    def __init__(self, annotated: Collection[type], *, as_data: bool = False, verbatim: bool = False) -> None:
        self._annotated, self._as_data, self._verbatim = annotated, as_data, verbatim
        self._found: dict[tuple[str, str], type] = {}  # These are the annotated classes that tags have named.

    def decode(self, stored: Any) -> Any:
        if type(stored) is list:
            return [self.decode(each) for each in stored]
        if type(stored) is not dict:
            return stored
        if TAG not in stored:
            return {name: self.decode(each) if type(each) in _NESTED else each for name, each in stored.items()}
        kind = stored[TAG]
        if kind == "verbatim":
            return Decoder(self._annotated, as_data=self._as_data, verbatim=True).decode(stored["value"])
        if kind in SCALARS:
            return self._scalar(stored)
        if kind in COLLECTIONS:
            return self._collection(stored)
        if kind not in _FITS:
            raise Unstorable(f"it holds a value of the kind {kind!r}, which cannot be rebuilt here")
        return self.decode(stored["value"]) if self._as_data else self._instance(stored)

    def _subclass(self, tag: Tag, base: Any) -> Any:
        if self._as_data or "class" not in tag:
            return base
        return find(tag["class"], tag.get("fields", ()), lambda cls: issubclass(cls, base), self._annotated)

    def _scalar(self, tag: Tag) -> Any:
        base, _, read = SCALARS[tag[TAG]]
        cls = self._subclass(tag, base)
        if self._verbatim and base in (str, bytes, int, float):
            return base.__new__(cls, read(base, tag))
        return read(cls, tag)

    def _collection(self, tag: Tag) -> Any:
        base = COLLECTIONS[tag[TAG]]
        cls = self._subclass(tag, base)
        items: Any
        if "keys" in tag:
            items = {self.decode(tag["keys"].get(name, name)): self.decode(each) for name, each in tag["value"].items()}
        else:
            items = self.decode(tag["value"])
        if "fields" in tag and cls is not base:
            return tuple.__new__(cls, items) if self._verbatim else cls(*items)
        arguments = [items]
        if base is defaultdict:
            arguments.insert(0, FACTORIES.get(tag.get("factory", "")))
        elif base is deque:
            arguments.append(tag.get("maxlen"))
        if not self._verbatim:
            return cls(*arguments)
        built = base.__new__(cls, *arguments)
        if base not in (tuple, frozenset):
            base.__init__(built, *arguments)
        return built

    def _instance(self, tag: Tag) -> Any:
        kind, value = tag[TAG], self.decode(tag["value"])
        values, unset = value if kind in ("model", "dataclass") else {}, set(tag.get("unset", ()))
        if names := tag.get("names"):
            values = {names.get(name, name): each for name, each in values.items()}
            unset = {names.get(name, name) for name in unset}
        cls: Any = self._found.get((kind, tag["class"]))
        if cls is None:
            cls = find(tag["class"], ["root"] if kind == "root" else values, _FITS[kind], self._annotated)
            if cls in self._annotated:
                self._found[kind, tag["class"]] = cls
        if kind == "enum":
            return cls(value)
        if kind == "root":
            return cls.model_construct(value) if self._verbatim else cls.model_validate(value)
        if kind == "dataclass":
            return self._dataclass(cls, values)
        if kind == "model":
            return self._model(cls, values, unset)
        built = adapter(cls).validate_json(to_json(value))
        if "set" in tag:
            object.__setattr__(built, "__pydantic_fields_set__", set(tag["set"]))
        return built

    def _model(self, cls: type[BaseModel], values: dict[str, Any], unset: set[str]) -> BaseModel:
        """Builds a model. Fields keep their stored values, which a factory, validator or new default might change."""
        declared = cls.__pydantic_fields__
        if self._verbatim:
            _check_complete(
                cls, [name for name, field in declared.items() if field.is_required() and name not in values]
            )
            built, kept = BaseModel.model_construct.__func__(cls, **values), set(values)  # type: ignore[attr-defined]
        else:
            kept = (
                {name for name in unset if name not in declared or not declared[name].is_required()} if unset else set()
            )
            given = {name: each for name, each in values.items() if name not in kept} if kept else values
            built = cls.model_validate(given, by_alias=False, by_name=True)
            kept.update(_unconverted(built, given))
        own, extra = vars(built), built.__pydantic_extra__
        for name in kept & declared.keys():
            own[name] = values[name]
        present = declared.keys() | extra.keys() if extra else declared.keys()
        object.__setattr__(built, "__pydantic_fields_set__", (values.keys() & present) - unset)
        return built  # type: ignore[no-any-return]

    def _dataclass(self, cls: Any, values: dict[str, Any]) -> Any:
        declared = {field.name: field for field in fields(cls)}
        values = {name: each for name, each in values.items() if name in declared}
        if self._verbatim:
            built = object.__new__(cls)
            for name in declared.keys() - values.keys():  # A deploy has added these fields.
                field = declared[name]
                values[name] = field.default if field.default_factory is MISSING else field.default_factory()
            _check_complete(cls, [name for name, each in values.items() if each is MISSING])
        else:
            given = {name: values.pop(name) for name in list(values) if declared[name].init}
            built = cls(**given)
            values |= {name: given[name] for name in _unconverted(built, given)}
        for name, each in values.items():
            object.__setattr__(built, name, each)
        return built


def _unconverted(built: Any, given: dict[str, Any]) -> set[str]:
    """Returns the fields that validation had no cause to change: the type is the same, and no serializer wrote them."""
    cls: Any = type(built)
    return {
        name
        for name in given.keys() - serialized_fields(cls)
        if type(getattr(built, name, None)) is type(given[name]) and type(given[name]) not in _COLLECTION_TYPES
    }


def _check_complete(cls: type, missing: Collection[str]) -> None:
    if missing:
        raise Unstorable(f"{cls.__name__} needs {', '.join(sorted(missing))}, which is not stored")


def tags(stored: Any) -> Iterator[Tag]:
    """Yields every tag in a stored value."""
    if type(stored) is dict and TAG in stored:
        yield stored
        stored = [*stored["value"].values(), *stored["keys"].values()] if "keys" in stored else [stored.get("value")]
    for each in stored.values() if type(stored) is dict else stored if type(stored) is list else ():
        yield from tags(each)


def keep_unset(stored: Any, value: Any) -> None:
    """Marks as unset, in models that were built from another class's fields, the fields that were unset there."""
    while type(stored) is dict and TAG in stored and "keys" not in stored:
        if isinstance(value, BaseModel):
            unset = set(stored.get("unset", ()))
            declared = type(value).model_fields.items()
            value.model_fields_set.difference_update(name for name, field in declared if {name, field.alias} & unset)
        stored = stored["value"]
    if type(stored) is list and isinstance(value, list | tuple):
        for pair in zip(stored, value, strict=False):
            keep_unset(*pair)
    elif type(stored) is dict and TAG not in stored:
        for name, each in stored.items():
            keep_unset(each, value.get(name) if isinstance(value, dict) else getattr(value, name, None))
