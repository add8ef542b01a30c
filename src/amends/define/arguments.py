"""A call's arguments in their stored form, and the identity that they give the call.

The stored form has an entry for each argument that was passed, and for each default that was not. Only an argument
that was passed and may be recorded is stored by value. Any other entry is withheld, and says one of three things:

    default:DIGEST   nobody passed it, and this was its default
    secret:DIGEST    this value was passed
    object:          a client or the like was passed, which has no value to compare
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

from pydantic import BaseModel

from amends.core.values import TAG, is_withheld, withheld
from amends.define.function import REQUIRED
from amends.errors import InvalidInput
from amends.values.codec import SECRETS, Codec, Unstorable
from amends.values.contents import parts
from amends.values.digests import OPAQUE, SCALARS, digest, spell

SELF = ("self", "cls")
_OPAQUE = digest(OPAQUE)
_DEFAULTS_BEGIN = "."


def kind_of(entry: Any) -> str:
    """Returns "default", "secret" or "object" for a withheld entry, and otherwise "value"."""
    return str(entry["digest"]).partition(":")[0] if is_withheld(entry) else "value"


def without_defaults(fingerprint: str) -> str:
    """Returns the part of a fingerprint that stays the same when a deploy changes a default."""
    return fingerprint.partition(_DEFAULTS_BEGIN)[0]


def digest_defaults(parameters: Mapping[str, Any]) -> dict[str, str]:
    """Digests each parameter's default. It is called when a tool is defined, before a call can change a mutable one."""
    return {name: digest(spell(default)) for name, default in parameters.items() if default is not REQUIRED}


class ToolParameters(Protocol):
    """What a tool declares about its parameters."""

    name: str
    where: str
    default_digests: dict[str, str]

    @property
    def parameters(self) -> Mapping[str, Any]: ...

    @property
    def unrecorded(self) -> frozenset[str]: ...

    @property
    def injected(self) -> frozenset[str]: ...

    def codec(self, name: str) -> Codec: ...


