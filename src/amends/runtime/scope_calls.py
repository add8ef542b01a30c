"""The tool calls of one entry of a scope, from their arguments to their answers."""

from collections.abc import Callable
from typing import Any

from amends.core.matching import ToolCall, Visit
from amends.core.step import Step
from amends.definition.context import CallSite, call_site
from amends.definition.faults import storable
from amends.definition.tool import SELF, Tool
from amends.engine.scope import call_tool
from amends.errors import DefinitionError
from amends.runtime.answers import answer
from amends.runtime.driver import Driver
from amends.runtime.live import LiveRun
from amends.runtime.registry import Registry

_NO_SITE = CallSite()


class ScopeCalls:
    def __init__(self, registry: Registry, visit: Visit) -> None:
        self._registry, self._visit = registry, visit
        self._tools: dict[str, Tool] = {}
        self._selves_seen: set[str] = set()

    async def make(
        self, driver: Driver, run: LiveRun, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Any]:
        """Returns what gives the caller its result or raises its error, outside this coroutine."""
        site = call_site.get() or _NO_SITE
        memory = run.bindings.memory
        stored, live = tool.store_arguments(tool.by_name(args, kwargs))
        unrecorded = {name: value for name, value in live.items() if name not in stored}
        self._admit(run, tool, unrecorded)
        if site.proposal and tool.defer:
            return lambda: None  # it asks only once the scope commits
        call_id = None if site.id is None else storable(str(site.id), 255)
        call = ToolCall(tool.scope_rules, stored, tool.fingerprint(stored), call_id, tool.defer, site.proposal)
        names: list[str] = []

        def matched(step: Step) -> None:
            if site.on_replay and step.action.verdict == "succeeded":
                site.on_replay(step.name)
            names.append(step.name)
            memory.arguments[step.name] = live

        token = call_site.set(None)
        try:
            found = await driver.drive(run, call_tool(run, self._visit, call, matched))
            if found.ambiguous and site.reruns and any(map(site.reruns, found.step.call_ids)):
                found = found._replace(ambiguous=False)
                matched(found.step)
        except BaseException:
            for name in names:
                run.cancels.get(name, lambda: None)()
            raise
        finally:
            call_site.reset(token)
            for name in names:
                step = run.state.steps.get(name)
                memory.arguments.pop(name, None)
                if unrecorded and step and (step.action.verdict is None or step.has_alternative):
                    memory.arguments[name] = unrecorded  # for the call that is still to be made
        with run.lock:
            return answer(run, tool, found, site.proposal)

    def _admit(self, run: LiveRun, tool: Tool, unrecorded: dict[str, Any]) -> None:
        """Refuses a tool that could not be compensated later, before its first effect."""
        memory, registry = run.bindings.memory, self._registry
        if self._tools.setdefault(tool.name, tool) is not tool:
            raise DefinitionError(f"run {run.id!r} already has another tool named {tool.name!r}; use name=")
        if unrecorded or tool.unrecorded or tool.alternatives:
            for each in (tool, *tool.alternatives):
                each.check_provided(
                    ((each.unrecorded | unrecorded.keys()) & each.named_by_hooks) - {*SELF}, registry.provide
                )
            for name in unrecorded.keys() & SELF:
                if memory.selves.setdefault(tool.name, unrecorded[name]) is not unrecorded[name]:
                    if tool.name in self._selves_seen:
                        raise DefinitionError(f"{tool.where}: one run uses one `self` per tool, and this is a second")
                    memory.selves[tool.name] = unrecorded[name]
                self._selves_seen.add(tool.name)
        memory.tools[tool.name] = tool
        registry.add_tool(tool)
