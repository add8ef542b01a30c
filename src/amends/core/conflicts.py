"""Whether a target is still as the run left it."""

from collections.abc import Iterator, Sequence
from typing import Any

from amends.core.events import Change
from amends.core.step import Step

Versioned = tuple[Any, Any]  # a stored value, and its version or None if it has none


def diff(expected: Any, found: Any, path: str = "") -> Iterator[Change]:
    if isinstance(expected, dict) and isinstance(found, dict):
        for field in {**expected, **found}:
            yield from diff(expected.get(field), found.get(field), f"{path}.{field}" if path else field)
    elif expected != found:
        yield Change(field=path or "value", expected=expected, found=found)


def own_later_changes(step: Step) -> Iterator[Step]:
    """Later steps on the same target, up to the first that is compensated: it has vouched for those after it."""
    later = step.next_on_target
    while later is not None:
        yield later
        if later.compensation is not None and later.compensation.verdict == "succeeded":
            return
        later = later.next_on_target


def evidence(step: Step) -> list[Any]:
    """The stored values whose versions `unchanged` needs, in its order."""
    (seen,) = step.call("compensation").seen or [None]
    values = [step.action.result, seen]
    for later in own_later_changes(step):
        values += [later.snapshot, later.action.result, later.compensation and later.compensation.result]
    return values


def unchanged(step: Step, current: Versioned, known: Sequence[Versioned]) -> bool:
    """True if nobody but this run, or someone whose change a person chose to overwrite, has touched the target."""
    expected, seen, *rest = known
    forced = "conflict" in step.call("compensation").forced
    if _same(current, expected) or (forced and (_same(current, seen) or current[0] == seen[0])):
        return True
    for index, later in enumerate(own_later_changes(step)):
        before, after, restored = rest[3 * index : 3 * index + 3]
        if not _same(before, expected):
            return False
        undoing = later.compensation
        if undoing is not None and undoing.verdict == "succeeded":
            checked = "reread" in undoing.rules.hooks and not undoing.forced
            return (checked and _same(current, restored)) or _same_but_for_version(current, before)
        expected = after
    return _same(current, expected)


def _same(one: Versioned, other: Versioned) -> bool:
    return one[1] is not None and bool(one[1] == other[1])


def _same_but_for_version(current: Versioned, before: Versioned) -> bool:
    return all((change.expected, change.found) == (before[1], current[1]) for change in diff(before[0], current[0]))
