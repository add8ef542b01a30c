"""Checking that today's definition can serve what a run recorded under an earlier one."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from amends.core import events as ev
from amends.core.spec import StepSpec
from amends.core.state import RunState
from amends.core.step import Step
from amends.core.values import is_withheld
from amends.define.function import REQUIRED
from amends.define.saga import Saga
from amends.define.tool import Tool
from amends.errors import DefinitionError


def outline(tool: Tool) -> tuple[object, ...]:
    """Returns what decides whether a tool fits a scope's steps. Each request's closure of one function has the same."""
    required = [(name, default is REQUIRED) for name, default in tool.parameters.items()]
    signature = required, tool.action.function.takes_any_keyword, tool.unrecorded, tool.named_by_hooks
    code = getattr(tool.action.function.fn, "__code__", None)
    return tool.scope_rules, code, signature, [outline(each) for each in tool.alternatives]


def rules_incompatibility(recorded: StepSpec, declared: StepSpec) -> str | None:
    """Says why a step that was recorded under one spec cannot go on under today's."""
    if (recorded.compensation is None, recorded.pivot) != (declared.compensation is None, declared.pivot):
        return f"it was {recorded.compensability}{' and a pivot' if recorded.pivot else ''}, and that has changed"
    for then, now in ((recorded.action, declared.action), (recorded.compensation, declared.compensation)):
        if then and now and (gone := set(then.hooks) - set(now.hooks) - {"arguments"}):
            return f"it no longer has its {', '.join(sorted(gone))}"
        if then and now and then.idempotent and not now.idempotent:
            return "it is no longer idempotent"
    earlier, later = recorded.alternatives or (), declared.alternatives or ()
    if [each.tool for each in earlier] != [each.tool for each in later[: len(earlier)]]:
        return "its alternatives have changed"
    return next(filter(None, map(rules_incompatibility, earlier, later)), None)


def arguments_incompatibility(tool: Tool, stored: Mapping[str, Any] | None) -> str | None:
    """Says why arguments that were stored earlier cannot fill today's parameters."""
    if stored is None or tool.action.function.takes_any_keyword:
        return None
    required = {name for name, default in tool.parameters.items() if default is REQUIRED} - tool.unrecorded
    by_value = {name for name, entry in stored.items() if not is_withheld(entry)}
    changed = (by_value - tool.parameters.keys()) | (required - stored.keys())
    return f"its parameters have changed ({', '.join(sorted(changed))})" if changed else None


def step_incompatibility(step: Step, tool: Tool, rules: StepSpec) -> str | None:
    filled = not step.option or step.action.attempts
    return rules_incompatibility(step.declared, rules) or arguments_incompatibility(
        tool.option(step.option), step.arguments if filled else None
    )


def saga_incompatibility(state: RunState, saga: Saga | None, provided: Collection[str]) -> str | None:
    """Says why a saga cannot advance that run."""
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
        reason = step_incompatibility(step, saga.tools[name], saga.rules[name])
        if reason or not set(saga.rules[name].uses or ()) <= set(step.declared.uses or ()):
            return f"step {name!r} of {what} no longer fits: {reason or 'it now uses other results'}. {fix}"
    return None


def specs_to_tighten(
    state: RunState, now: float, saga: Saga | None, tools: Mapping[str, Tool], among: Iterable[Step] | None = None
) -> list[ev.Event]:
    """Returns the events that give a run, or some steps, the preconditions of today's definitions, where those fit."""
    events: list[ev.Event] = []
    for step in state.steps.values() if among is None else among:
        name, tool = step.name, tools.get(step.declared.tool)
        today = saga.rules.get(name) if saga else tool and tool.scope_rules
        if today and today != step.declared and not rules_incompatibility(step.declared, today):
            rules = step.declared.tightened_by(today)
            if rules != step.declared:
                events.append(ev.SpecTightened(at=now, step=name, rules=rules))
    return events
