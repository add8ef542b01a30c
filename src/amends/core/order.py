"""Which steps wait for which, going forward and going back."""

from collections.abc import Iterator

from amends.core.state import RunState
from amends.core.step import Step

# A node is a step's name, or (name,) for that step together with all earlier steps of its group. Group nodes keep the
# number of edges linear.
Node = str | tuple[str]
Edge = tuple[Node, Node]


def forward_edges(state: RunState) -> Iterator[Edge]:
    """Yields pairs (first, then) among the steps that the scheduler runs."""
    barrier: str | None = None
    since_barrier: list[str] = []
    for name, step in state.steps.items():
        if step.on_demand or step.turned_back:
            continue
        if barrier is not None:
            yield barrier, name
        if not state.start.parallel or step.declared.runs_alone:
            for earlier in since_barrier:
                yield earlier, name
            barrier, since_barrier = name, []
        else:
            for earlier in step.declared.depends_on:
                yield earlier, name
            since_barrier.append(name)


def backward_edges(steps: list[Step]) -> list[Edge]:
    """Returns pairs (first to be undone, then), with each node's pairs before any pair that points at it.

    A step is undone before the steps that it depends on, and before the previous step on its target. Every edge points
    back in time, so there is no cycle.
    """
    needed = {group for step in steps for group in step.declared.depends_on}
    if not needed and all(step.target is None and step.external_id is None for step in steps):
        return []
    edges: list[Edge] = []
    latest: dict[str, Node] = {}
    last_change: dict[tuple[str, str], str] = {}
    for step in sorted(steps, key=lambda step: step.acted_at):
        name = step.name
        edges.extend((name, latest[group]) for group in step.declared.depends_on if group in latest)
        for target in _changed_by(step):
            if target in last_change:
                edges.append((name, last_change[target]))
            last_change[target] = name
        if step.group in latest:
            edges += ((name,), name), ((name,), latest[step.group])
            latest[step.group] = (name,)
        elif step.group in needed:
            latest[step.group] = name
    return edges


def _changed_by(step: Step) -> Iterator[tuple[str, str]]:
    if step.action.may_have_effect and not step.rules.read_only:
        if step.target is not None and step.rules.orders_target:
            yield "target", step.target
        if step.external_id is not None:
            yield "external_id", step.external_id


def inherited_priorities(steps: list[Step], edges: list[Edge]) -> dict[Node, float]:
    """Returns each step's priority, raised to that of the most urgent compensation that waits for it."""
    priorities: dict[Node, float] = {
        step.name: step.declared.priority
        for step in steps
        if step.rules.compensation is not None and step.action.may_have_effect
    }
    for dependent, earlier in edges:
        if earlier in priorities:
            priorities[dependent] = max(priorities[earlier], priorities.get(dependent, priorities[earlier]))
    return priorities
