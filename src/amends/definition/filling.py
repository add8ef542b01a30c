"""Filling a step's functions by name, with values rebuilt from their stored form."""

from collections.abc import Callable, Mapping
from typing import Any

from amends.definition.bindings import Bindings, View
from amends.definition.function import REQUIRED, Function
from amends.definition.job import Job
from amends.definition.secrets import secrets_of
from amends.definition.tool import SELF
from amends.definition.values import Codec, Unstorable, untyped
from amends.engine.requests import Invoke
from amends.errors import DefinitionError, Failed

_STORED = object()


class FillingJob(Job):
    def __init__(self, bindings: Bindings, request: Invoke, view: View) -> None:
        super().__init__(bindings, request, view)
        hook = request.hook
        self.declared = bindings.saga.tools[request.step] if bindings.saga else bindings.memory.tools[request.tool]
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
        self.called: list[tuple[Function, Mapping[str, Any]]] = []  # with what, in case an error quotes it

    async def _arguments(self) -> dict[str, Any]:
        saga, tool, step = self.bindings.saga, self.tool, self.request.step
        fields, results = self.request.subject
        function = (saga and self.declared.args) or tool.action.function
        given, stored = {}, {}
        for name, default in function.defaults.items():
            if function is tool.action.function and name in tool.unrecorded:
                continue
            if name in results and results[name][2]:
                if name not in self.bindings.memory.results:
                    raise Unstorable(f"it needs the result of {name}, which is not stored: {results[name][2]}")
                given[name] = self.bindings.memory.results[name]
            elif name in results or name in fields:
                value = results[name][1] if name in results else fields[name]
                source = saga.source_codec(name, step) if saga else self.declared.codec(name)
                codec = function.codec_or(name, source)
                given[name] = _load(codec, value, name)
                stored[name] = codec.restore(value, given[name])
            elif default is REQUIRED:
                raise Unstorable(f"it needs the result of {name}, which did not succeed")
        if function is tool.action.function:
            return stored if len(stored) == len(tool.parameters) else tool.store_arguments(given)[0]
        given = await self.caller(function.bind(given), function.is_async)
        takes_any = self.declared.action.function.takes_any_keyword
        if not isinstance(given, Mapping) or not (takes_any or given.keys() <= self.declared.parameters.keys()):
            raise DefinitionError(f"args must return a dict with keys among: {', '.join(self.declared.parameters)}")
        if tool is not self.declared:
            given = {name: value for name, value in given.items() if name in tool.parameters}
        stored, live = tool.store_arguments(given)
        if live.keys() - stored.keys():
            raise DefinitionError(
                f"args returned {', '.join(live.keys() - stored.keys())}, which must come from provide"
            )
        return stored

    async def _action_arguments(self) -> dict[str, Any]:
        tool, stored = self.tool, self.request.arguments or {}
        if not (stored or tool.parameters):
            return {}
        live = self.bindings.memory.arguments.get(self.request.step, {})
        values = {name: value for name, value in live.items() if tool is self.declared or name in tool.unrecorded}
        for name, value in stored.items():  # never the caller's own object, which may have changed since
            if name not in tool.parameters and not tool.action.function.takes_any_keyword:
                raise DefinitionError(f"{tool.where} no longer takes {name!r}")
            values[name] = _load(tool.codec(name), value, name)
        for name, default in tool.parameters.items():
            if name not in values and (
                default is REQUIRED or (name in tool.unrecorded and name in self.bindings.provide)
            ):
                values[name] = await self._provided(name)
        return values

    async def _ask(self, hook: Function, result: Any = _STORED) -> Any:
        return await self.caller(self._bind(hook, await self._fill(hook, result)), hook.is_async)

    def _bind(self, function: Function, values: Mapping[str, Any]) -> Callable[[], Any]:
        self.called.append((function, values))
        return function.bind(values)

    def secrets(self) -> set[str]:
        """The texts to mask in this step's errors. They are kept, since its caller may quote the error again."""
        memory, step = self.bindings.memory, self.request.step
        found = set(memory.secrets.get(step, ()))
        for function, values in ((self.tool.action.function, memory.arguments.get(step, {})), *self.called):
            found.update(secrets_of(self.tool, function, values, self.request.arguments or {}))
        memory.secrets[step] = found
        return found

    async def _fill(self, hook: Function, result: Any = _STORED) -> dict[str, Any]:
        tool, request, memory = self.tool, self.request, self.bindings.memory
        stored, values = request.arguments or {}, {}
        for name in (*hook.defaults, *(stored if hook.takes_any_keyword else ())):
            if name in stored and not (name == "result" and name not in tool.parameters and name in hook.defaults):
                values[name] = _load(hook.codec_or(name, tool.codec(name)), stored[name], name)
            elif name in tool.parameters or name in SELF:
                default = tool.parameters.get(name, REQUIRED)
                has_default = default is not REQUIRED and name not in self.bindings.provide
                values[name] = default if has_default else await self._provided(name)
            elif name == "result" and result is not _STORED:
                values[name] = result
            elif name == "result" and request.step in memory.results:
                values[name] = memory.results[request.step]
            elif name == "result" and (request.result is not None or hook.defaults[name] is REQUIRED):
                values[name] = _load(hook.codec_or(name, tool.result_codec), request.result, name)
            elif name == "snapshot" and "snapshot" in tool.action.hooks:
                absent = request.snapshot is None
                values[name] = (
                    None if absent else _load(hook.codec_or(name, tool.snapshot_codec), request.snapshot, name)
                )
            elif name == "error":
                recorded = request.error and Failed(request.error.message)
                values[name] = memory.errors.pop(request.step, recorded) if request.hook == "on_failure" else recorded
            elif name == "report":
                values[name] = self.view.report()
            elif hook.defaults[name] is REQUIRED:
                raise DefinitionError(f"{hook.where} names {name!r}, which this call does not have")
        return values

    async def _provided(self, name: str) -> Any:
        bindings = self.bindings
        if name in SELF:
            remembered = bindings.memory.selves.get(self.declared.name)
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
