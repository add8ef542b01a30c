"""The definitions that an orchestrator can advance runs with. Nothing is ever imported by a name from the ledger.

A listed definition serves any run of its name, unless the run recorded a `code` that the definition does not have.
A definition that was only given to `run` or called in a scope may hold one request's data, so it serves that run alone.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from amends.core import events as ev
from amends.core.decisions import why_no_undo
from amends.core.state import RunState
from amends.core.step import Step
from amends.define.arguments import SELF
from amends.define.captures import Captures, contradict, marks
from amends.define.compatibility import outline, saga_incompatibility, specs_to_tighten, step_incompatibility
from amends.define.frameworks import functions_of
from amends.define.saga import Saga
from amends.define.tool import Tool, tool_of
from amends.errors import DefinitionError, RunMismatch
from amends.execute.bindings import LocalValues
from amends.runtime.cache import BoundedCache
from amends.runtime.earlier_calls import EarlierCalls

# There are limits because another process may finish a run without this one hearing of it.
_MOST_REMEMBERED = 10_000
_MOST_SHARING_A_SAGA = 200_000  # Such runs keep no definition of their own alive, so they cost little.
_OTHER_CODE = (
    "was made by other code than the {what} that is registered here, such as another request's closure or the same"
    " method of another object. List its own definition in Orchestrator({option}=[...]), and recover again."
)
OTHER_CUSTOMER = (
    "it began with a {what} whose closure or object held other text or ids, such as another customer's."
    " Build it with the same values."
)

_LocalValuesByRun = BoundedCache[tuple[str, str], LocalValues]  # The key is a run's id and its nonce.


class Registry:
    def __init__(
        self, sagas: Iterable[Saga], tools: Iterable[object], provide: Mapping[str, Any], has_policy: bool = False
    ) -> None:
        self.provide, self._has_policy = provide, has_policy
        self.sagas: dict[tuple[str, int], Saga] = {}
        self.tools: dict[str, Tool] = {}
        self._forms: dict[str, list[Tool]] = {}  # A framework's tool object may hold a sync and an async function.
        self._called: set[str] = set()  # These are the names of the tools that scopes have called.
        self._first_given: dict[tuple[str, int], Saga] = {}
        self._unfinished = _LocalValuesByRun(_MOST_REMEMBERED)
        # These are the unfinished runs of the first saga that was given under its name.
        self._sharing = _LocalValuesByRun(_MOST_SHARING_A_SAGA)
        self._finished = _LocalValuesByRun(_MOST_REMEMBERED)
        self.earlier_calls = WeakKeyDictionary[RunState, dict[str, EarlierCalls]]()  # The inner key is a tool's name.
        self._checked = WeakKeyDictionary[RunState, tuple[int, object]]()  # It has the last event and outlines checked.
        for name, given in (("sagas", sagas), ("tools", tools)):
            if not isinstance(given, Iterable):
                raise DefinitionError(f"Orchestrator: {name} must be a list, not {given!r}")
        for saga in sagas:
            if not isinstance(saga, Saga):
                raise DefinitionError(f"sagas must be a list of Saga objects, not of {saga!r}")
            if self.sagas.setdefault((saga.name, saga.version), saga) is not saga:
                raise DefinitionError(f"saga {saga.name!r} version {saga.version} is listed twice; raise one's version")
        for fn in tools:
            if not (forms := [form for form in map(tool_of, functions_of(fn)) if form]):
                raise DefinitionError(f"{fn!r} is not a tool; decorate it with @compensable(...)")
            tool = forms[0]
            self._forms.setdefault(tool.name, forms)
            known = self.tools.setdefault(tool.name, tool)
            if known.wrapper is not tool.wrapper or known.owner is not tool.owner:
                raise DefinitionError(f"two tools are named {tool.name!r}; give one another with name=")

    def check_saga(self, saga: Saga) -> None:
        if not isinstance(saga, Saga):
            raise DefinitionError(f"expected a Saga, not {saga!r}")
        saga.check_provided(self.provide)

    def code_of_saga(self, saga: Saga, run_id: str) -> str | None:
        """Returns the `code` that a new run records so that no namesake serves it, or None if a listed namesake may."""
        listed = self.sagas.get((saga.name, saga.version))
        code = None if listed is saga else saga.captures.code(listed.captures if listed else None, run_id)
        return code and f"{code} {marks(saga.captures.values, run_id)}".rstrip()

    def code_of_tool(self, tool: Tool, owner: object, run_id: str) -> str | None:
        """Returns the `code` for a scope's step. Its object is a separate part, as `provide` may supply that later."""
        listed = self.tools.get(tool.name)
        is_listed = any(form.wrapper is tool.wrapper for form in self._forms.get(tool.name, ()))
        code = None if is_listed else tool.captures.code(listed.captures if listed else None, run_id)
        owners_code = None
        if owner is not None and (listed is None or listed.owner_captures):
            owners_code = Captures.of([owner]).code(listed.owner_captures if listed else None, run_id)
        return f"{code or ''}.{owners_code}" if owners_code else code

    def saga_of(self, state: RunState) -> Saga | None:
        """Returns the saga that this orchestrator was given for the run, or else the listed one if it made the run."""
        own = self._own(state)
        if own is not None and own.saga is not None and own.saga.name == state.start.saga:
            return own.saga
        listed, code = self._listed_saga(state), state.start.code
        return listed if listed is None or code is None or listed.captures.made(code, state.id) else None

    def local_values_of(self, state: RunState) -> LocalValues:
        """Returns what this process remembers of a run, and adds the listed tools that made its other steps."""
        local_values = self._own(state) or LocalValues(salt=state.start.nonce)
        if names := (state.tools.keys() - local_values.tools.keys()) & self.tools.keys():
            codes = {(step.declared.tool, step.code) for step in state.steps.values() if step.code}
            names -= {name for name, code in codes if name in names and not self._listed_made(name, code, state.id)}
            local_values.tools.update((name, self.tools[name]) for name in names)
        return local_values

    def adopt_saga(self, state: RunState, local_values: LocalValues, saga: Saga) -> None:
        """Makes the saga given to `run` or `start` serve that run from now on, or refuses another customer's."""
        listed, local_values.salt = self._listed_saga(state) is saga, state.start.nonce
        self._check_is_same_customers(state, saga)
        local_values.saga = None if listed and state.start.code is None else saga
        if local_values.saga is not None and self._own(state) is None:
            self._keep(state, local_values)

    def _check_is_same_customers(self, state: RunState, saga: Saga) -> None:
        code, listed = state.start.code, self._listed_saga(state)
        if code is None and (listed is None or listed is saga or listed.captures.objects == saga.captures.objects):
            return
        recorded = code.partition(" ")[2] if code else marks(listed.captures.values if listed else (), state.id)
        if contradict(recorded, marks(saga.captures.values, state.id)):
            raise RunMismatch(f"run {state.id!r} cannot go on: {OTHER_CUSTOMER.format(what='saga')}")

    def disown(self, state: RunState, local_values: LocalValues) -> None:
        """Reverses `adopt_saga` for a new run whose id turned out to be another caller's."""
        if self._own(state) is local_values:
            self._drop(state)

    def adopt_tool(self, state: RunState, local_values: LocalValues, tool: Tool) -> None:
        """Makes the tool that a scope called serve that run from now on."""
        local_values.tools[tool.name], local_values.salt = tool, state.start.nonce
        self._called.add(tool.name)
        if self.tools.get(tool.name) is not tool:
            self._keep(state, local_values)

    def remember(self, state: RunState, local_values: LocalValues) -> None:
        """Keeps what a later recovery or `undo` needs of a run that this process releases.

        An unrecorded argument is kept only for a call that is still to be made. The caller may have closed the others.
        """
        if not state.finished and (local_values.saga or local_values.tools or local_values.results):
            passed = dict(local_values.arguments).items()
            unmade = {name: values for name, values in passed if _is_unmade(state.steps.get(name))}
            self._keep(state, replace(local_values, arguments=unmade))
        elif self._has_its_own(local_values) and why_no_undo(state) is None:
            self._keep(
                state,
                LocalValues(local_values.tools, local_values.selves, salt=local_values.salt, saga=local_values.saga),
            )
        else:
            self._drop(state)

    def lacks_name(self, state: RunState, local_values: LocalValues) -> bool:
        """Tells whether this orchestrator has nothing under the name of the run's saga, or of one of its tools."""
        if state.is_scope:
            known = local_values.tools.keys() | self.tools.keys()
            return any(step.declared.tool not in known for step in _open_steps(state))
        return local_values.saga is None and self._listed_saga(state) is None

    def unchecked(self, state: RunState, local_values: LocalValues) -> Collection[Step]:
        """Returns the steps that have changed since `note_checked`, or all of them if the definitions have."""
        position, outlines = self._checked.get(state, (0, None))
        if outlines is None or outlines != _outlines(local_values):
            return state.steps.values()
        return [step for step in state.steps.values() if step.revision > position]

    def note_checked(self, state: RunState, local_values: LocalValues) -> None:
        """Notes that a scope's steps fit the tools in `local_values`, and have recorded their preconditions."""
        self._checked[state] = state.seq, _outlines(local_values)

    def incompatibility(self, state: RunState, local_values: LocalValues, *, entering: bool = False) -> str | None:
        """Says why this process cannot advance the run. A caller who is `entering` a scope may bring its own tools."""
        if reason := self.missing_policy(state):
            return reason
        if not state.is_scope:
            saga = self.saga_of(state)
            reason = saga_incompatibility(state, saga or self._listed_saga(state), self.provide)
            if saga is None and reason is None:
                return f"this run of saga {state.start.saga!r} {_OTHER_CODE.format(what='saga', option='sagas')}"
            return reason
        for step in _open_steps(state, self.unchecked(state, local_values) if entering else None):
            name = step.declared.tool
            if (tool := local_values.tools.get(name)) is not None:
                if reason := self._step_incompatibility(step, tool, local_values):
                    return reason
            elif not (entering and (name in self.tools or name in self._called) and _can_wait_for_caller(step)):
                return self.missing_tool(step)
        return None

    def missing_policy(self, state: RunState) -> str | None:
        """Refuses a run that began under a policy if this orchestrator has none, since its calls would go unchecked."""
        if state.start.has_policy and not self._has_policy:
            return "it began under a policy, and this orchestrator has none. Give it Orchestrator(policy=...)."
        return None

    def tool_incompatibility(self, state: RunState, tool: Tool, local_values: LocalValues) -> str | None:
        """Says why a tool cannot serve the scope's steps of its name."""
        steps = (step for step in _open_steps(state) if step.declared.tool == tool.name)
        return next(filter(None, (self._step_incompatibility(step, tool, local_values) for step in steps)), None)

    def missing_tool(self, step: Step) -> str:
        name = step.declared.tool
        if name in self.tools:
            return f"step {step.name!r} {_OTHER_CODE.format(what=f'tool {name!r}', option='tools')}"
        return f"tool {name!r} is not registered here. Add it to Orchestrator(tools=[...]), and recover again."

    def _step_incompatibility(self, step: Step, tool: Tool, local_values: LocalValues) -> str | None:
        try:
            reason = step_incompatibility(step, tool, tool.scope_rules)
            needed = tool.unrecorded & tool.named_by_hooks
            tool.check_provided(needed - set(SELF if tool.name in local_values.selves else ()), self.provide)
        except DefinitionError as error:
            return f"{error}."
        if reason:
            return f"tool {tool.name!r} no longer fits step {step.name!r}: {reason}. Register the tool as it was."
        return None

    def _listed_saga(self, state: RunState) -> Saga | None:
        return self.sagas.get((state.start.saga or "", state.start.version or 0))

    def _listed_made(self, name: str, code: str, run_id: str) -> bool:
        code, _, owners_code = code.partition(".")
        owner = self.tools[name].owner_captures
        made = any(form.captures.made(code, run_id) for form in self._forms[name])
        return made and (owner is None or owner.made(owners_code, run_id))

    def _own(self, state: RunState) -> LocalValues | None:
        key = state.id, state.start.nonce
        return self._unfinished.get(key) or self._sharing.get(key) or self._finished.get(key)

    def _keep(self, state: RunState, local_values: LocalValues) -> None:
        kept, saga = self._unfinished, local_values.saga
        if state.finished:
            kept = self._finished
        elif saga is not None and self._first_given.setdefault((saga.name, saga.version), saga) is saga:
            kept = self._sharing
        kept[state.id, state.start.nonce] = local_values
        self._drop(state, but_from=kept)

    def _drop(self, state: RunState, but_from: _LocalValuesByRun | None = None) -> None:
        for kept in (self._unfinished, self._sharing, self._finished):
            if kept is not but_from:
                kept.pop((state.id, state.start.nonce), None)

    def _has_its_own(self, local_values: LocalValues) -> bool:
        """Tells whether the run has definitions of its own, without which the listed ones could not `undo` it."""
        for name, tool in local_values.tools.items():
            listed = self.tools.get(name)
            if listed is None or listed.wrapper is not tool.wrapper:
                return True
            if listed.owner is not None and local_values.selves.get(name, listed.owner) is not listed.owner:
                return True
        return local_values.saga is not None


