"""Detects whether someone else has changed a step's target. Values are compared as plain JSON, without type tags."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from amends.core.events import Change, Reading
from amends.core.state import RunState
from amends.core.step import Step
from amends.core.values import plain

Versioned = tuple[Any, Any]  # This is a stored value, and its version or None if it has none.


def diff(expected: Any, found: Any) -> tuple[Change, ...]:
    return tuple(_changes(plain(expected), plain(found), ""))


def _changes(expected: Any, found: Any, path: str) -> Iterator[Change]:
    if isinstance(expected, dict) and isinstance(found, dict):
        for field in {**expected, **found}:
            yield from _changes(expected.get(field), found.get(field), f"{path}.{field}" if path else field)
    elif expected != found:
        yield Change(field=path or "value", expected=expected, found=found)


def _was_forced_over(step: Step, found: Any) -> bool:
    """Whether a person chose `force` after they were shown the target as it is now."""
    call = step.call("compensation")
    return "conflict" in call.forced and call.conflict is not None and plain(call.conflict.seen) == [plain(found)]


def snapshot_is_safe_to_restore(step: Step, reading: Reading, steps: Iterable[Step]) -> bool:
    """Whether the target is as the step found it, as the step left it, or as this run has restored it.

    Restoring a target can itself change it, as by giving it a new version. So the target is also safe if a later step
    found it as this step left it, and it is now as that later step's compensation left it.
    """
    effect, found = step.action.effect, plain(reading)
    left = plain(effect and effect.after)
    if _was_forced_over(step, reading):
        return True
    if found in (left, {"value": plain(step.snapshot)}):
        return True
    for later in chain(filter(None, [step.next_on_target]), steps):
        restored = later.compensation.effect if later.compensation and later.acted_at > step.acted_at else None
        if restored and found == plain(restored.after) and left == {"value": plain(later.snapshot)}:
            return True
    return False


def snapshot_was_undone(state: RunState, step: Step) -> bool:
    """Whether an earlier step on the same target has been compensated ahead of this one, which restores a snapshot."""
    is_late = step.had_late_news or 0 < state.first_compensation < step.succeeded_seq
    if not (is_late and step.call("compensation").rules.restores_snapshot):
        return False
    undone = (other for other in state.steps.values() if other.compensation and other.compensation.may_have_effect)
    return any(other.acted_at < step.acted_at and _may_share_target(step, other) for other in undone)


def _may_share_target(step: Step, other: Step) -> bool:
    """Whether two steps may have acted on the same target.

    A step that a person confirmed has no external id, so it may share that of any step that restores a snapshot.
    """
    if step.target is not None and step.target == other.target:
        return True
    if not all("external_id" in each.action.rules.hooks for each in (step, other)):
        return False
    if None in (step.external_id, other.external_id):
        return other.call("compensation").rules.restores_snapshot
    return step.external_id == other.external_id


def own_later_changes(step: Step) -> Iterator[Step]:
    """Yields later steps on the same target, up to the first that is compensated, whose check covered the rest."""
    later = step.next_with_id or step.next_on_target
    while later is not None:
        yield later
        if later.compensation is not None and later.compensation.verdict == "succeeded":
            return
        later = later.next_with_id or later.next_on_target


def evidence(step: Step) -> list[Any]:
    """Returns the stored values whose versions `unchanged` needs, in the order that it reads them."""
    conflict = step.call("compensation").conflict
    values = [step.action.result, conflict.seen[0] if conflict and conflict.seen else None]
    for later in own_later_changes(step):
        values += [later.snapshot, later.action.result, later.compensation and later.compensation.result]
    return values


def unchanged(step: Step, current: Versioned, known: Sequence[Versioned]) -> bool:
    """Whether a reread shows that only this run, or someone whom a person chose to overwrite, touched the target."""
    expected, seen, *rest = known
    forced = "conflict" in step.call("compensation").forced
    if _same(current, expected) or (forced and _same(current, seen)) or _was_forced_over(step, current[0]):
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
    return one[1] is not None and bool(plain(one[1]) == plain(other[1]))


def _same_but_for_version(current: Versioned, before: Versioned) -> bool:
    versions = plain(before[1]), plain(current[1])
    return all((change.expected, change.found) == versions for change in diff(before[0], current[0]))
