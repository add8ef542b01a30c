"""Injected faults, and the points in a run where they strike. A fault is its own description, so it can be pasted."""

import threading
from collections import Counter
from typing import NamedTuple

from amends.adapters.runner import Kind

REFUSAL, LOST_REQUEST, LOST_REPLY, LATE = "refusal of", "lost request of", "lost reply of", "late landing of"
CRASH_BEFORE, CRASH_AFTER = "crash before", "crash after"
REJECTION, EXPIRY = "rejection of", "expiry of"
UNDO = "undo after completion"

_AT_A_CALL = (REFUSAL, LOST_REQUEST, LOST_REPLY, LATE, CRASH_BEFORE, CRASH_AFTER)
_AT_AN_APPROVAL = (REJECTION, EXPIRY)

Faults = tuple[str, ...]


class Point(NamedTuple):
    """One attempt at a call, or one request to approve it."""

    name: str
    step: str
    tool: str
    kind: Kind
    is_approval: bool
    is_repeat: bool
    is_pivot: bool
    struck_by: str | None

    def fault(self, what: str) -> str:
        return f"{what} {self.name}"

    @property
    def faults(self) -> list[str]:
        return [self.fault(what) for what in (_AT_AN_APPROVAL if self.is_approval else _AT_A_CALL)]


class Schedule:
    """The faults for one run, and the points that the run has passed."""

    def __init__(self, faults: Faults) -> None:
        self.faults = faults
        self.points: list[Point] = []
        self.passes: Counter[str] = Counter()
        self._own_tools: dict[str, str] = {}
        self._lock = threading.Lock()

    def reach(self, step: str, tool: str, kind: Kind, *, approval: bool = False, pivot: bool = False) -> str | None:
        """Notes a point, and returns what is to go wrong there."""
        with self._lock:
            name = step if self._own_tools.setdefault(step, tool) == tool else f"{step} via {tool}"
            name = name if kind == "action" else f"undoing {name}"
            name = f"the approval for {name}" if approval else name
            self.passes[name] += 1
            nth = self.passes[name]
            name = name if nth == 1 else f"{name} (try {nth})"
            kinds = _AT_AN_APPROVAL if approval else _AT_A_CALL
            what = next((what for what in kinds if f"{what} {name}" in self.faults), None)
            self.points.append(Point(name, step, tool, kind, approval, nth > 1, pivot, what))
            return what
