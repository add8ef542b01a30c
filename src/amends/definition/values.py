"""Values to their stored form, JSON data, and back."""

from functools import cached_property, lru_cache
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, Secret, SecretBytes, SecretStr, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from amends.core.rules import MAX_VALUE_BYTES
from amends.definition.contents import parts, respell

SECRETS = (SecretStr, SecretBytes, Secret)
_STORED = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")
_LONGEST_ESCAPE = len(r"\u0000")
_NESTING = 8  # an event holds its values a few levels down, and must still parse


class Unstorable(Exception):
    """Says why, without quoting the value."""


class Codec:
    """Raises pydantic's own errors if the annotation has no schema."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._boxed = tuple[annotation]  # in a box, dataclasses take our config too
        self._stored: TypeAdapter[tuple[Any]] = TypeAdapter(self._boxed, config=_STORED)
        self._stored.rebuild(raise_errors=True)

    @cached_property
    def _live(self) -> TypeAdapter[tuple[Any]]:
        return TypeAdapter(self._boxed)

    def _is_own_stored_form(self, value: Any) -> bool:
        """True of the commonest values, such as ids and counts, which pydantic would hand back unchanged."""
        kind = type(value)
        if kind is not self.annotation and self.annotation is not Any:
            return False
        if kind is str:
            return bool(value.isascii() and len(value) < MAX_VALUE_BYTES // _LONGEST_ESCAPE)
        return kind is bool or value is None or (kind is int and value.bit_length() < 64)

    def validate(self, value: Any) -> Any:
        if self._is_own_stored_form(value):
            return value
        if hasattr(type(value), "__next__"):
            raise Unstorable("it is an iterator; make it a list")
        try:
            return value if self.annotation is Any else _repeatable(self._live.validate_python((value,))[0])
        except Exception as error:
            raise Unstorable(_explain(error)) from None

    def dump(self, value: Any) -> Any:
        """The stored form of a valid value, once it is sure to load again as it was."""
        if value is None or self._is_own_stored_form(value):
            return value
        if isinstance(value, str | bytes) and len(value) > MAX_VALUE_BYTES:
            raise Unstorable("it is over the limit of 1 MiB")
        try:
            has_sets = _check_parts(value)
            text = self._as_json(value)
            if len(text) - len(b"[]") > MAX_VALUE_BYTES:
                raise Unstorable("it is over the limit of 1 MiB")
            if self.annotation is not Any:
                (rebuilt,) = self._stored.validate_json(text)
                if self._as_json(rebuilt) != text and rebuilt != value:
                    raise Unstorable("it would come back changed; see to its type's validators and aliases")
            stored = from_json(b"[" * _NESTING + text + b"]" * _NESTING)
            for _ in range(_NESTING + 1):
                stored = stored[0]
            return respell(stored, self._as_python(value)) if has_sets else stored
        except Exception as error:
            raise Unstorable(_explain(error)) from None

    def store(self, value: Any) -> Any:
        return value if self._is_own_stored_form(value) else self.dump(self.validate(value))

    def load(self, stored: Any) -> Any:
        """A fresh copy each time, so that nobody can change what another sees."""
        if self._is_own_stored_form(stored) or (self.annotation is Any and not isinstance(stored, dict | list)):
            return stored
        try:
            return _repeatable(self._stored.validate_json(to_json((stored,)))[0])
        except Exception as error:
            raise Unstorable(_explain(error)) from None

    def restore(self, stored: Any, loaded: Any) -> Any:
        """The stored form of what `load` made of another type's value, so that the ledger holds what is passed."""
        try:
            return self.dump(loaded)
        except Unstorable:
            return stored

    def comparable(self, stored: Any) -> Any:
        """The same for equal values, however each was written."""
        if stored is None or self._is_own_stored_form(stored):
            return stored
        return respell(stored, self._as_python(self.load(stored)), scalars=True)

    def _as_json(self, value: Any) -> bytes:
        return self._stored.dump_json((value,), by_alias=True, round_trip=True, warnings=False)

    def _as_python(self, value: Any) -> Any:
        try:
            return self._stored.dump_python((value,), by_alias=True, round_trip=True, warnings=False)[0]
        except TypeError:  # a set of models, which become dicts
            return value


_of_class = lru_cache(maxsize=256)(Codec)


def codec_for(annotation: Any) -> Codec:
    return _of_class(annotation) if isinstance(annotation, type) else Codec(annotation)


def untyped() -> Codec:
    return _of_class(Any)


def is_secret(annotation: Any) -> bool:
    """True of a secret type, optional or annotated; not of something that merely holds one."""
    origin = get_origin(annotation)
    if isinstance(origin or annotation, type) and issubclass(origin or annotation, SECRETS):
        return True
    inner = get_args(annotation)
    return (origin is Annotated or type(None) in inner) and any(map(is_secret, inner))


def holds_bytes(annotation: Any) -> bool:
    return annotation is bytes or any(map(holds_bytes, get_args(annotation)))


def _check_parts(value: Any) -> bool:
    """Looks at the value itself, since a serializer may show or mask a secret as it likes. True if it holds a set."""
    has_sets = False
    for part in parts(value):
        if isinstance(part, SECRETS):
            raise Unstorable("it holds a secret")
        if hasattr(type(part), "__next__"):
            raise Unstorable("it holds an iterator, which storing would use up; make that a list")
        has_sets = has_sets or isinstance(part, set | frozenset)
    return has_sets


def _repeatable(value: Any) -> Any:
    """Pydantic makes an iterator of whatever is annotated `Iterable`."""
    return list(value) if hasattr(type(value), "__next__") else value


def _explain(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    return describe_invalid(error, skip=1)


def describe_invalid(error: ValidationError, skip: int = 0) -> str:
    found = ((".".join(map(str, each["loc"][skip:])), each["msg"]) for each in error.errors(include_input=False)[:5])
    return "; ".join(f"{place}: {message}" if place else message for place, message in found)
