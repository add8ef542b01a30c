"""The definitions that an orchestrator can move runs with. Nothing is ever imported by a name from the ledger."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from amends.core import events as ev
from amends.core.decisions import why_no_undo
from amends.core.rules import Rules
from amends.core.state import RunState
from amends.core.step import Step
from amends.definition.bindings import Memory
from amends.definition.frameworks import function_of
from amends.definition.function import REQUIRED
from amends.definition.saga import Saga
from amends.definition.tool import SELF, Tool, misfit, tool_of
from amends.errors import DefinitionError

_MOST_REMEMBERED = 10_000


def _keep(kept: OrderedDict[Any, Any], key: object, value: object) -> None:
    kept[key] = value
    if len(kept) > _MOST_REMEMBERED:
        kept.popitem(last=False)


def _misfit(step: Step, tool: Tool, rules: Rules) -> str | None:
    filled = not step.option or step.action.attempts
    return misfit(step.declared, rules) or tool.option(step.option).misfit(step.arguments if filled else None)


def saga_obstacle(state: RunState, saga: Saga | None, provided: Collection[str]) -> str | None:
    """Why that definition cannot move that run."""
    what = f"saga {state.start.saga!r} version {state.start.version}"
    if saga is None:
        return f"{what} is not registered here. Add it to Orchestrator(sagas=[...]), and recover again."
    fix = "Register the definition that the run began with, and give the new one a higher version."
    if list(saga.tools) != list(state.steps):
        return f"{what} began with the steps {', '.join(state.steps)}, and now has {', '.join(saga.tools)}. {fix}"
    try:
        saga.check_provided(provided)
    except DefinitionError as error:
        return f"{error}."
    for name, step in state.steps.items():
        reason = _misfit(step, saga.tools[name], saga.rules[name])
        if reason or not set(saga.rules[name].uses or ()) <= set(step.declared.uses or ()):
            return f"step {name!r} of {what} no longer fits: {reason or 'it now uses other results'}. {fix}"
    return None


def added_gates(state: RunState, now: float, saga: Saga | None, memory: Memory) -> list[ev.Event]:
    """The events that put a run under the gates of today's definitions, where those fit it."""
    events: list[ev.Event] = []
    for name, step in state.steps.items():
        tool = memory.tools.get(step.declared.tool)
        today = saga.rules.get(name) if saga else tool and tool.scope_rules
        if today and today != step.declared and not misfit(step.declared, today):
            rules = step.declared.with_gates_of(today)
            if rules != step.declared:
                events.append(ev.GatesAdded(at=now, step=name, rules=rules))
    return events


class Registry:
    def __init__(self, sagas: Iterable[Saga], tools: Iterable[object], provide: Mapping[str, Any]) -> None:
        self.provide = provide
        self.sagas: dict[tuple[str, int], Saga] = {}
        self.tools: dict[str, Tool] = {}
        self._memories: OrderedDict[str, Memory] = OrderedDict()
        self._own_sagas: OrderedDict[tuple[str, int], Saga] = OrderedDict()  # by run and version
        for name, given in (("sagas", sagas), ("tools", tools)):
            if not isinstance(given, Iterable):
                raise DefinitionError(f"Orchestrator: {name} must be a list, not {given!r}")
        for saga in sagas:
            if not isinstance(saga, Saga):
                raise DefinitionError(f"sagas must be a list of Saga objects, not of {saga!r}")
            if self.sagas.setdefault((saga.name, saga.version), saga) is not saga:
                raise DefinitionError(f"saga {saga.name!r} version {saga.version} is listed twice; raise one's version")
        for fn in tools:
            if (tool := tool_of(function_of(fn))) is None:
                raise DefinitionError(f"{fn!r} is not a tool; decorate it with @compensable(...)")
            known = self.tools.setdefault(tool.name, tool)
            if known.wrapper is not tool.wrapper or known.owner is not tool.owner:
                raise DefinitionError(f"two tools are named {tool.name!r}; give one another with name=")

    def check_saga(self, saga: Saga) -> None:
        if not isinstance(saga, Saga):
            raise DefinitionError(f"expected a Saga, not {saga!r}")
        saga.check_provided(self.provide)

    def saga_of(self, state: RunState) -> Saga | None:
        name, version = state.start.saga or "", state.start.version or 0
        own = self._own_sagas.get((state.id, version))
        return own if own is not None and own.name == name else self.sagas.get((name, version))

    def add_saga(self, saga: Saga, run_id: str) -> None:
        """A saga that is built for each request may hold that request's data, so it serves its own run only."""
        self._own_sagas.pop((run_id, saga.version), None)
        if self.sagas.setdefault((saga.name, saga.version), saga) is not saga:
            _keep(self._own_sagas, (run_id, saga.version), saga)

    def add_tool(self, tool: Tool) -> None:
        self.tools.setdefault(tool.name, tool)

    def memory_of(self, state: RunState) -> Memory:
        """What this process remembers of a run, with registered tools for the rest."""
        memory = self._memories.get(state.id) or Memory()
        for name in state.tools.keys() - memory.tools.keys():
            if name in self.tools:
                memory.tools[name] = self.tools[name]
        return memory

    def remember(self, state: RunState, memory: Memory) -> None:
        self._memories.pop(state.id, None)
        if not state.finished:
            if memory.tools or memory.results:
                _keep(self._memories, state.id, memory)
        elif memory.tools and why_no_undo(state) is None and self._has_its_own(memory):
            _keep(self._memories, state.id, Memory(memory.tools, memory.selves))

    def _has_its_own(self, memory: Memory) -> bool:
        """Whether an `undo` with the registered tools would act through another request's closure or object."""
        for name, tool in memory.tools.items():
            known = self.tools[name]
            other_owner = known.owner is not None and memory.selves.get(name, known.owner) is not known.owner
            if known.wrapper is not tool.wrapper or other_owner:
                return True
        return False

    def obstacle(self, state: RunState, memory: Memory) -> str | None:
        """Why this process cannot move that run."""
        if not state.is_scope:
            return saga_obstacle(state, self.saga_of(state), self.provide)
        for step in state.steps.values():
            name, action = step.declared.tool, step.action
            undoable = step.rules.compensation is not None and action.may_have_effect and not state.pivot
            if not (
                undoable
                or action.verdict is None
                or action.running
                or step.has_alternative
                or step.on_failure == "hook"
            ):
                continue
            if (tool := memory.tools.get(name)) is None:
                return f"tool {name!r} is not registered here. Add it to Orchestrator(tools=[...]), and recover again."
            try:
                reason = _misfit(step, tool, tool.scope_rules)
                needed = set(tool.unrecorded & tool.named_by_hooks)
                if action.verdict is None and not action.attempts and state.phase == "committed":
                    needed |= {each for each in tool.unrecorded if tool.parameters.get(each) is REQUIRED}
                    needed -= memory.arguments.get(step.name, {}).keys()
                tool.check_provided(needed - set(SELF if name in memory.selves else ()), self.provide)
            except DefinitionError as error:
                return f"{error}."
            if reason:
                return f"tool {name!r} no longer fits step {step.name!r}: {reason}. Register the tool as it was."
        return None
