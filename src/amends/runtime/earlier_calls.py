"""Finding a tool call among those of a scope's earlier entries."""

from collections.abc import Iterable
from typing import Any

from amends.core.scope import names_same_call, split_call_id
from amends.core.step import Step
from amends.define.arguments import Arguments, without_defaults


class EarlierCalls:
    """Indexes a tool's steps from earlier entries. A deploy may have changed its defaults, and so its fingerprints."""

    def __init__(self, outline: object, format: int) -> None:
        self.outline, self._format = outline, format  # The index serves only a tool with this outline.
        self.position = 0  # The index has every step that last changed at or before this event.
        self._by_call_id: dict[str, dict[tuple[str, str], Step]] = {}  # The key is the provider's id, without the turn.
        self._by_required: dict[str, dict[str, Step]] = {}
        self._replaced: dict[str, str] = {}  # It has the steps whose arguments an alternative has replaced.

    def add(self, arguments: Arguments, steps: Iterable[Step]) -> None:
        for step in steps:
            for call_id in step.call_ids:
                self._by_call_id.setdefault(split_call_id(call_id)[1], {})[call_id, step.name] = step
            for required in arguments.required_parts(arguments.as_today(step.arguments or {}), self._format):
                self._by_required.setdefault(required, {}).setdefault(step.fingerprint, step)
            if step.option:
                self._replaced[without_defaults(step.fingerprint)] = step.fingerprint

    def alike(self, arguments: Arguments, stored: dict[str, Any]) -> dict[str, Step]:
        """Returns, by fingerprint, the steps that a call may equal or be the twin of (see `twins`)."""
        one, *others = (self._by_required.get(each, {}) for each in arguments.required_parts(stored, self._format))
        return one | others[0] if others else one

    def fingerprint(
        self, arguments: Arguments, stored: dict[str, Any], own: str, call_id: str | None, candidates: dict[str, Step]
    ) -> str:
        """Returns the fingerprint of the earlier step that a call equals, or else its own."""
        format = self._format
        for step in self._with_call_id(call_id) if call_id is not None else ():
            # A framework that resumes a call fills in today's defaults, which its model never passed.
            resumed = without_defaults(step.fingerprint) == without_defaults(own)
            if resumed or arguments.are_equal(step.arguments or {}, stored, format):
                return step.fingerprint
        if own in candidates:
            return own
        equal = (name for name, step in candidates.items() if arguments.are_equal(step.arguments or {}, stored, format))
        return next(equal, None) or self._replaced.get(without_defaults(own), own)

    def _with_call_id(self, call_id: str) -> list[Step]:
        namesakes = self._by_call_id.get(split_call_id(call_id)[1], {})
        return [step for (its_id, _), step in namesakes.items() if names_same_call(its_id, call_id)]