def _outlines(local_values: LocalValues) -> object:
    return {name: outline(tool) for name, tool in local_values.tools.items()}, set(local_values.selves)


def tightening_events(
    state: RunState, steps: Iterable[Step], now: float, saga: Saga | None, local_values: LocalValues
) -> list[ev.Event]:
    """Returns the events that add a deploy's stricter preconditions to a run.

    A definition that does not fit the run adds none, because the definition that does fit would then be refused.
    """
    events = specs_to_tighten(state, now, saga, local_values.tools, steps)
    if not events:
        return events
    if saga is not None:
        options = (each for tool in saga.tools.values() for each in (tool, *tool.alternatives))
        provided = {name for each in options for name in each.unrecorded}  # A missing `provide` does not matter here.
        return [] if saga_incompatibility(state, saga, {*provided, *SELF}) else events
    tools = ((step, local_values.tools.get(step.declared.tool)) for step in _open_steps(state))
    return [] if any(tool and step_incompatibility(step, tool, tool.scope_rules) for step, tool in tools) else events


def _open_steps(state: RunState, among: Iterable[Step] | None = None) -> Iterator[Step]:
    """Yields the steps of a scope whose tool may still be needed."""
    for step in state.steps.values() if among is None else among:
        action = step.action
        undoable = step.rules.compensation is not None and action.may_have_effect and not state.pivot
        if undoable or action.running or _is_unmade(step) or step.on_failure == "hook":
            yield step


def _is_unmade(step: Step | None) -> bool:
    return step is not None and (step.action.verdict is None or step.has_alternative)


def _can_wait_for_caller(step: Step) -> bool:
    """Tells whether a step can wait for its caller to bring the tool. A call in flight or a due lookup cannot."""
    calls = (call for call in (step.action, step.compensation) if call is not None)
    return not any(call.running or (call.in_doubt and "lookup" in call.rules.hooks) for call in calls)
