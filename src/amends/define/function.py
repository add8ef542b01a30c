"""A user's function: its parameters, their types, and calling it by name."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CoroutineType, SimpleNamespace
from typing import Any, get_type_hints

from pydantic import PydanticUndefinedAnnotation, PydanticUserError
from pydantic.fields import FieldInfo

from amends.define.lazy import completed, is_generator
from amends.errors import DefinitionError
from amends.values.codec import Codec, codec_for

REQUIRED = inspect.Parameter.empty


class Unresolved(DefinitionError):
    """An annotation names something that is not defined, or not yet."""


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def signature(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Returns a function's signature, even if an annotation names something that is not defined yet."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(fn, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn, follow_wrapped=follow_wrapped)


class Function:
    returned_awaitable = False  # It is set once a call shows that this plain function stands for an async one.

    def __init__(self, fn: Callable[..., Any], where: str) -> None:
        if not callable(fn):
            raise DefinitionError(f"{where} must be a function, not {fn!r}")
        if is_generator(fn):
            raise DefinitionError(f"{where} is a generator function, whose body a call would not run; return a list")
        try:
            self.signature = signature(fn)
        except ValueError:
            raise DefinitionError(f"{where} has no signature to fill by name; wrap it in a function") from None
        self.fn, self.where, self.is_async = fn, where, is_async(fn)
        self.wraps_async = is_async(inspect.unwrap(fn, stop=is_async))
        every = self.signature.parameters.values()
        self.parameters = {p.name: _default(p) for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.pinned: Mapping[str, Any] = _pinned(fn)
        self.defaults = {name: default for name, default in self.parameters.items() if name not in self.pinned}
        self.takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in every)
        self._positional = [p.name for p in every if p.kind is p.POSITIONAL_ONLY]
        self._written = {p.name: p.annotation for p in every} | {"return": self.signature.return_annotation}
        self._locals = _classes_in_scope() if any(isinstance(each, str) for each in self._written.values()) else {}
        self._codecs: dict[str, Codec | None] = {}

    def annotation(self, name: str) -> Any:
        written = self._written.get(name, REQUIRED)
        if written is REQUIRED:
            return Any
        origin = inspect.unwrap(self.fn.func if isinstance(self.fn, partial) else self.fn)
        module = sys.modules.get(getattr(origin, "__module__", ""))
        namespace = getattr(origin, "__globals__", None) or getattr(module, "__dict__", {})
        try:
            holder = SimpleNamespace(__annotations__={name: written})
            return get_type_hints(holder, namespace, self._locals, include_extras=True)[name]
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            fix = "define or import it at run time"
            raise Unresolved(f"{self.where}: cannot resolve the annotation of {name!r} ({error}); {fix}") from None

    def codec(self, name: str) -> Codec | None:
        """Returns the codec for a parameter or for "return", or None if its type cannot be stored."""
        if name not in self._codecs:
            try:
                self._codecs[name] = codec_for(self.annotation(name))
            except PydanticUndefinedAnnotation as error:
                raise Unresolved(f"{self.where}: the type of {name!r} is incomplete ({error.message})") from None
            except PydanticUserError:
                self._codecs[name] = None
        return self._codecs[name]

    def codec_or(self, name: str, other: Codec) -> Codec:
        """Returns the parameter's own codec if it states a type that can be stored, and else `other`."""
        try:
            own = self.codec(name)
        except Unresolved:
            return other
        return other if own is None or own.annotation in (Any, object) else own

    def hidden_pins(self) -> dict[str, Any]:
        """Returns the values that a partial pins by position or for `**kwargs`, which its signature does not show."""
        pins = {name: value for name, value in self.pinned.items() if name not in self.parameters}
        fn: Any = self.fn
        while isinstance(fn := inspect.unwrap(fn, stop=lambda each: isinstance(each, partial)), partial):
            pins |= signature(fn.func).bind_partial(*fn.args).arguments
            fn = fn.func
        return pins

    def bind(self, values: Mapping[str, Any]) -> Callable[[], Any]:
        keywords, names = dict(values), self._positional
        while names and names[-1] not in keywords:
            names = names[:-1]
        positional = [keywords.pop(name, self.defaults[name]) for name in names] if names else ()
        return partial(self._call, positional, keywords)

    def _call(self, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        value = completed(self.fn(*positional, **keywords), self.fn, self.where)
        if type(value) is CoroutineType:
            self.returned_awaitable = True
        return value


def _default(parameter: inspect.Parameter) -> Any:
    """Returns a parameter's default. Under `validate_call`, a pydantic `Field` stands for its own default."""
    default = parameter.default
    is_field = type(default) is FieldInfo and not default.is_required() and default.default_factory is None
    return default.default if is_field else default


def _pinned(fn: Callable[..., Any]) -> dict[str, Any]:
    """Returns the keywords that a partial fixes. Its signature shows them as defaults, but no name fills them."""
    fn = inspect.unwrap(fn, stop=lambda each: isinstance(each, partial))
    return {**_pinned(fn.func), **fn.keywords} if isinstance(fn, partial) else {}


def _classes_in_scope() -> dict[str, Any]:
    """Returns the classes local to the code that is declaring a step, which its string annotations may name."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("amends.define"):
        frame = frame.f_back
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    return {name: value for name, value in frame.f_locals.items() if isinstance(value, type)}
