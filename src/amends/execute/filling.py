"""Filling a step's functions by name, with values rebuilt from their stored form."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from amends.define.arguments import SELF, Arguments, kind_of
from amends.define.function import REQUIRED, Function
from amends.engine.requests import Invoke
from amends.errors import DefinitionError, Failed
from amends.execute.bindings import Bindings, View
from amends.execute.invocation import Invocation
from amends.execute.secrets import secrets_of
from amends.execute.sources import Sources
from amends.values.codec import Codec, Unstorable, untyped

_STORED = object()


class FillingInvocation(Invocation):
    """The part of a step's invocation that finds the value of each parameter."""

    def __init__(self, bindings: Bindings, request: Invoke, view: View) -> None:
        super().__init__(bindings, request, view)
        hook = request.hook
        self.declared = (
            bindings.saga.tools[request.step] if bindings.saga else bindings.local_values.tools[request.tool]
        )
        self.tool = tool = self.declared if hook == "on_failure" else self.declared.option(request.option)
        self.call = call = tool.compensation if request.kind == "compensation" and tool.compensation else tool.action
        self.timeout, self.has_own_timeout = call.timeout, call.has_own_timeout
        if hook == "attempt":
            function: Function | None = call.function
            self.wrapped = tool.inner if call is tool.action else tool.inner_undo
        elif hook == "guard":
            function = tool.action.hooks["snapshot"]
        else:
            function = self.declared.args if hook == "arguments" and bindings.saga else call.hooks.get(hook)
        self.runs_user_code = function is not None
        self.is_async = function is not None and function.is_async
        self.called: list[tuple[Function, Mapping[str, Any]]] = []  # An error may quote these arguments.

    async def _arguments(self) -> dict[str, Any]:
        saga, tool, step = self.bindings.saga, self.tool, self.request.step
        fields, results = self.request.subject
        function = (saga and self.declared.args) or tool.action.function
        given, stored = {}, {}
        inherited = {} if saga else self._withheld_from_call(fields)
        fields = {name: value for name, value in fields.items() if kind_of(value) == "value"}
        for name, default in function.defaults.items():
            if name in inherited or (function is tool.action.function and name in tool.unrecorded):
                continue
            if name in results and results[name][2]:
                if name not in self.bindings.local_values.results:
                    raise Unstorable(f"it needs the result of {name}, which is not stored: {results[name][2]}")
                given[name] = self.bindings.local_values.results[name]
            elif name in results or name in fields:
                value = results[name][1] if name in results else fields[name]
                source = saga.source_codec(name, step) if saga else self.declared.codec(name)
                codec = function.codec_or(name, source)
                given[name] = _load(codec, value, name)
                stored[name] = codec.restore(value, given[name])
            elif default is REQUIRED:
                raise Unstorable(f"it needs the result of {name}, which did not succeed")
        if function is tool.action.function:
            if len(stored) == len(tool.parameters):
                return stored
            return Arguments(tool, self.bindings.local_values.salt).store(given, inherited)[0]
        given = await self.caller(function.bind(given), function.is_async)
        takes_any = self.declared.action.function.takes_any_keyword
        if not isinstance(given, Mapping) or not (takes_any or given.keys() <= self.declared.parameters.keys()):
            raise DefinitionError(f"args must return a dict with keys among: {', '.join(self.declared.parameters)}")
        if tool is not self.declared:
            given = {name: value for name, value in given.items() if name in tool.parameters}
        stored, unrecorded = Arguments(tool, self.bindings.local_values.salt).store(given)
        if unrecorded:
            raise DefinitionError(f"args returned {', '.join(unrecorded)}, which must come from provide")
        return stored

    def _withheld_from_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what a scope's alternative inherits: passed entries, and defaults that are plain data."""
        tool, declared = self.tool, Arguments(self.declared, self.bindings.local_values.salt)
        own = tool.unrecorded | self.declared.unrecorded
        return {
            name: entry
            for name, entry in call.items()
            if name in tool.action.function.defaults
            and (kind := kind_of(entry)) != "value"
            and (kind != "default" or not (name in own or declared.is_opaque(name, entry)))
        }

    def _passed(self) -> Mapping[str, Any]:
        local_values, request = self.bindings.local_values, self.request
        return local_values.arriving.get(id(request.arguments), local_values.arguments.get(request.step, {}))

    def _sources(self) -> Sources:
        bindings, option = self.bindings, 0 if self.tool is self.declared else self.request.option
        stored = self.request.arguments or {}
        return Sources(self.declared, option, stored, self._passed(), bindings.provide, bindings.local_values.salt)

    async def _action_arguments(self) -> dict[str, Any]:
        tool, stored = self.tool, self.request.arguments or {}
        if not (stored or tool.parameters):
            return {}
        sources, values = self._sources(), {}
        for name in sources.of_action():
            if name not in tool.parameters and not tool.action.function.takes_any_keyword:
                raise DefinitionError(f"{tool.where} no longer takes {name!r}")
            if sources.is_left_out(name):
                continue
            values[name] = value = await self._argument(sources, name, tool.codec(name))
            is_bound = name in stored and kind_of(stored[name]) == "secret"
            if is_bound and not Arguments(tool, sources.salt).is_secret(name, stored[name], value):
                raise DefinitionError(f"{tool.where} was not called: {name!r} is not the value that its caller passed")
        return values

    async def _argument(self, sources: Sources, name: str, codec: Codec) -> Any:
        """Returns an argument's value. A recorded one is always rebuilt, since the caller's object may have changed."""
        match sources.of(name):
            case "stored":
                return _load(codec, sources.stored[name], name)
            case "passed":
                return sources.passed[name]
            case "provide":
                return await self._provided(name)
        tool, default = self.tool, sources.default(name)
        if default is REQUIRED:
            raise DefinitionError(f"step {self.request.step!r} {sources.changed_default([name])}")
        if not (name in tool.unrecorded or name in tool.action.function.pinned):
            with suppress(Unstorable):  # It is copied, so that no call can change what the next one gets.
                return codec.load(tool.codec(name).store(default))
        return default

    async def _ask(self, hook: Function, result: Any = _STORED) -> Any:
        return await self.caller(self._bind(hook, await self._fill(hook, result)), hook.is_async)

    def _bind(self, function: Function, values: Mapping[str, Any]) -> Callable[[], Any]:
        self.called.append((function, values))
        return function.bind(values)

    def secrets(self) -> set[str]:
        """Returns the texts to mask in this step's errors. They are kept, as its caller may quote the error again."""
        local_values, step = self.bindings.local_values, self.request.step
        found = set(local_values.secrets.get(step, ()))
        for function, values in ((self.tool.action.function, self._passed()), *self.called):
            found.update(secrets_of(self.tool, function, values, self.request.arguments or {}))
        local_values.secrets[step] = found
        return found

    async def _fill(self, hook: Function, result: Any = _STORED) -> dict[str, Any]:
        tool, request, local_values = self.tool, self.request, self.bindings.local_values
        sources, values = self._sources(), {}
        keywords = (name for name in sources.keywords() if name not in hook.pinned) if hook.takes_any_keyword else ()
        for name in (*hook.defaults, *keywords):
            is_keyword = name in sources.stored and not (name == "result" and name in hook.defaults)
            if name in SELF and name not in sources.stored:
                values[name] = await self._provided(name)
            elif name in tool.parameters or (is_keyword and kind_of(sources.stored[name]) != "default"):
                values[name] = await self._argument(sources, name, hook.codec_or(name, tool.codec(name)))
            elif name == "result" and result is not _STORED:
                values[name] = result
            elif name == "result" and request.step in local_values.results:
                values[name] = local_values.results[request.step]
            elif name == "result" and (request.result is not None or hook.defaults[name] is REQUIRED):
                values[name] = _load(hook.codec_or(name, tool.result_codec), request.result, name)
            elif name == "snapshot" and "snapshot" in tool.action.hooks:
                absent = request.snapshot is None
                values[name] = (
                    None if absent else _load(hook.codec_or(name, tool.snapshot_codec), request.snapshot, name)
                )
            elif name == "error":
                recorded = request.error and Failed(request.error.message)
                values[name] = (
                    local_values.errors.pop(request.step, recorded) if request.hook == "on_failure" else recorded
                )
            elif name == "report":
                values[name] = self.view.report()
            elif hook.defaults[name] is REQUIRED:
                raise DefinitionError(f"{hook.where} names {name!r}, which this call does not have")
        return values

    async def _provided(self, name: str) -> Any:
        bindings = self.bindings
        if name in SELF:
            remembered = bindings.local_values.selves.get(self.declared.name)
            owners = (self.tool.owner, remembered, self.declared.owner) if self.tool is not self.declared else ()
            for owner in (*owners, remembered, self.tool.owner):
                if owner is not None:
                    return owner
        self.tool.check_provided([name], bindings.provide)
        return await self.call_with(bindings.provide[name], untyped().load(bindings.context))


def _load(codec: Codec, stored: Any, name: str) -> Any:
    try:
        return codec.load(stored)
    except Unstorable as error:
        raise Unstorable(f"the stored {name!r} does not fit its type: {error}") from None
