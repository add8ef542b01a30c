"""Converts values to their stored form and back, and checks them against an annotation.

The stored form is JSON data with type tags (see `encoding`). Format 1 had no tags, so an untagged form is read as
JSON of the annotated type.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from amends.core.spec import MAX_VALUE_BYTES
from amends.core.values import TAG, plain, verbatim
from amends.values.classes import has_serializer, mentioned, name_of
from amends.values.contents import SECRETS as SECRETS
from amends.values.contents import Unstorable as Unstorable
from amends.values.contents import check_parts, comparable, respell, same
from amends.values.decoding import Decoder, keep_unset, tags
from amends.values.encoding import could_be_masked, encode

_UNTAGGED = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="strings")
_LONGEST_ESCAPE = len(r"\u0000")
_TAG_IN_JSON = f'"{TAG}":'.encode()
_TOO_LARGE = "it is over the limit of 1 MiB"
_CHANGED = (
    "it would come back changed; see to its type's validators and serializers,"
    " and to private attributes and excluded fields, which are not stored"
)


class Codec:
    """Validates, stores and loads the values of one annotation. Raises pydantic's own error if that has no schema."""

    _public = False

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self._boxed = tuple[annotation]  # Inside a tuple, dataclasses take the adapter's config too.
        self._json: TypeAdapter[tuple[Any]] = TypeAdapter(self._boxed, config=_UNTAGGED)
        self._json.rebuild(raise_errors=True)

    @cached_property
    def _live(self) -> TypeAdapter[tuple[Any]]:
        return TypeAdapter(self._boxed)

    @cached_property
    def _classes(self) -> list[type]:
        parts = mentioned(self.annotation, into_models=True)
        return [part for part in parts if isinstance(part, type) and part.__module__ not in ("builtins", "typing")]

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._classes)

    @cached_property
    def _has_serializer(self) -> bool:
        return has_serializer(self.annotation)

    def _is_own_stored_form(self, value: Any) -> bool:
        """Whether the value is stored as it is. The commonest are, such as ids and counts, so they skip pydantic."""
        kind = type(value)
        if kind is not self.annotation and self.annotation is not Any:
            return False
        if kind is str:
            return bool(value.isascii() and len(value) < MAX_VALUE_BYTES // _LONGEST_ESCAPE)
        return kind is bool or value is None or (kind is int and value.bit_length() < 64)

    def validate(self, value: Any) -> Any:
        """Returns the value as its annotation makes it. An instance of a subclass stays one, if it can be stored."""
        if self._is_own_stored_form(value):
            return value
        if hasattr(type(value), "__next__"):
            raise Unstorable("it is an iterator; make it a list")
        try:
            valid = self._validated(value)
        except Exception as error:
            raise Unstorable(_explain(error)) from None
        if valid is value:
            return valid
        with suppress(Exception):
            if not same(value, valid) and same(value, valid, or_base=True):
                self.dump(value)
                return value
        return valid

    def dump(self, value: Any) -> Any:
        """Returns the first stored form of a valid value that is sure to load again as it was."""
        if value is None or self._is_own_stored_form(value):
            return value
        if isinstance(value, str | bytes) and len(value) > MAX_VALUE_BYTES:
            raise Unstorable(_TOO_LARGE)
        forms: list[Callable[[Any], Any]] = []
        if not (self._has_serializer and could_be_masked(value)):
            forms += (encode, lambda value: verbatim(encode(value, depth=1)))
        if self.annotation is not Any:  # The annotation may know a type that has no tag, and its form is smaller.
            forms += (self._untagged, partial(self._untagged, exclude_unset=True))
        reason = None
        for form in forms:
            try:
                stored = form(value)
                text = to_json(stored)
                if len(text) > MAX_VALUE_BYTES:
                    raise Unstorable(_TOO_LARGE)
                if (self.annotation is Any and not _has_tags(text)) or same(
                    value, self.load(stored), public=self._public
                ):
                    return stored
                raise Unstorable(_CHANGED)
            except Exception as error:
                reason = reason or _explain(error)
        raise Unstorable(reason)

    def store(self, value: Any) -> Any:
        return value if self._is_own_stored_form(value) else self.dump(self.validate(value))

    def load(self, stored: Any) -> Any:
        """Returns a fresh copy of the value each time, so that nobody can change what another sees."""
        if self._is_own_stored_form(stored):
            return stored
        try:
            if self.annotation is Any:
                return Decoder(()).decode(stored)
            if type(stored) is dict and TAG in stored:
                return self._rebuilt(stored)
            text = to_json((stored,))
            return self._rebuilt(stored) if _has_tags(text) else _repeatable(self._json.validate_json(text)[0])
        except Exception as error:
            raise Unstorable(_explain(error)) from None

    def restore(self, stored: Any, loaded: Any) -> Any:
        """Returns the stored form of what `load` made of another type's value, so the ledger holds what is passed."""
        if loaded is stored:
            return stored
        with suppress(Exception):  # If it is written just as it was read, it is known to load as it is.
            if to_json(encode(loaded)) == to_json(stored):
                return stored
        try:
            return self.dump(loaded)
        except Unstorable:
            return stored

    def comparable(self, stored: Any, format: int = 2) -> Any:
        """Returns the same data for equal values, however each was written. Format 1 did not tell classes apart."""
        if stored is None or self._is_own_stored_form(stored):
            return stored
        if format == 1:
            stored = self.untagged(stored)
            with suppress(Unstorable):  # Format 1 could not have held this value.
                return respell(stored, self._as_python(self.load(stored)), scalars=True)
            return stored
        if self.annotation is not Any and not _has_tags(to_json(stored)):
            stored = self.restore(stored, self.load(stored))
        spelled = comparable(stored)
        is_annotated_class = type(spelled) is dict and spelled.get(TAG) == getattr(self.annotation, "__qualname__", "")
        # The name is dropped, so that a deploy can rename the annotated class.
        return spelled["value"] if is_annotated_class else spelled

    def matches(self, recorded: Any, stored: Any, format: int) -> bool:
        """Whether a value that is given again equals the one that a run of that format recorded."""
        if recorded == stored:
            return True
        format = 2 if _has_tags(to_json(recorded)) else format
        with suppress(Unstorable):
            return bool(self.comparable(recorded, format) == self.comparable(stored, format))
        return False

    def would_misread(self, source: "Codec") -> bool:
        """Whether this type would take the untagged text of `source` for base64."""
        return holds_bytes(self.annotation) and not holds_bytes(source.annotation)

    def read_by(self, reader: "Codec") -> "Codec":
        """Returns a codec of this type whose stored values mean the same to that reader."""
        return TextCodec(self.annotation) if reader.would_misread(self) else self

    def class_of(self, stored: dict[str, Any]) -> Any:
        """Returns the class of a stored record. It is rebuilt only if the annotation does not name that class."""
        if "class" not in stored or TAG not in stored:
            return self.annotation
        return next((cls for cls in self._classes if name_of(cls) == stored["class"]), None) or type(self.load(stored))

    def for_results(self) -> "Codec":
        """Returns a codec that stores a model without its private attributes and excluded fields."""
        codec = copy.copy(self)
        codec._public = True
        return codec

    def untagged(self, stored: Any) -> Any:
        """Returns a stored value as format 1 wrote it, for comparing it with one that format 1 did write."""
        if not _has_tags(to_json(stored)):
            return stored
        try:
            return self._untagged(self.load(stored))
        except (Unstorable, ValueError):
            return plain(stored)

    def _validated(self, value: Any) -> Any:
        return value if self.annotation is Any else _repeatable(self._live.validate_python((value,))[0])

    def _rebuilt(self, stored: Any) -> Any:
        """Returns the stored value itself if the annotation accepts it, and otherwise converts its data."""
        try:
            value = self._decoder.decode(stored)
        except Exception as error:
            return self._as_renamed(stored, error)
        try:
            valid = self._validated(value)
        except ValidationError:
            return self._converted(stored)
        return value if same(value, valid, or_base=True) else valid

    def _as_renamed(self, stored: Any, error: Exception) -> Any:
        """Lets the annotation supply classes that a deploy has renamed, but never a base class or a bare dict."""
        annotated = {name_of(cls) for cls in self._classes}
        strangers = (tag for tag in tags(stored) if "bases" in tag and tag["class"] not in annotated)
        if not any(annotated.intersection(tag["bases"]) for tag in strangers):
            value = self._converted(stored)
            if _count_classes(encode(value)) >= _count_classes(stored):
                return value
        raise error

    def _converted(self, stored: Any) -> Any:
        """Fits a value of one type to another, such as a model to a dict, or a UUID to text."""
        try:
            value = self._validated(Decoder((), as_data=True).decode(stored))
        except ValidationError:
            if any(tag[TAG] in ("bytes", "bytearray") for tag in tags(stored)):
                raise  # The base64 of bytes must not pass for text.
            value = _repeatable(self._json.validate_json(to_json((plain(stored),)))[0])
        keep_unset(stored, value)
        return value

    def _untagged(self, value: Any, exclude_unset: bool = False) -> Any:
        """Returns the JSON that the annotation's own serializer writes."""
        check_parts(value)
        options: dict[str, Any] = {"by_alias": True, "round_trip": True, "exclude_unset": exclude_unset}
        (stored,) = from_json(self._json.dump_json((value,), warnings=False, **options))
        return encode(respell(stored, self._as_python(value, exclude_unset)))

    def _as_python(self, value: Any, exclude_unset: bool = False) -> Any:
        options: dict[str, Any] = {"by_alias": True, "round_trip": True, "exclude_unset": exclude_unset}
        try:
            return self._json.dump_python((value,), warnings=False, **options)[0]
        except TypeError:  # A set of models cannot be dumped, since they become dicts.
            return value


class TextCodec(Codec):
    """Stores a value that a `bytes` parameter will read, which would take untagged text for base64."""

    def store(self, value: Any) -> Any:
        return as_text(super().store(value))


def as_text(stored: Any) -> Any:
    """Returns a stored form whose text no annotation will take for base64."""
    return stored if stored is None or _has_tags(to_json(stored)) else verbatim(stored)


_of_class = lru_cache(maxsize=256)(Codec)


def codec_for(annotation: Any) -> Codec:
    return _of_class(annotation) if isinstance(annotation, type) else Codec(annotation)


def untyped() -> Codec:
    return _of_class(Any)


def is_secret(annotation: Any) -> bool:
    """Whether the annotation is a secret type, perhaps optional or annotated. One that merely holds a secret is not."""
    origin = get_origin(annotation)
    if isinstance(origin or annotation, type) and issubclass(origin or annotation, SECRETS):
        return True
    inner = get_args(annotation)
    return (origin is Annotated or type(None) in inner) and any(map(is_secret, inner))


def holds_bytes(annotation: Any) -> bool:
    return any(part is bytes for part in mentioned(annotation, into_models=False))


def _has_tags(text: bytes) -> bool:
    return _TAG_IN_JSON in text


def _count_classes(stored: Any) -> int:
    return sum("class" in tag for tag in tags(stored))


def _repeatable(value: Any) -> Any:
    """Turns an iterator into a list, since pydantic makes an iterator of whatever is annotated `Iterable`."""
    return list(value) if hasattr(type(value), "__next__") else value


def _explain(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    return describe_invalid(error, skip=1)


def describe_invalid(error: ValidationError, skip: int = 0) -> str:
    found = ((".".join(map(str, each["loc"][skip:])), each["msg"]) for each in error.errors(include_input=False)[:5])
    return "; ".join(f"{place}: {message}" if place else message for place, message in found)
