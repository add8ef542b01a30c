"""The tool calls of one entry of a scope, from their arguments to their answers."""

from collections.abc import Callable
from typing import Any

from amends.core.matching import ScopeEntry, ToolCall
from amends.core.step import Step
from amends.define.arguments import SELF, Arguments
from amends.define.captures import Captures, contradict, marks
from amends.define.compatibility import outline, specs_to_tighten
from amends.define.context import CallSite, call_site
from amends.define.tool import Tool
from amends.engine.scope import call_tool
from amends.errors import DefinitionError, RunMismatch
from amends.execute.error_info import storable
from amends.execute.targets import subject_of_call
from amends.runtime.answers import answer
from amends.runtime.driver import Driver
from amends.runtime.earlier_calls import EarlierCalls
from amends.runtime.live import LiveRun
from amends.runtime.registry import OTHER_CUSTOMER, Registry
from amends.runtime.twins import replay_or_refuse

_NO_SITE = CallSite()


class ScopeCalls:
    def __init__(self, registry: Registry, entry: ScopeEntry) -> None:
        self._registry, self._entry = registry, entry
        self._tools: dict[str, Tool] = {}
        self._selves: dict[str, object] = {}
        self._codes: dict[str, tuple[str | None, str | None]] = {}
        self._earlier: dict[str, EarlierCalls] = {}

    async def make(
        self, driver: Driver, run: LiveRun, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Any]:
        """Makes a call. Returns a function that gives its result or raises its error, outside this coroutine."""
        site, local_values = call_site.get() or _NO_SITE, run.bindings.local_values
        arguments, given = Arguments(tool, run.state.start.nonce), tool.by_name(args, kwargs)
        stored, passed = arguments.store(given)
        code, captured = self._admit(run, tool, passed)
        if site.proposal and tool.defer:
            return lambda: None  # A deferred call asks for approval only once the scope commits.
        for other in tool.alternatives:
            passed |= {name: given[name] for name in other.unrecorded & given.keys()}
        call_id = None if site.id is None else storable(str(site.id), 255)
        fingerprint = arguments.fingerprint(stored)
        alike: dict[str, Step] = {}
        if self._entry.number > 1 and not self._entry.over:
            earlier = self._earlier_calls(run, tool, arguments)
            alike = earlier.alike(arguments, stored)
            fingerprint = earlier.fingerprint(arguments, stored, fingerprint, call_id, alike)
        subject, captured = subject_of_call(tool, stored), None if tool.name in run.state.tools else captured
        call = ToolCall(
            tool.scope_rules, stored, fingerprint, call_id, tool.defer, site.proposal, code, captured, subject
        )
        if (alike or call_id is not None or run.state.in_doubt) and not tool.read_only:
            if (checked := replay_or_refuse(run, self._entry, tool, arguments, call, alike)) is None:
                return lambda: None
            call = checked
        names: list[str] = []

        def matched(step: Step) -> None:
            if site.on_replay and step.action.verdict == "succeeded":
                site.on_replay(step.name)
            names.append(step.name)
            if step.action.verdict != "succeeded":
                local_values.arguments.pop(step.name, None)
            if passed:  # A step that is done keeps the objects that it was done with.
                local_values.arguments.setdefault(step.name, passed)

        token = call_site.set(None)
        local_values.arriving[id(stored)] = passed
        try:
            found = await driver.drive(run, call_tool(run, self._entry, call, matched))
            if found.ambiguous and site.reruns and any(map(site.reruns, found.step.call_ids)):
                found = found._replace(ambiguous=False)
                matched(found.step)
        except BaseException:
            for name in names:
                run.cancels.get(name, lambda: None)()
            raise
        finally:
            del local_values.arriving[id(stored)]
            call_site.reset(token)
        with run.lock:
            return answer(run, tool, found, site.proposal)

    def _earlier_calls(self, run: LiveRun, tool: Tool, arguments: Arguments) -> EarlierCalls:
        name = tool.name
        if name not in self._earlier:
            state, shape = run.state, outline(tool)
            known = self._registry.earlier_calls.setdefault(state, {})
            earlier = known.pop(name, None)  # Another thread's first call of this tool makes an index of its own.
            if earlier is None or earlier.outline != shape:
                earlier = EarlierCalls(shape, state.start.format)
            with run.lock:
                changed = [step for step in state.steps.values() if step.revision > earlier.position]
            steps = [step for step in changed if step.declared.tool == name and step.added_in < self._entry.number]
            earlier.add(arguments, steps)
            earlier.position = state.scope.entered_at
            self._earlier[name] = known[name] = earlier
        return self._earlier[name]

    def _admit(self, run: LiveRun, tool: Tool, passed: dict[str, Any]) -> tuple[str | None, str | None]:
        """Refuses a tool that could not be compensated later. Returns its steps' `code` and `captured`."""
        local_values, registry, name = run.bindings.local_values, self._registry, tool.name
        codes = self._codes.get(name) or self._identify(run, tool, next((passed[n] for n in SELF if n in passed), None))
        if self._tools.setdefault(name, tool) is not tool:
            raise DefinitionError(f"run {run.id!r} already has another tool named {name!r}; use name=")
        if passed or tool.unrecorded or tool.alternatives:
            for each in (tool, *tool.alternatives):
                each.check_provided(
                    ((each.unrecorded | passed.keys()) & each.named_by_hooks) - {*SELF}, registry.provide
                )
            for parameter in passed.keys() & SELF:
                if self._selves.setdefault(name, passed[parameter]) is not passed[parameter]:
                    raise DefinitionError(f"{tool.where}: one run uses one `self` per tool, and this is a second")
                local_values.selves[name] = passed[parameter]
        if name not in self._codes:
            if name in run.state.tools and name not in local_values.tools:
                self._fit_to_earlier_steps(run, tool)
            registry.adopt_tool(run.state, local_values, tool)
            self._codes[name] = codes
        return codes

    def _identify(self, run: LiveRun, tool: Tool, owner: object) -> tuple[str | None, str | None]:
        """Refuses another customer's object or closure, which would spend this one's approvals and undo its calls."""
        code = self._registry.code_of_tool(tool, owner, run.id)
        values = tool.captures.values if owner is None else tool.captures.values | Captures.of([owner]).values
        captured = marks(values, run.state.start.nonce)
        if (first := run.state.steps.get(tool.name)) is None:
            return code, captured or None
        listed = self._registry.tools.get(tool.name)
        is_listed = code is None and listed is not None and (owner is None or listed.owner is not None)
        is_harmless = tool.read_only and not run.state.scope.unfinished
        if not (is_harmless or (is_listed and first.code is None)) and contradict(first.captured or "", captured):
            raise RunMismatch(f"run {run.id!r} cannot go on: {OTHER_CUSTOMER.format(what=f'tool {tool.name!r}')}")
        return code, None

    def _fit_to_earlier_steps(self, run: LiveRun, tool: Tool) -> None:
        """Checks a tool that the caller brought against its earlier steps, as entering did for the known tools."""
        _ = tool.scope_rules  # Resolving annotations may run user code, so it is done outside the lock.
        with run.lock:
            if run.released:
                return
            if reason := self._registry.tool_incompatibility(run.state, tool, run.bindings.local_values):
                raise RunMismatch(f"run {run.id!r} cannot go on: {reason}")
            for event in specs_to_tighten(run.state, run.bindings.now(), None, {tool.name: tool}):
                run.emit(event, fact=True)
