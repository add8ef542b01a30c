"""`Saga`: steps chosen beforehand, and where each one's arguments come from."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, Unpack

from pydantic import BaseModel, ValidationError

from amends.core.spec import MAX_STEPS, StepSpec
from amends.define import options as checks
from amends.define.arguments import SELF
from amends.define.captures import Captures
from amends.define.function import REQUIRED, Function, Unresolved
from amends.define.options import Duration, StepOptions
from amends.define.tool import Tool, tool_of
from amends.errors import DefinitionError, InvalidInput
from amends.values.codec import Codec, Unstorable, as_text, codec_for, describe_invalid, holds_bytes, untyped

_Steps = dict[str, tuple[int, Tool]]  # It gives each step's position and tool, by the step's name.


def _with_step(parts: tuple[_Steps, ...], added: _Steps) -> tuple[_Steps, ...]:
    """Returns the parts with one more step, changing none of them, since other sagas hold them too.

    Parts of equal size are merged, so that a step is copied once per doubling of the saga, not once per later step.
    """
    while parts and len(parts[-1]) <= len(added):
        parts, added = parts[:-1], parts[-1] | added
    return (*parts, added)


class Saga:
    """A list of steps. It is immutable, so `step` returns a new saga, and one serves any number of runs and threads."""

    def __init__(
        self,
        name: str,
        *,
        input: type[BaseModel] | None = None,
        version: int = 1,
        parallel: bool = False,
        deadline: Duration | None = None,
    ) -> None:
        self.name = checks.label("a saga's name", name)
        where = f"saga {name!r}"
        if input is not None and not (isinstance(input, type) and issubclass(input, BaseModel)):
            raise DefinitionError(f"{where}: input must be a pydantic model class, not {input!r}")
        self.input = input
        self.version: int = checks.of_type(where, "version", version, int)
        self.parallel: bool = checks.of_type(where, "parallel", parallel, bool)
        self.deadline = None if deadline is None else checks.seconds(where, "deadline", deadline)
        self._steps: tuple[_Steps, ...] = ()
        self._count = 0
        self._implied_pivot: str | None = None

    def __repr__(self) -> str:
        return f"Saga({self.name!r}, version={self.version}, steps={list(self.tools)})"

    def step(self, name: str, run: Callable[..., Any], **options: Unpack[StepOptions]) -> "Saga":
        """Adds a step. A decorated tool brings its options, and keywords override them."""
        where = f"step {checks.label('the name of a step', name)!r} of saga {self.name!r}"
        if self._earlier(name):
            raise DefinitionError(f"{where}: that name is already taken; choose another")
        if self._count >= MAX_STEPS:
            raise DefinitionError(f"{where}: a run has at most {MAX_STEPS:,} steps; split the saga")
        if options.get("defer"):
            raise DefinitionError(f"{where}: defer is for scopes; in a saga, put the step last")
        tool = self._tool(name, where, run, options)
        if self._implied_pivot and tool.undo and not tool.corrects:
            raise DefinitionError(
                f"{where} could never be compensated, because {self._implied_pivot!r} before it cannot be undone."
                f" Move it earlier, or give {self._implied_pivot!r} pivot=True if that is what you mean"
            )
        with suppress(Unresolved):
            self._check_fillable(tool, self._count, None if self.input is None else self.input.model_fields)

        extended = copy.copy(self)
        # The cached properties are left behind, since they describe the shorter saga.
        extended.__dict__ = {key: value for key, value in vars(self).items() if not hasattr(Saga, key)}
        extended._steps = _with_step(self._steps, {name: (self._count, tool)})
        extended._count += 1
        if any(each.pivot for each in (tool, *tool.alternatives)):
            extended._implied_pivot = None if tool.options.get("pivot") else name
        return extended

    def _tool(self, name: str, where: str, run: Callable[..., Any], options: Mapping[str, Any]) -> Tool:
        if decorated := tool_of(run):
            inherited = dict(decorated.options)
            if "compensate" in options or "correct" in options:
                inherited |= {"compensate": None, "correct": None}
            tool = Tool(decorated.name, where, decorated.action.function.fn, {**inherited, **options})
            tool.owner, tool.owner_captures, tool.inner = decorated.owner, decorated.owner_captures, decorated.inner
        else:
            tool = Tool(f"{self.name}/{name}", where, run, options)
        tool.alternatives = tuple(map(copy.copy, tool.alternatives))
        for other in tool.alternatives:
            other.owner = tool.owner if other.owner is None else other.owner
        if "depends_on" in options:
            for earlier in tool.depends_on:
                if not self._earlier(earlier):
                    choices = ", ".join(self.tools) or "none"
                    raise DefinitionError(f"{where}: depends_on names {earlier!r}; the earlier steps are: {choices}")
        elif tool.depends_on:  # A decorator's `depends_on` names tools, not steps.
            named = tool.depends_on
            tool.depends_on = tuple(step for step, each in self.tools.items() if step in named or each.name in named)
        return tool

    def _find(self, name: str) -> tuple[int, Tool | None]:
        for part in self._steps:
            if name in part:
                return part[name]
        return MAX_STEPS, None

    def _earlier(self, name: str, than: int | None = None) -> Tool | None:
        index, tool = self._find(name)
        return tool if index < (self._count if than is None else than) else None

    @cached_property
    def tools(self) -> Mapping[str, Tool]:
        return {name: tool for part in self._steps for name, (_, tool) in part.items()}

    @cached_property
    def captures(self) -> Captures:
        parts = {name: tool.captures for name, tool in self.tools.items()}
        for name, tool in self.tools.items():
            options = enumerate((tool, *tool.alternatives))
            parts |= {f"{name}#{number}": each.owner_captures for number, each in options if each.owner_captures}
        return Captures.joined(parts)

    @staticmethod
    def _wanted(tool: Tool) -> Iterator[tuple[Function, str]]:
        """Yields the parameters that are filled from the input or from earlier results."""
        if tool.args is not None:
            yield from ((tool.args, name) for name in tool.args.defaults)
            return
        for each in (tool, *tool.alternatives):
            function = each.action.function
            yield from ((function, name) for name in function.defaults if name not in each.unrecorded)

    def _check_fillable(self, tool: Tool, index: int, fields: Collection[str] | None) -> None:
        for function, name in self._wanted(tool) if fields is not None else ():
            if function.defaults[name] is REQUIRED and name not in (fields or ()) and not self._earlier(name, index):
                choices = ", ".join([*islice(self.tools, index), *(fields or ())]) or "nothing"
                raise InvalidInput(
                    f"{function.where} needs {name!r}, which is no input field or earlier step. It can name: {choices}."
                    " Add it to the input, rename it, or give it a default"
                )

    def source_codec(self, name: str, step: str) -> Codec:
        """Returns the codec of the value that fills a parameter of that name, as its source declares it."""
        if earlier := self._earlier(name, self._find(step)[0]):
            same = all(
                other.result_codec.annotation == earlier.result_codec.annotation for other in earlier.alternatives
            )
            return earlier.result_codec if same else untyped()
        return self._field_codecs.get(name) or untyped()

    @cached_property
    def _field_codecs(self) -> dict[str, Codec]:
        fields = self.input.model_fields if self.input else {}
        try:
            return {name: codec_for(field.annotation) for name, field in fields.items()}
        except TypeError as error:
            raise DefinitionError(f"saga {self.name!r}: its input has a field that cannot be stored: {error}") from None

    @cached_property
    def rules(self) -> dict[str, StepSpec]:
        if not self._count:
            raise DefinitionError(f"saga {self.name!r} has no steps; `step` returns a new saga, so keep its result")
        rules = {}
        for index, (step, tool) in enumerate(self.tools.items()):
            wanted = [name for _, name in self._wanted(tool)]
            for each in (tool, *tool.alternatives) if tool.args is None else ():
                each.inherited = {name: self.source_codec(name, step) for name in wanted}
            uses = tuple(dict.fromkeys(name for name in wanted if self._earlier(name, index)))
            for function, name in self._wanted(tool):
                if earlier := self._earlier(name, index):
                    for source in (earlier, *earlier.alternatives):
                        source.result_codec = source.result_codec.read_by(function.codec_or(name, untyped()))
            rules[step] = tool.rules(
                fills_arguments=bool(wanted or tool.args or tool.default_digests),
                depends_on=tuple(dict.fromkeys((*tool.depends_on, *uses))),
                uses=uses or None,
            )
        return rules

    @cached_property
    def _needs(self) -> list[tuple[Tool, list[str]]]:
        needs = []
        for tool in (each for step in self.tools.values() for each in (step, *step.alternatives)):
            required = {name for name, default in tool.parameters.items() if default is REQUIRED}
            hooks_self = (name for name in tool.named_by_hooks if name in SELF)
            if names := [*sorted(tool.unrecorded & (required | tool.named_by_hooks)), *hooks_self]:
                needs.append((tool, names))
        return needs

    def check_provided(self, provided: Collection[str]) -> None:
        _ = self.rules
        for tool, names in self._needs:
            tool.check_provided(names, provided)

    @cached_property
    def _readers(self) -> list[tuple[int, Tool, Function, str, Codec]]:
        """Lists every parameter that the input may fill."""
        return [
            (index, tool, function, name, function.codec_or(name, self._field_codecs.get(name) or untyped()))
            for index, tool in enumerate(self.tools.values())
            for function, name in self._wanted(tool)
            if not self._earlier(name, index)
        ]

    @cached_property
    def _unrecorded(self) -> dict[str, Tool]:
        read = {name for _, _, _, name, _ in self._readers}
        tools = (each for step in self.tools.values() for each in (step, *step.alternatives))
        return {name: tool for tool in tools for name in tool.unrecorded - read}

    def store_input(self, given: object) -> tuple[dict[str, Any], set[str]]:
        """Returns the input's stored form, checked against every step, and the fields that a default factory filled."""
        fields, generated = self._fields(given)
        stored = {}
        for name, value in fields.items():
            if name in self._unrecorded:
                raise InvalidInput(
                    f"{self._unrecorded[name].where}: {name!r} is never stored, but the input is; give it with provide="
                )
            try:
                codec = self._field_codecs.get(name) or untyped()
                stored[name] = None if value is None else codec.store(value)
            except Unstorable as error:
                is_live = "secret" in str(error) or "unknown type" in str(error)
                fix = "; pass secrets and clients with unrecorded= and provide=" if is_live else ""
                raise InvalidInput(f"saga {self.name!r}: the input {name!r} cannot be stored: {error}{fix}") from None
        checked: set[tuple[str, Codec]] = set()
        for index, tool, function, name, codec in self._readers:
            if name not in stored:
                if function.defaults[name] is REQUIRED:
                    self._check_fillable(tool, index, stored)
            elif (name, codec) not in checked:
                checked.add((name, codec))
                try:
                    if codec.would_misread(self._field_codecs.get(name) or untyped()):
                        stored[name] = as_text(stored[name])
                    codec.load(stored[name])
                except Unstorable as error:
                    raise InvalidInput(f"{function.where}: the input {name!r} is refused: {error}") from None
        return stored, generated

    def is_same_input(self, name: str, recorded: Any, stored: Any, format: int) -> bool:
        """Tells whether a field that is given again is the one that a run of that format began with."""
        own = self._field_codecs.get(name) or untyped()
        readers = (codec for *_, read, codec in self._readers if read == name and holds_bytes(codec.annotation))
        return any(codec.matches(recorded, stored, format) for codec in (own, *readers))

    def _fields(self, given: object) -> tuple[Mapping[str, Any], set[str]]:
        if dataclasses.is_dataclass(given) and not isinstance(given, type):
            given = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
        if self.input is not None:
            try:
                given = self.input.model_validate({} if given is None else given)
            except ValidationError as error:
                raise InvalidInput(f"saga {self.name!r}: its input is refused: {describe_invalid(error)}") from None
        if isinstance(given, BaseModel):
            made = {name for name, field in type(given).model_fields.items() if field.default_factory}
            return dict(given), made - given.model_fields_set
        if given is None or (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
            return given or {}, set()
        raise InvalidInput(
            f"saga {self.name!r}: the input must map field names to values, not be a {type(given).__name__}"
        )
