"""Which steps wait for which, going forward and going back."""

from collections.abc import Iterator

from amends.core.state import RunState

# A step's name, or (name,) for "this call of a tool and all its earlier calls", which keeps a scope's edges linear.
Node = str | tuple[str]
Edge = tuple[Node, Node]


def forward_edges(state: RunState) -> Iterator[Edge]:
    """Pairs (first, then)."""
    barrier: str | None = None
    since_barrier: list[str] = []
    for name, step in state.steps.items():
        if state.is_scope and not step.deferred:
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


def backward_edges(state: RunState) -> list[Edge]:
    """Pairs (dependent, what it depends on), with each node's pairs before any pair that points at it."""
    edges: list[Edge] = []
    latest: dict[str, Node] = {}
    for name, step in state.steps.items():
        if not state.is_scope:
            edges.extend((name, earlier) for earlier in step.declared.depends_on)
            continue
        edges.extend((name, latest[tool]) for tool in step.declared.depends_on if tool in latest)
        tool, so_far = step.declared.tool, (name,)
        edges.append((so_far, name))
        if tool in latest:
            edges.append((so_far, latest[tool]))
        latest[tool] = so_far
    return edges


def inherited_priorities(state: RunState, edges: list[Edge]) -> dict[Node, float]:
    """A step is as urgent as the most urgent step that it holds up."""
    priorities: dict[Node, float] = {
        name: step.declared.priority
        for name, step in state.steps.items()
        if step.rules.compensation is not None and step.action.may_have_effect
    }
    for dependent, earlier in edges:
        if earlier in priorities:
            priorities[dependent] = max(priorities[earlier], priorities.get(dependent, priorities[earlier]))
    return priorities