class Arguments:
    """Stores and compares one tool's arguments in one run. `salt` is the run's nonce, so its digests fit no other."""

    __slots__ = ("salt", "tool")

    def __init__(self, tool: ToolParameters, salt: str) -> None:
        self.tool, self.salt = tool, salt

    def store(
        self, given: Mapping[str, Any], inherited: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the stored form of a call's arguments, and the unrecorded values that were passed.

        `inherited` holds entries that are in their stored form already.
        """
        tool, stored, unrecorded = self.tool, {}, {}
        for name, value in {**tool.parameters, **given}.items():
            if inherited and name in inherited:
                stored[name] = inherited[name]
            elif name not in given:
                if value is not REQUIRED:
                    stored[name] = self._default_entry(name)
                elif name not in tool.unrecorded:
                    raise InvalidInput(f"{tool.where} was not called: its argument {name!r} is missing")
            elif name in tool.unrecorded or isinstance(value, SECRETS):
                unrecorded[name] = value
                if name not in SELF:
                    stored[name] = self._unrecorded_entry(name, value)
            else:
                try:
                    stored[name] = tool.codec(name).store(value)
                except Unstorable as error:
                    if value is not tool.parameters.get(name, REQUIRED):
                        raise InvalidInput(
                            f"{tool.where} was not called: its argument {name!r} is refused: {error}"
                        ) from None
                    # It is the default itself, such as a sentinel, which the function still has.
                    stored[name] = self._default_entry(name)
        return stored, unrecorded

    def fingerprint(self, stored: Mapping[str, Any]) -> str:
        """Returns text that equal calls under one signature share, in any process, with or without spelled defaults."""
        tool, passed, defaults = self.tool, {}, {}
        for name, entry in stored.items():
            if name in tool.default_digests and self.is_default(name, entry):
                defaults[name] = self._default(name)
            elif not is_withheld(entry):
                passed[name] = tool.codec(name).comparable(entry)
            elif kind_of(entry) == "secret":
                passed[name] = entry
        fingerprint = digest(tool.name, passed)
        return f"{fingerprint}{_DEFAULTS_BEGIN}{digest(defaults)[:16]}" if defaults else fingerprint

    def required_parts(self, stored: Mapping[str, Any], format: int) -> list[str]:
        """Returns a digest that equal calls share, whatever their defaults were, and any other that twins share."""
        tool = self.tool
        required = tool.parameters.keys() - tool.default_digests.keys() - tool.unrecorded
        clear = {name: stored[name] for name in required if name in stored and not is_withheld(stored[name])}
        forms = [clear] if (all_set := _with_all_set(clear)) == clear else [clear, all_set]
        return [digest({name: self._comparable(name, form[name], format) for name in form}) for form in forms]

    def as_today(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Returns earlier arguments as today's classes store them, so that a newly added field has its default."""
        stored = dict(earlier)
        for name, entry in earlier.items():
            if type(entry) in (dict, list) and not is_withheld(entry):
                with suppress(Unstorable):
                    codec = self.tool.codec(name)
                    stored[name] = codec.restore(entry, codec.load(entry))
        return stored

    def are_equal(self, earlier: Mapping[str, Any], today: Mapping[str, Any], format: int) -> bool:
        """Tells whether a call repeats one that was stored in that format, perhaps under another signature."""
        return not any(self._differences(self.as_today(earlier), today, format))

    def twin_differences(self, earlier: Mapping[str, Any], today: Mapping[str, Any], format: int) -> list[str]:
        """Names the arguments in which two calls differ, if only by unrecorded values or by which fields are set."""
        earlier = self.as_today(earlier)
        names = sorted(self._differences(earlier, today, format))
        clear = {name for name in names if "secret" not in (kind_of(earlier.get(name)), kind_of(today.get(name)))}
        return (
            [] if clear.intersection(self._differences(_with_all_set(earlier), _with_all_set(today), format)) else names
        )

    def _differences(self, earlier: Mapping[str, Any], today: Mapping[str, Any], format: int) -> Iterator[str]:
        for name in earlier.keys() | today.keys():
            kinds = {kind_of(each[name]) for each in (earlier, today) if name in each}
            if kinds == {"default"} or "object" in kinds:  # Neither is part of a call's identity.
                continue
            if name not in today:
                equal = False
            elif name not in earlier:  # It is a new parameter, or a secret, of which format 1 kept no trace.
                equal = self.is_default(name, today[name]) or (format == 1 and kinds == {"secret"})
            elif kinds == {"value"}:
                equal = self._comparable(name, earlier[name], format) == self._comparable(name, today[name], format)
            elif kinds == {"default", "value"} and is_withheld(today[name]):
                equal = self.is_default(name, earlier[name], format)
            else:
                equal = self._digest(name, earlier[name]) == self._digest(name, today[name])
            if not equal:
                yield name

    def is_default(self, name: str, entry: Any, format: int = 2) -> bool:
        """Tells whether an entry stands for the value that is the parameter's default today."""
        if name not in self.tool.default_digests:
            return False
        if is_withheld(entry):
            return self._digest(name, entry) == self._default(name)
        try:
            default = self.tool.codec(name).store(self.tool.parameters[name])
        except Unstorable:
            return False
        return bool(self._comparable(name, entry, format) == self._comparable(name, default, format))

    def comparable(self, name: str, entry: Any) -> Any:
        """Returns a form that equal arguments share, whether or not they spell out a default."""
        if self.is_default(name, entry):
            return self._default_entry(name)
        return entry if is_withheld(entry) else self.tool.codec(name).comparable(entry)

    def is_opaque(self, name: str, entry: Any) -> bool:
        """Tells whether an entry stands for a default that has no value to compare, such as a sentinel."""
        return self._digest(name, entry) == digest(self.salt, _OPAQUE)

    def is_secret(self, name: str, entry: Any, value: Any) -> bool:
        """Tells whether `value` is the one that a `secret` entry stands for."""
        return bool(self._unrecorded_entry(name, value) == entry)

    def _default(self, name: str) -> str:
        return digest(self.salt, self.tool.default_digests[name])

    def _default_entry(self, name: str) -> Any:
        return withheld(f"default:{self._default(name)}")

    def _unrecorded_entry(self, name: str, value: Any) -> Any:
        """Returns an unrecorded value's entry. A framework's state and a client change, so neither is digested."""
        if name in self.tool.injected:
            counted = OPAQUE
        elif value is None or isinstance(value, (*SCALARS, BaseModel, tuple)):
            counted = spell(value)
        else:
            counted = spell(value) if _is_record_with_secret(value) else OPAQUE
        if counted is not OPAQUE:
            return withheld(f"secret:{digest(self.salt, digest(counted))}")
        return self._default_entry(name) if value is self.tool.parameters.get(name, REQUIRED) else withheld("object:")

    def _digest(self, name: str, entry: Any) -> str:
        if is_withheld(entry):
            return str(entry["digest"]).partition(":")[2]
        try:
            spelled = spell(self.tool.codec(name).load(entry))
        except Unstorable:
            spelled = OPAQUE
        return digest(self.salt, digest(entry if spelled is OPAQUE else spelled))

    def _comparable(self, name: str, entry: Any, format: int) -> Any:
        try:
            return self.tool.codec(name).comparable(entry, format=format)
        except Unstorable:  # It does not fit today's type.
            return entry


def _is_record_with_secret(value: Any) -> bool:
    return any(isinstance(part, SECRETS) for part in parts(value))


def _with_all_set(stored: Any) -> Any:
    """Returns a stored form in which every field of every model counts as set."""
    if type(stored) is list:
        return [_with_all_set(each) for each in stored]
    if type(stored) is not dict:
        return stored
    marks = ("unset", "generated") if TAG in stored else ()
    return {name: _with_all_set(each) for name, each in stored.items() if name not in marks}
