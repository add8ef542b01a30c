"""Sagas and runs as Mermaid flowcharts. Solid arrows go forward, and dotted ones to a compensation."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Protocol

from amends.core import events as ev
from amends.core.order import Edge, forward_edges
from amends.core.spec import Compensability, StepSpec
from amends.core.state import RunState
from amends.report.model import Entry, Report
from amends.report.text import printable

_CLASSES = {
    "good": ("fill:#dcf3e3,stroke:#1d7a3e,color:#111", ("succeeded",)),
    "bad": ("fill:#fde3e1,stroke:#b3261e,color:#111", ("failed",)),
    "open": ("fill:#fff1cc,stroke:#8a5a00,color:#111", ("unknown", "conflict", "waiting", "left")),
}
_CLASS_OF = {status: f":::{name}" for name, (_, statuses) in _CLASSES.items() for status in statuses}


class DeclaredSaga(Protocol):
    """What a diagram shows of a saga."""

    name: str
    parallel: bool

    @property
    def rules(self) -> dict[str, StepSpec]: ...


def saga_diagram(saga: DeclaredSaga) -> str:
    start = ev.Started(
        at=0,
        nonce="",
        saga=saga.name,
        steps=saga.rules,
        parallel=saga.parallel,
    )
    lines = []
    for index, (name, rules) in enumerate(saga.rules.items()):
        lines.append(f"s{index}[{_label(name, *_traits(rules))}]")
        if undoing := rules.compensation:
            notes = ["needs approval"] if undoing.approval else []
            notes += ["may cost a fee"] if undoing.cost or "cost" in undoing.hooks else []
            lines.append(f"s{index} -.-> c{index}([{_label(_undoing(name, rules.compensability), *notes)}])")
    return _chart(lines, list(saga.rules), list(forward_edges(RunState(saga.name, start))))


def run_diagram(report: Report, history: Sequence[Entry]) -> str:
    """Returns the flowchart of a run. A scope's steps are drawn in the order in which they were called."""
    start = history[0].event
    assert isinstance(start, ev.Started)
    lines = [f"classDef {name} {style}" for name, (style, _) in _CLASSES.items()]
    for index, (name, step) in enumerate(report.steps.items()):
        lines.append(f"s{index}[{_label(name, step.status)}]{_CLASS_OF.get(step.status, '')}")
        if step.compensation:
            label = _label(_undoing(name, step.compensability), step.compensation)
            lines.append(f"s{index} -.-> c{index}([{label}]){_CLASS_OF.get(step.compensation, '')}")
    edges = pairwise(report.steps) if report.saga is None else forward_edges(RunState(report.run_id, start))
    return _chart(lines, list(report.steps), list(edges))


def _traits(rules: StepSpec) -> Iterator[str]:
    if rules.compensability is Compensability.IRREVERSIBLE:
        yield "cannot be undone"
    elif rules.read_only:
        yield "no effect"
    if rules.pivot:
        yield "pivot"
    if rules.action.approval:
        yield "needs approval"
    yield from (f"or else {other.tool}" for other in rules.alternatives or ())


def _undoing(name: str, compensability: Compensability) -> str:
    undoable = compensability in (Compensability.AUTOMATIC, Compensability.CONDITIONAL)
    return f"{'undo' if undoable else 'correct'} {name}"


def _label(*lines: str) -> str:
    """Returns a node's label. Anything that Mermaid could read as syntax, Markdown or HTML becomes a numeric entity."""
    escaped = ("".join(c if c.isalnum() or c == " " else f"#{ord(c)};" for c in printable(line)) for line in lines)
    return f'"{"<br>".join(escaped)}"'


def _chart(lines: list[str], names: list[str], edges: list[Edge]) -> str:
    """Returns the flowchart's text, without any arrow that two others imply."""
    index: dict[object, int] = {name: number for number, name in enumerate(names)}
    after: dict[int, set[int]] = {number: set() for number in index.values()}
    before: dict[int, set[int]] = {number: set() for number in index.values()}
    for first, then in edges:
        after[index[first]].add(index[then])
        before[index[then]].add(index[first])
    arrows = (f"s{a} --> s{b}" for a in after for b in sorted(after[a]) if after[a].isdisjoint(before[b]))
    return "\n    ".join(["flowchart LR", *lines, *arrows])
