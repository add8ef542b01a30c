"""Serving an `Invoke`: filling a user's function by name, calling it, and putting what happened into a `Reply`.

It is written once, as coroutines. A driver passes the `Caller` that decides on which thread or loop a function runs.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from amends.core.events import Ending, Fault
from amends.core.rules import Choice
from amends.definition.call import DEFAULT_TIMEOUT, backoff
from amends.definition.context import Current, place
from amends.definition.faults import fault, proves_no_effect, stated_ending, storable
from amends.definition.function import REQUIRED, Function, is_async
from amends.definition.options import amount, label, one_of
from amends.definition.saga import Saga
from amends.definition.tool import SELF, Tool
from amends.definition.values import Codec, Unstorable, untyped
from amends.engine.requests import Invoke, Reply
from amends.errors import DefinitionError, Failed, Transient

Caller = Callable[[Callable[[], Any], bool], Awaitable[Any]]  # (the bound function, whether it is async)
_STORED = object()


@dataclass
class Memory:
    """What a process knows of a run beyond its ledger."""

    tools: dict[str, Tool] = field(default_factory=dict)  # by step in a saga, by name in a scope
    selves: dict[str, object] = field(default_factory=dict)
    arguments: dict[str, dict[str, Any]] = field(default_factory=dict)  # as a scope's caller passed them
    results: dict[str, Any] = field(default_factory=dict)  # those that could not be stored
    errors: dict[str, BaseException] = field(default_factory=dict)


@dataclass
class Bindings:
    """The code behind one run."""

    run_id: str
    saga: Saga | None
    memory: Memory
    context: Any
    provide: Mapping[str, Callable[[Any], Any]]
    observers: Mapping[str, Callable[[Any], Any]]  # policy, approver, on_attention and on_event
    subject: Callable[[Invoke], Any]  # what an observer is given
    report: Callable[[], Any]
    now: Callable[[], float]

    def job(self, request: Invoke) -> "Job":
        return (ObserverJob if request.hook in self.observers else StepJob)(self, request)


class Job:
    """`runs_user_code` is false when it can be served on the spot. It never raises: even an interrupt is a reply."""

    runs_user_code = True
    is_async = False
    timeout: float | None = DEFAULT_TIMEOUT
    has_own_timeout = False
    wrapped: Callable[..., Any] | None = None

    def __init__(self, bindings: Bindings, request: Invoke) -> None:
        self.bindings, self.request = bindings, request

    async def run(self, caller: Caller) -> Reply:
        bindings, request = self.bindings, self.request
        self.caller = caller
        self.deadline = None if self.timeout is None else bindings.now() + self.timeout
        here = Current(
            bindings.run_id,
            request.step,
            request.key,
            request.attempt,
            self.deadline,
            bindings.context,
            request.forced,
            self.wrapped,
        )
        token = place.set(here)
        try:
            return await self.serve()
        except BaseException as error:
            return self.failure(stated_ending(error) or "unknown", error)
        finally:
            with suppress(ValueError):  # a coroutine dropped with its loop is closed in another context
                place.reset(token)

    async def serve(self) -> Reply:
        raise NotImplementedError

    def failure(self, ending: Ending, error: BaseException) -> Reply:
        return Reply(ending, error=fault(error), delay=self.delay(error), exception=error)

    def timed_out(self, still_running: bool) -> Reply:
        error = TimeoutError(f"it timed out after {self.timeout:g} s")
        ending: Ending = "overdue" if still_running and self.request.late else "unknown"
        return Reply(ending, error=Fault(message=f"TimeoutError: {error}"), delay=self.delay(error), exception=error)

    def delay(self, error: BaseException | None) -> float | None:
        return None

    def call_with(self, fn: Callable[[Any], Any], value: Any) -> Awaitable[Any]:
        return self.caller(partial(fn, value), is_async(fn))


class ObserverJob(Job):
    def __init__(self, bindings: Bindings, request: Invoke) -> None:
        super().__init__(bindings, request)
        self.observer = bindings.observers[request.hook]
        self.is_async = is_async(self.observer)
        if request.hook == "approver":
            self.timeout = None  # it may be a person at a prompt

    async def serve(self) -> Reply:
        hook = self.request.hook
        if hook == "on_event":
            reply = Reply("succeeded")
            for entry in self.request.subject:
                try:
                    await self.call_with(self.observer, entry)
                except Exception as error:
                    reply = self.failure("unknown", error)
            return reply
        answer = await self.call_with(self.observer, self.bindings.subject(self.request))
        if hook == "policy" and answer is not None:
            one_of("policy", "its answer", answer, ("ask", "deny"))
        if hook == "approver" and answer is not None and not isinstance(answer, bool):
            raise DefinitionError(f"the approver must return True, False or None, not {answer!r}")
        return Reply("succeeded", None if hook == "on_attention" else answer)


class StepJob(Job):
    def __init__(self, bindings: Bindings, request: Invoke) -> None:
        super().__init__(bindings, request)
        hook = request.hook
        self.declared = bindings.saga.tools[request.step] if bindings.saga else bindings.memory.tools[request.tool]
        self.tool = tool = self.declared if hook == "on_failure" else self.declared.option(request.option)
        self.call = call = tool.compensation if request.kind == "compensation" and tool.compensation else tool.action
        self.timeout, self.has_own_timeout = call.timeout, call.has_own_timeout
        if hook == "attempt":
            function: Function | None = call.function
            self.wrapped = tool.inner if call is tool.action else tool.inner_undo
        else:
            function = self.declared.args if hook == "arguments" and bindings.saga else call.hooks.get(hook)
        self.runs_user_code = function is not None
        self.is_async = function is not None and function.is_async

    async def serve(self) -> Reply:
        match hook := self.request.hook:
            case "attempt":
                return await self._attempt()
            case "lookup":
                return await self._lookup()
            case "backoff":
                return Reply("succeeded", delay=self.delay(None))
            case "arguments":
                return Reply("succeeded", await self._arguments())
        answer = await self._ask(self.call.hooks[hook])
        match hook:
            case "idempotency_key":
                answer = label("an idempotency key", answer)
            case "cost":
                answer = amount("a cost", answer)
            case "approval":
                answer = answer is None or bool(answer)  # a hook that forgets to answer must not wave a call through
            case "check":
                answer = answer is None or bool(answer)
            case "snapshot":
                answer = self.tool.snapshot_codec.store(answer)
            case "on_failure":
                one_of(self.tool.where, "on_failure", answer, get_args(Choice))
            case "reread":
                found = None if answer is None else self.tool.result_codec.store(answer)
                answer = (
                    (found, await self._version(found)),
                    [await self._version(each) for each in self.request.subject],
                )
        return Reply("succeeded", answer)

    def delay(self, error: BaseException | None) -> float | None:
        request = self.request
        tries = request.tries + (request.hook not in ("attempt", "backoff"))
        if isinstance(error, Unstorable | DefinitionError) and request.hook != "attempt":
            return None
        try:
            if request.hook == "lookup":
                delay = backoff(request.key, tries)
            else:
                now = self.bindings.now()
                delay = self.call.delay(request.key, tries, now - (request.started_at or now), error)
            return delay if delay is None or not isinstance(error, Transient) else max(delay, error.retry_after or 0)
        except Exception:
            return None  # a broken retry policy must not lose the outcome

    async def _attempt(self) -> Reply:
        call, is_action = self.call, self.request.kind == "action"
        try:
            bound = call.function.bind(await (self._action_arguments() if is_action else self._fill(call.function)))
        except Exception as error:  # nothing has been called
            return self._ended("failed" if isinstance(error, Unstorable | DefinitionError) else "transient", error)
        try:
            value = await self.caller(bound, call.function.is_async)
        except Exception as error:
            return await self._classified(error)
        if "verify" in call.hooks:
            try:
                if await self._ask(call.hooks["verify"], value) is False:
                    raise DefinitionError("verify returned False; it must raise Failed or Transient")
            except Exception as error:
                ending = stated_ending(error)
                return self._ended(ending if ending and ending != "paused" else "unknown", error)
        return await self._succeeded(value)

    async def _classified(self, error: Exception) -> Reply:
        ending, verdict = stated_ending(error), error
        if ending is None and self.call.classify is not None:
            with suppress(Exception):
                verdict = await self.call_with(self.call.classify.fn, error)
                ending = stated_ending(verdict)
        if ending is None:
            ending = "failed" if proves_no_effect(error, self.call.fails_on) else "unknown"
        return self._ended(ending, error, verdict if isinstance(verdict, Transient) else error)

    def _ended(self, ending: Ending, error: Exception, verdict: Exception | None = None) -> Reply:
        if self.request.kind == "action" and "on_failure" in self.declared.action.hooks:
            self.bindings.memory.errors[self.request.step] = error
        delay = self.delay(verdict or error) if ending in ("transient", "unknown") else None
        return Reply(ending, error=fault(error), delay=delay, exception=error)

    async def _lookup(self) -> Reply:
        found = await self._ask(self.call.hooks["lookup"])
        if found is None:
            return Reply("absent")
        if not found:
            return Reply("unknown", error=Fault(message=f"its lookup answered {found!r}; only None means no trace"))
        returns_nothing = self.tool.result_codec.annotation is type(None) or self.request.kind == "compensation"
        return await self._succeeded(None if found is True and returns_nothing else found)

    async def _succeeded(self, value: Any) -> Reply:
        """The effect is certain by now, so nothing that goes wrong here may hide it."""
        tool, hooks = self.tool, self.call.hooks
        reply = Reply("succeeded", live=value)
        if self.request.kind == "compensation":
            with suppress(Unstorable):  # kept only as evidence of the target's version
                reply.value = untyped().store(value) if "reread" in hooks else None
            return reply
        try:
            recorded = await self._ask(hooks["record"], value) if "record" in hooks else value
        except BaseException as error:
            reply.unstored, reply.exception = f"its record hook failed: {fault(error).message}", error
            return reply
        try:
            reply.value = tool.result_codec.store(recorded)
        except Unstorable as error:
            reply.unstored = storable(str(error))
            self.bindings.memory.results[self.request.step] = recorded
        if "external_id" in hooks:
            try:
                seen = recorded if reply.unstored else tool.result_codec.load(reply.value)
                found = await self._ask(hooks["external_id"], seen)
                reply.external_id = None if found is None else storable(str(found), 1_000)
            except BaseException as error:
                reply.exception = error
        return reply

    async def _version(self, stored: Any) -> Any:
        """None for a value that has no version, such as a target that is gone."""
        version = self.tool.undo.version if self.tool.undo else None
        if version is None or stored is None:
            return stored
        try:
            value = self.tool.result_codec.load(stored)
            if isinstance(version, str):
                return untyped().store(value[version] if isinstance(value, Mapping) else getattr(value, version))
            return untyped().store(await self.call_with(version, value))
        except Exception:
            return None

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
                given[name] = _load(function.codec_or(name, source), value, name)
                stored[name] = value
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
        for name, value in stored.items():
            if name not in values:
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
        return await self.caller(hook.bind(await self._fill(hook, result)), hook.is_async)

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
                values[name] = self.bindings.report()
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
