"""`Tool`: a function with its checked options. A saga's step and a decorated function each have one."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, get_args

from amends.core.spec import Choice, Compensability, StepSpec
from amends.define import options as checks
from amends.define.arguments import SELF, Arguments, digest_defaults
from amends.define.call import Call
from amends.define.captures import Captures
from amends.define.frameworks import is_context
from amends.define.function import REQUIRED, Function, Unresolved
from amends.define.options import CallOptions, Compensation, StepOptions
from amends.errors import DefinitionError, InvalidInput
from amends.values.codec import Codec, is_secret, untyped
from amends.values.shapes import result_shape

SPECIAL = ("result", "snapshot", "error", "report")
_STEP_HOOKS = ("idempotency_key", "target", "snapshot", "record", "external_id")
_UNDOING: dict[str, tuple[str | None, ...]] = {
    "mitigable": ("correct",),
    "irreversible": (None, "correct"),
    "read_only": (None,),
}
_SEES_RESULT = ("verify", "record", "external_id")
_BEFORE_SNAPSHOT = ("idempotency_key", "target", "approval", "snapshot")


def tool_of(fn: object) -> "Tool | None":
    """Returns the tool behind a decorated function or method. A bound method's tool is bound to its object."""
    tool = getattr(fn, "__amends__", None)
    if not isinstance(tool, Tool):
        return None
    plain = getattr(fn, "__func__", fn)
    if plain is tool.wrapper and plain is fn:
        return tool
    tool = copy.copy(tool)
    tool.owner = getattr(fn, "__self__", None)
    tool.owner_captures = None if tool.owner is None else Captures.of([tool.owner])
    if plain is not tool.wrapper and callable(plain):  # Other decorators wrap ours, and must still run.
        tool.action = copy.copy(tool.action)
        tool.action.function = Function(plain, tool.where)
        tool.inner = tool.wrapper
    return tool


