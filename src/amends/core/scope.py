"""A scope's own state: its entries, and indexes of the tool calls that became its steps."""

from collections.abc import Iterator
from typing import TypeVar

from amends.core.step import Step

K = TypeVar("K")
_TURN_ENDS = "\x1f"


def call_id(id: str | None, turn: str | int | None = None) -> str | None:
    """Returns the id under which a scope knows a call. An empty id outside any turn identifies nothing."""
    if turn is None:
        return None if id is None or id == "" else str(id)
    return f"{turn}{_TURN_ENDS}{id or ''}"


def split_call_id(id: str) -> tuple[str | None, str]:
    """Returns the model's turn, if the id has one, and the provider's own id."""
    turn, has_turn, bare = id.rpartition(_TURN_ENDS)
    return turn if has_turn else None, bare


def names_same_call(one: str, other: str) -> bool:
    """Whether two call ids agree, in their turns too if both have one."""
    (turn, bare), (other_turn, other_bare) = split_call_id(one), split_call_id(other)
    return bare == other_bare and (turn is None or other_turn is None or turn == other_turn)


def makes_good(step: Step, failure: Step) -> bool:
    """Whether a success of `step` closes that failure: it is an equal call, or a model correcting itself.

    A correction calls the same tool on the same target, and was asked for after the failure had been returned.
    """
    if step.fingerprint == failure.fingerprint:
        return True
    same_target = step.asked_target is not None and step.asked_target == failure.asked_target
    same_target = same_target and (step.group, step.subject) == (failure.group, failure.subject)
    return same_target and step.first_position > failure.revision and not _turns(step) & _turns(failure)


def _turns(step: Step) -> set[str | None]:
    return {split_call_id(id)[0] for id in step.call_ids} - {None}


class ScopeState:
    """The state of a scope. Each index maps fingerprints to steps, unless its name says otherwise."""

    def __init__(self) -> None:
        self.entry = 1
        self.entered_at = 1  # This is the position of the event that began the current entry.
        self.waits_until: float | None = None
        self.suspended = False
        self.calls_of: dict[str, int] = {}
        self.by_fingerprint: dict[str, list[Step]] = {}
        self.by_call_id: dict[str, list[Step]] = {}
        self.unfinished: dict[str, dict[str, Step]] = {}
        self.replaceable: dict[str, dict[str, Step]] = {}  # These steps failed, and have an alternative left.
        self._failures: dict[str, dict[str, Step]] = {}
        self._failures_by_target: dict[tuple[str, str | None], dict[str, Step]] = {}

    def open_failures(self) -> Iterator[Step]:
        """Yields the failures that nothing has made good."""
        for equals in self._failures.values():
            yield from equals.values()

    def unfinished_calls(self) -> Iterator[Step]:
        for equals in self.unfinished.values():
            yield from equals.values()

    def steps_that_heed_the_phase(self, past_pivot: bool) -> list[Step]:
        """Returns the steps whose next action can change when the scope is left or entered, before it commits."""
        return [*self.unfinished_calls(), *(self.open_failures() if past_pivot else ())]

    def add(self, step: Step, id: str | None) -> None:
        step.added_in = self.entry
        self.calls_of[step.group] = self.calls_of.get(step.group, 0) + 1
        equals = self.by_fingerprint.setdefault(step.fingerprint, [])
        step.nth = len(equals)
        if equals and equals[-1].action.verdict == "failed":
            equals[-1].action.given_up = "superseded"
        equals.append(step)
        self.note_call_id(step, id)

    def unconfirmed_failure(self, fingerprint: str) -> str | None:
        """Returns the latest such call if it has failed, and one of its attempts was ruled out without a reply."""
        for step in self.by_fingerprint.get(fingerprint, [])[-1:]:
            if step.action.verdict == "failed" and any(each.evidence != "reply" for each in step.action.history):
                return step.name
        return None

    def note_call_id(self, step: Step, id: str | None) -> None:
        if id is not None and id not in step.call_ids:
            step.call_ids += (id,)
            self.by_call_id.setdefault(id, []).append(step)

    def accept_failures(self) -> None:
        for step in list(self.open_failures()):
            step.failure_accepted = True
            self.index(step)

    def make_good(self, step: Step) -> list[Step]:
        """Closes the failures that this step's success makes good, and returns them."""
        if not self._failures:
            return []
        candidates = self._failures.get(step.fingerprint, {}) | self._failures_by_target.get(
            (step.group, step.asked_target), {}
        )
        closed = [failure for failure in candidates.values() if failure is not step and makes_good(step, failure)]
        for failure in closed:
            failure.failure_accepted, failure.made_good_by = True, step.name
            failure.action.given_up = "superseded"
            self.index(failure)
        return closed

    def index(self, step: Step) -> None:
        if not step.on_demand:
            return
        action = step.action
        _file(self.unfinished, step.fingerprint, step, action.verdict is None)
        failed = action.verdict == "failed"
        if failed or self._failures or self.replaceable:
            _file(self.replaceable, step.fingerprint, step, failed and step.has_alternative)
            excused = step.failure_accepted or action.left or step.rules.read_only or step.on_failure == "skip"
            _file(self._failures, step.fingerprint, step, failed and not excused)
            _file(self._failures_by_target, (step.group, step.asked_target), step, failed and not excused)


def _file(index: dict[K, dict[str, Step]], key: K, step: Step, belongs: bool) -> None:
    if belongs:
        index.setdefault(key, {})[step.name] = step
    elif (equals := index.get(key)) and equals.pop(step.name, None) and not equals:
        del index[key]
