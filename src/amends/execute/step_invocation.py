"""Calling a step's functions, and reading what their answers and exceptions say."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, get_args
from uuid import UUID

from amends.core.events import Ending, ErrorInfo, Reading
from amends.core.spec import Choice, backoff
from amends.core.values import plain
from amends.define.arguments import kind_of
from amends.define.context import came_from_a_read
from amends.define.lazy import LazyResult
from amends.define.options import LONGEST, amount, label, one_of
from amends.engine.requests import Invoke, Reply
from amends.errors import DefinitionError, Failed, Transient
from amends.execute.bindings import Bindings, View
from amends.execute.error_info import stated_ending, storable, unchain
from amends.execute.evidence import leaves_doubt, may_pass, reported_failure, shows_absence
from amends.execute.filling import FillingInvocation
from amends.execute.invocation import Invocation, ObserverInvocation
from amends.execute.policy import PolicyInvocation
from amends.execute.redaction import redact
from amends.execute.targets import default_target
from amends.values.codec import Unstorable, untyped
from amends.values.digests import digest


def invocation_for(bindings: Bindings, request: Invoke, view: View) -> Invocation:
    if request.hook == "policy":
        return PolicyInvocation(bindings, request, view)
    return (ObserverInvocation if request.hook in bindings.observers else StepInvocation)(bindings, request, view)


def _target_text(answer: object) -> str:
    if not isinstance(answer, str | int | os.PathLike | UUID) or not str(answer):
        raise DefinitionError(f"a target must be text that names what the call acts on, not a {type(answer).__name__}")
    return storable(str(answer), 4_000)


class StepInvocation(FillingInvocation):
    """Calls a step's action, its compensation, or one of their hooks."""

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
            case "guard":
                return Reply("succeeded", await self._read_target(), delay=self.delay(None))
            case "target" if hook not in self.call.hooks:
                return Reply("succeeded", default_target(self.tool, self.request.arguments or {}))
        answer = await self._ask(self.call.hooks[hook])
        match hook:
            case "idempotency_key":
                answer = label("an idempotency key", answer)
            case "target":
                answer = _target_text(answer)
            case "cost":
                answer = amount("a cost", answer)
            case "approval":
                answer = answer is None or bool(answer)  # A hook that forgets to answer must not skip the approval.
            case "check":
                answer = answer is None or bool(answer)
            case "snapshot":
                answer = self.tool.snapshot_codec.store(answer)
            case "on_failure":
                one_of(self.tool.where, "on_failure", answer, get_args(Choice))
            case "reread":
                found = None if answer is None else self.tool.result_codec.store(await self._as_recorded(answer))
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
            if delay is not None and isinstance(error, Transient):
                delay = max(delay, error.retry_after or 0)
            return delay if delay is not None and delay < LONGEST else None
        except Exception:
            return None  # A broken retry policy must not lose the outcome.

    async def _attempt(self) -> Reply:
        call, is_action = self.call, self.request.kind == "action"
        try:
            values = await (self._action_arguments() if is_action else self._fill(call.function))
            bound = self._bind(call.function, values)
        except Exception as error:  # Nothing has been called yet.
            return self._ended("failed" if isinstance(error, Unstorable | DefinitionError) else "transient", error)
        try:
            value = await self.caller(bound, call.function.is_async)
        except LazyResult as error:
            return self._ended("failed" if error.never_ran else "unknown", error)
        except Exception as error:
            return await self._classified(error)
        if "verify" in call.hooks:
            try:
                if await self._ask(call.hooks["verify"], value) is False:
                    raise DefinitionError("verify returned False; it must raise Failed or Transient")
            except Exception as error:
                ending = stated_ending(error)
                if ending is None and self._retries_reads and may_pass(error):
                    ending = "transient"
                return self._ended(ending if ending and ending != "paused" else "unknown", error)
        elif not self.tool.read_only and (failure := reported_failure(value, is_compensation=not is_action)):
            message = f"it returned {failure}; raise an error for that, or say what it means with verify="
            return self._ended("unknown", DefinitionError(message))
        return await self._succeeded(value)

    async def _classified(self, error: Exception) -> Reply:
        unchain(error, self.handling)
        stated = stated_ending(error)
        if stated != "paused" and not self.tool.read_only and came_from_a_read(error):
            return self._ended("unknown", error)
        if stated:
            return self._ended(stated, error)
        if not self.tool.read_only and leaves_doubt(error):  # `fails_on` and `classify` cannot know better.
            return self._ended("unknown", error)
        ending: Ending | None = None
        verdict = error
        if self.call.classify is not None:
            with suppress(Exception):
                verdict = await self.call_with(self.call.classify.fn, error)
                ending = stated_ending(verdict)
        if self._retries_reads and may_pass(error):
            ending = "transient"
        elif ending is None:
            ending = "failed" if isinstance(error, self.call.fails_on) else "unknown"
        return self._ended(ending, error, verdict if isinstance(verdict, Transient) else error)

    @property
    def _retries_reads(self) -> bool:
        """Whether this is a saga's read, whose failure would turn it back. In a scope the caller decides what to do."""
        return self.tool.read_only and self.bindings.saga is not None and self.request.hook == "attempt"

    def timed_out(self, still_running: bool) -> Reply:
        reply = super().timed_out(still_running)
        if self._retries_reads:
            reply.ending = "transient"
        return reply

    def _ended(self, ending: Ending, error: Exception, verdict: Exception | None = None) -> Reply:
        if self.request.kind == "action" and "on_failure" in self.declared.action.hooks:
            self.bindings.local_values.errors[self.request.step] = error
        delay = self.delay(verdict or error) if ending in ("transient", "unknown") else None
        return Reply(ending, error=self.error_info(error), delay=delay, exception=error)

    async def _lookup(self) -> Reply:
        found = await self._ask(self.call.hooks["lookup"])
        if found is None:
            return Reply("absent")
        if not found:
            return Reply("unknown", error=ErrorInfo(message=f"its lookup answered {found!r}; only None means no trace"))
        if "verify" in self.call.hooks and found is not True:
            try:
                if await self._ask(self.call.hooks["verify"], found) is False:
                    raise Failed("it returned False")
            except Exception as error:
                if stated_ending(error):  # It does not mean "no trace": a repeat on a misread answer is a duplicate.
                    message = f"verify refused what its lookup found: {self.error_info(error).message}"
                    return Reply("unknown", error=ErrorInfo(message=message))
        returns_nothing = self.tool.result_codec.annotation is type(None) or self.request.kind == "compensation"
        if found is True and not returns_nothing and not self._true_may_be_the_result():
            return Reply("succeeded", unstored="its lookup answered True, not the result")
        return await self._succeeded(None if found is True and returns_nothing else found)

    def _true_may_be_the_result(self) -> bool:
        """Tells whether a lookup's True can be the result. Otherwise a compensation would get it in place of an id."""
        tool = self.tool
        kind = tool.result_codec.annotation
        if kind is not Any:
            return kind is bool or bool in get_args(kind)
        return tool.compensation is None or "result" not in tool.compensation.function.defaults

    async def _as_recorded(self, target: Any) -> Any:
        """Passes a new reading of the target through `record`, so that what that keeps out of the ledger stays out."""
        record = self.tool.action.hooks.get("record")
        if record is None or target is None:
            return target
        with suppress(Unstorable):
            if plain(self.tool.result_codec.store(target)) == plain(self.request.result):
                return self.tool.result_codec.load(self.request.result)
        try:
            return await self._ask(record, target)
        except Exception:
            return target  # It is in the recorded shape already.

    async def _succeeded(self, value: Any) -> Reply:
        """Builds the reply for a call that succeeded. The effect is certain, so no error here may hide it."""
        tool, hooks = self.tool, self.call.hooks
        reply = Reply("succeeded", live=value)
        if tool.guarded_by_snapshot:
            try:
                reply.after = await self._read_target()
            except BaseException as error:
                reply.after, reply.exception = {"error": type(error).__name__}, error
        if self.request.kind == "compensation":
            try:  # The result is kept only as evidence of the target's version.
                reply.value = untyped().store(await self._as_recorded(value)) if "reread" in hooks else None
            except BaseException as error:
                reply.exception = error
            return reply
        try:
            recorded = await self._ask(hooks["record"], value) if "record" in hooks else value
        except BaseException as error:
            reply.unstored, reply.exception = f"its record hook failed: {self.error_info(error).message}", error
            return reply
        try:
            reply.value = tool.result_codec.store(recorded)
        except Unstorable as error:
            reply.unstored = storable(redact(str(error), self.secrets()))
            self.bindings.local_values.results[self.request.step] = recorded
        if "external_id" in hooks:
            try:
                seen = recorded if reply.unstored else tool.result_codec.load(reply.value)
                found = await self._ask(hooks["external_id"], seen)
                reply.external_id = None if found is None else storable(str(found), 1_000)
            except BaseException as error:
                reply.exception = error
        return reply

    async def _read_target(self) -> Reading:
        """Reads the target with the snapshot hook. If a secret may have been written there, only a digest is kept."""
        try:
            stored = self.tool.snapshot_codec.store(await self._ask(self.tool.action.hooks["snapshot"]))
        except Exception as error:
            return {"gone": True} if shows_absence(error) else {"error": type(error).__name__}
        if "secret" in map(kind_of, (self.request.arguments or {}).values()):
            return {"digest": digest(self.request.step, self.bindings.local_values.salt, plain(stored))}
        return {"value": stored}

    async def _version(self, stored: Any) -> Any:
        """Returns a value's version as plain JSON, or None if it has none, like a target that is gone."""
        version = self.tool.undo.version if self.tool.undo else None
        if version is None or stored is None:
            return plain(stored)
        try:
            value = self.tool.result_codec.load(stored)
            if isinstance(version, str):
                found = value[version] if isinstance(value, Mapping) else getattr(value, version)
            else:
                found = await self.call_with(version, value)
            return plain(untyped().store(found))
        except Exception:
            return None