class Tool:
    wrapper: Callable[..., Any] | None = None  # It is what `@compensable` returned.
    inner: Callable[..., Any] | None = None  # The action's function wraps this decorated one, and so may call it.
    inner_undo: Callable[..., Any] | None = None  # The compensation may call this decorated function.
    owner: object = None  # It is the method's `self`, if that is known beforehand.
    owner_captures: Captures | None = None  # They come from the object that a decorated method was bound to.

    def __init__(self, name: str, where: str, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        checks.check_names(where, options, StepOptions.__annotations__)
        self.name, self.where, self.options = name, where, options
        self.owner = getattr(fn, "__self__", None)
        self.inherited: dict[str, Codec] = {}  # A saga's input and results give types to unannotated parameters.
        if options.get("compensate") is not None and options.get("correct") is not None:
            raise DefinitionError(f"{where}: give compensate or correct, not both")
        undo = options.get("compensate") or options.get("correct")
        self.undo = undo if undo is None or isinstance(undo, Compensation) else Compensation(undo)
        self.corrects = options.get("correct") is not None
        self.compensation = self._compensation_call(self.undo) if self.undo else None
        self.compensability = self._compensability()
        irreversible = self.compensability is Compensability.IRREVERSIBLE
        self.pivot = checks.of_type(where, "pivot", options.get("pivot", irreversible and not undo), bool)
        if irreversible and not undo and not self.pivot:
            raise DefinitionError(f"{where}: an irreversible step without correct is always a pivot; drop pivot=False")

        on_failure = options.get("on_failure", "compensate")
        self.on_failure = (
            "hook" if callable(on_failure) else checks.one_of(where, "on_failure", on_failure, get_args(Choice))
        )
        self.on_unknown = checks.one_of(where, "on_unknown", options.get("on_unknown", "ask"), ("ask", "compensate"))
        if self.on_unknown == "compensate" and not undo:
            raise DefinitionError(f'{where}: on_unknown="compensate" needs a compensation')
        self.priority = checks.of_type(where, "priority", options.get("priority", 0), int)
        self.defer = checks.of_type(where, "defer", options.get("defer", False), bool)
        self.depends_on = checks.names(where, "depends_on", options.get("depends_on", ()))
        self.args = None if options.get("args") is None else Function(options["args"], f"{where}: args")

        hooks = {hook: options.get(hook) for hook in _STEP_HOOKS}
        hooks["on_failure"] = on_failure if callable(on_failure) else None
        self.action = Call(where, Function(fn, where), {"approval": irreversible, **options}, hooks)
        self.alternatives = self._alternatives()
        self._named_unrecorded = checks.names(where, "unrecorded", options.get("unrecorded", ()))
        for parameter in self._named_unrecorded:
            if parameter not in self.parameters and not self.action.function.takes_any_keyword:
                raise DefinitionError(f"{where}: unrecorded names {parameter!r}; it has {_listed(self.parameters)}")
        self._check_hooks()
        self.default_digests = digest_defaults(self.parameters)
        self._captures = self._find_captures()  # They are read now, before any call changes them.
        with suppress(Unresolved):  # A type may be defined further down its module.
            self.check_types()

    @property
    def parameters(self) -> Mapping[str, Any]:
        """Each parameter's default, or the value that a partial pins it to."""
        return self.action.function.parameters

    @property
    def captures(self) -> Captures:
        if not self._captures.complete:  # A closure's variable may have been assigned since.
            self._captures = self._find_captures()
            self._captures.complete = True
        return self._captures

    def _find_captures(self) -> Captures:
        calls = [call for tool in (self, *self.alternatives) for call in (tool.action, tool.compensation) if call]
        acting = [*(call.function for call in calls), *([self.args] if self.args else [])]
        return Captures.of((each.fn for each in acting), (hook.fn for call in calls for hook in call.hooks.values()))

    @property
    def read_only(self) -> bool:
        return self.compensability is Compensability.READ_ONLY

    @property
    def restores_snapshot(self) -> bool:
        undoing = self.compensation
        return "snapshot" in self.action.hooks and undoing is not None and "snapshot" in undoing.function.defaults

    @cached_property
    def guarded_by_snapshot(self) -> bool:
        """Whether the snapshot hook is read again to notice other people's changes, in place of a `reread`."""
        return self.restores_snapshot and self.undo is not None and self.undo.may_use_snapshot_as_guard

    def option(self, number: int) -> "Tool":
        return self.alternatives[number - 1] if number else self

    def _compensation_call(self, undo: Compensation) -> Call:
        where = f"{self.where}: {'correct' if self.corrects else 'compensate'}"
        fn, options = undo.fn, dict(undo.options)
        if decorated := tool_of(fn):  # A tool that serves as a compensation keeps its own preconditions.
            options = {name: value for name, value in decorated.options.items() if name in CallOptions.__annotations__}
            options |= {"approval": True} if decorated.action.always_asks else {}
            options |= undo.options
            self.inner_undo = decorated.wrapper
        call = Call(where, Function(fn, where), options, {"reread": undo.reread, "cost": _if_hook(undo.cost)})
        if not (undo.version is None or isinstance(undo.version, str) or callable(undo.version)):
            raise DefinitionError(f"{where}: version must be a field name or a function, not {undo.version!r}")
        return call

    def _compensability(self) -> Compensability:
        where, undo, stated = self.where, self.undo, self.options.get("compensability")
        if stated is None:
            if undo is None:
                raise DefinitionError(
                    f"{where}: say how it is undone, with compensate= or correct=, or state"
                    ' compensability="irreversible" or "read_only"'
                )
            if self.corrects:
                return Compensability.MITIGABLE
            conditions = (undo.window, undo.cost, undo.reread, undo.options.get("check"))
            return Compensability("conditional" if any(each is not None for each in conditions) else "automatic")
        kind = Compensability(checks.one_of(where, "compensability", stated, tuple(Compensability)))
        given = "correct" if self.corrects else "compensate" if undo else None
        fits = _UNDOING.get(kind, ("compensate",))
        if given not in fits:
            fix = f"needs {fits[0]}=" if fits[0] else f"cannot have {given}=; drop one of the two"
            raise DefinitionError(f"{where}: a step that is {kind} {fix}")
        return kind

    def _alternatives(self) -> "tuple[Tool, ...]":
        given = self.options.get("alternatives", ())
        tools = [tool_of(fn) for fn in given] if isinstance(given, Collection) else [None]
        if not all(tool and not tool.alternatives for tool in tools):
            raise DefinitionError(f"{self.where}: alternatives must be a list of @compensable tools that have none")
        return tuple(tool for tool in tools if tool)

    def _hooks(self) -> Iterator[tuple[Function, Collection[str]]]:
        """Yields each function that is filled by name, with the special names that exist when it runs."""
        snapshot = ["snapshot"] if "snapshot" in self.action.hooks else []
        for name, hook in self.action.hooks.items():
            special = ["report", *(() if name in _BEFORE_SNAPSHOT else snapshot)]
            yield (
                hook,
                special
                + (["result"] if name in _SEES_RESULT else ["error"] if name in ("on_failure", "lookup") else []),
            )
        if self.compensation is not None:
            known = ["result"] if self.on_unknown == "ask" else []
            yield self.compensation.function, ["report", "error", *snapshot, *known]
            for name, hook in self.compensation.hooks.items():
                yield hook, ["report", "error", *snapshot, *(["result"] if name == "verify" else known)]

    def _check_hooks(self) -> None:
        if self.on_unknown == "compensate" and self.undo and self.undo.reread:
            raise DefinitionError(f'{self.where}: reread needs a result, which on_unknown="compensate" may not have')
        for hook, special in self._hooks():
            for name, default in hook.defaults.items():
                if name in special and name in self.parameters:
                    raise DefinitionError(
                        f"{hook.where} needs {name!r}, which the step's argument shadows; rename that"
                    )
                known = name in special or name in self.parameters or (name in SELF and self.owner is not None)
                open_ended = self.action.function.takes_any_keyword and name not in SPECIAL
                if not (known or open_ended) and default is REQUIRED:
                    why = ' under on_unknown="compensate"' if name == "result" and self.on_unknown != "ask" else ""
                    choices = _listed([*self.parameters, *special])
                    raise DefinitionError(
                        f"{hook.where} names {name!r}, which nothing fills{why}; it can name {choices}"
                    )

    @cached_property
    def unrecorded(self) -> frozenset[str]:
        function = self.action.function
        found = {*self._named_unrecorded, *(name for name in list(self.parameters)[:1] if name in SELF)}
        secrets = (name for name in self.parameters.keys() - found if is_secret(function.annotation(name)))
        return frozenset({*found, *secrets, *self.injected})

    @cached_property
    def injected(self) -> frozenset[str]:
        """The parameters that a framework fills with its own state."""
        found = set()
        for name in self.parameters:
            with suppress(Unresolved):  # A client's type is often imported for type checkers only.
                if is_context(self.action.function.annotation(name)):
                    found.add(name)
        return frozenset(found)

    @cached_property
    def result_codec(self) -> Codec:
        codec = self.action.hooks.get("record", self.action.function).codec("return")
        if codec is None:
            raise DefinitionError(f"{self.where}: its return type cannot be stored; add record= to choose what is")
        return self._read_by_hooks("result", codec).for_results()

    @cached_property
    def snapshot_codec(self) -> Codec:
        codec = self.action.hooks["snapshot"].codec("return") if "snapshot" in self.action.hooks else untyped()
        if codec is None:
            raise DefinitionError(f"{self.where}: the return type of its snapshot cannot be stored")
        return self._read_by_hooks("snapshot", codec)

    def _read_by_hooks(self, name: str, codec: Codec) -> Codec:
        for hook, _ in self._hooks():
            codec = codec.read_by(hook.codec_or(name, codec)) if name in hook.defaults else codec
        return codec

    def codec(self, name: str) -> Codec:
        return self.action.function.codec_or(name, self.inherited.get(name) or untyped())

    def check_types(self) -> None:
        _ = self.snapshot_codec
        shape, version = self.result_codec.annotation, self.undo and self.undo.version
        fields = getattr(shape, "__pydantic_fields__", None) or getattr(shape, "__dataclass_fields__", None)
        takes_extras = getattr(shape, "model_config", {}).get("extra") == "allow"
        if isinstance(version, str) and fields and not (version in fields or hasattr(shape, version) or takes_extras):
            raise DefinitionError(f"{self.where}: version names {version!r}; its result has {_listed(fields)}")
        for name, default in self.parameters.items():
            if name not in self.unrecorded and default is REQUIRED and self.action.function.codec(name) is None:
                raise DefinitionError(f"{self.where}: the type of {name!r} cannot be stored; add unrecorded=[{name!r}]")

    @cached_property
    def named_by_hooks(self) -> frozenset[str]:
        return frozenset(name for hook, _ in self._hooks() for name in hook.defaults)

    def check_provided(self, needed: Collection[str], provided: Collection[str]) -> None:
        for name in needed:
            if name not in provided and not (name in SELF and self.owner is not None):
                fix = "pass the bound method" if name in SELF else f"add Orchestrator(provide={{{name!r}: ...}})"
                raise DefinitionError(f"{self.where} needs {name!r}, which is never stored; {fix}")

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        signature = self.action.function.signature
        try:
            bound = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInput(f"{self.where} was not called: {error}") from None
        for name in bound.keys() - self.parameters.keys():
            extra = bound.pop(name)
            if not isinstance(extra, dict):
                raise InvalidInput(f"{self.where} was not called: arguments go by name, and *{name} has none")
            bound |= extra
        return bound

    def store_arguments(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Stores arguments outside any run, for comparing calls in memory. The digests have no salt."""
        return Arguments(self, "").store(given)

    def rules(self, *, fills_arguments: bool = False, **more: Any) -> StepSpec:
        self.check_types()
        compensation = None
        if self.compensation is not None and self.undo is not None:
            call, undo = self.compensation, self.undo
            readers = (call.function, *(hook for name, hook in call.hooks.items() if name != "verify"))
            compensation = call.rules(
                window=undo.window,
                cost=None if callable(undo.cost) else undo.cost,
                restores_snapshot=self.restores_snapshot,
                guarded_by_snapshot=self.guarded_by_snapshot,
                needs_result=undo.reread is not None or any("result" in hook.defaults for hook in readers),
            )
        result_types, result_fields = result_shape(self.result_codec.annotation)
        fields: dict[str, Any] = {
            "tool": self.name,
            "compensability": self.compensability,
            "pivot": self.pivot,
            "priority": self.priority,
            "depends_on": self.depends_on,
            "on_failure": self.on_failure,
            "on_unknown": self.on_unknown,
            "corrects": self.corrects,
            "returns_nothing": self.result_codec.annotation is type(None),
            "result_types": result_types,
            "result_fields": result_fields,
            "action": self.action.rules(*(["arguments"] if fills_arguments else [])),
            "compensation": compensation,
            "alternatives": tuple(other.rules(fills_arguments=True) for other in self.alternatives) or None,
        }
        return StepSpec(**fields | more)

    @cached_property
    def scope_rules(self) -> StepSpec:
        for other in self.alternatives:
            for name, default in other.parameters.items():
                if name not in self.parameters and name not in other.unrecorded and default is REQUIRED:
                    raise DefinitionError(
                        f"{other.where} needs {name!r}; as an alternative it has {_listed(self.parameters)}"
                    )
        return self.rules()


def _if_hook(value: object) -> object:
    return value if callable(value) else None


def _listed(names: Collection[str]) -> str:
    return ", ".join(names) or "no parameters"
