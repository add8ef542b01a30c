"""Keeps every step's next action up to date, at a cost per event that does not grow with the run."""

from collections.abc import Container
from heapq import heappop, heappush
from typing import Any

from amends.core.events import ApprovalRequested
from amends.core.next_action import DONE, NOT_ITS_TURN, NextAction, next_action
from amends.core.order import Edge, Node, backward_edges, forward_edges, inherited_priorities
from amends.core.spec import PATIENCE
from amends.core.state import RunState
from amends.core.step import Step

Level = tuple[int, float]


class Scheduler:
    """Sorts the steps of a run by what they wait for.

    A `ready` step can act now or soon. A `parked` one waits for a later time or an approval, a `stuck` one for a
    person's decision, and a `paused` one for its caller.
    """

    reported: Any = None  # Reports cache here what they built for the steps that are not in `unreported`.

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.unreported: dict[str, None] = {}  # These steps have been sorted since the last report.
        self._epoch = -1

    def current(self) -> "Scheduler":
        """Sorts the steps that have changed, and returns the scheduler."""
        state = self.state
        if self._epoch != state.epoch:
            self._rebuild()
            state.changed.clear()
        elif state.changed:
            for step in dict.fromkeys(state.changed):
                if self._sort(step):
                    self._clear(step.name)
            state.changed.clear()
        return self

    def advance_to(self, now: float) -> "Scheduler":
        """Makes the parked steps whose time has come ready. Only code that will act on those steps may call this."""
        self.current()
        while self._timers and self._timers[0][0] <= now:
            name = heappop(self._timers)[1]
            if name in self.parked and self.parked[name].at <= now:
                self.ready[name] = self._unranked[name] = self.parked[name]
                self._stop_waiting(name)
        return self

    def first(self, busy: Container[str] = ()) -> Step | None:
        """Returns the ready step that goes first. One that is passed over as busy must be given back with `offer`."""
        ready = self.ready
        if len(ready) < 2:  # Ranking is only worth its cost when several steps are ready.
            for name in ready:
                return None if name in busy else self.state.steps[name]
            return None
        while self._unranked:
            self._rank(self._unranked.popitem()[0])
        while self._queue:
            rank, name = self._queue[0]
            if self._queued.get(name) == rank:
                if name in ready and name not in busy:
                    return self.state.steps[name]
                del self._queued[name]
            heappop(self._queue)
        return None

    def earliest_parked(self) -> float | None:
        """Returns the earliest time that a parked step waits for."""
        while self._timers:
            at, name = self._timers[0]
            if name in self.parked and self.parked[name].at == at:
                return at
            heappop(self._timers)
        return None

    def offer(self, name: str) -> None:
        self._unranked[name] = None

    def _rank(self, name: str) -> None:
        if name in self.ready:
            step = self.state.steps[name]
            going_back = self.ready[name].kind == "compensation"
            rank = (self.level(name), -(step.succeeded_seq or step.revision) if going_back else step.index)
            if self._queued.get(name) != rank:
                self._queued[name] = rank
                heappush(self._queue, (rank, name))

    def level(self, name: str) -> Level:
        """Returns a ready step's level. Lower goes first: turning back, actions, then compensations by priority."""
        planned = self.ready[name]
        if planned.kind == "compensation":
            return 2, -self._priorities.get(name, 0)
        return (0, 0) if planned.what == "stop" else (1, 0)

    def _rebuild(self) -> None:
        state = self.state
        self._epoch = state.epoch
        self.next_actions: dict[str, NextAction] = {}
        self.ready: dict[str, NextAction] = {}
        self.parked: dict[str, NextAction] = {}
        self.stuck: dict[str, NextAction] = {}
        self.paused: dict[str, NextAction] = {}
        self.approvals: dict[str, ApprovalRequested] = {}  # These are the pending approvals of parked steps, by id.
        self.remaining = set(state.steps)
        self._approval_ids: dict[str, str] = {}
        self._queue: list[tuple[tuple[Level, int], str]] = []
        self._unranked: dict[str, object] = {}
        self._queued: dict[str, tuple[Level, int]] = {}
        self._timers: list[tuple[float, str]] = []
        self._cleared: set[Node] = set()
        self._frees: dict[Node, list[Node]] = {}
        self._blockers: dict[Node, int] = {}
        self._priorities: dict[Node, float] = {}
        edges: list[Edge] = []
        turned = state.going_back
        if going_back := [step for step in state.steps.values() if turned or step.turned_back]:
            edges = backward_edges(going_back)
            self._priorities = inherited_priorities(going_back, edges)
        if not turned:
            edges += forward_edges(state)
        for first, then in edges:
            self._frees.setdefault(first, []).append(then)
            self._blockers[then] = self._blockers.get(then, 0) + 1
        for node in [node for node in self._frees if node not in self._blockers and isinstance(node, tuple)]:
            self._clear(node)
        # While the run goes forward, an untouched step that waits for another needs no sorting.
        is_held = state.stopped is None and not state.abandoned
        for name, step in state.steps.items():
            if name in self.next_actions:
                continue
            if is_held and not step.revision and self._blockers.get(name):
                self.next_actions[name], self.unreported[name] = NOT_ITS_TURN, None
            elif self._sort(step):
                self._clear(name)

    def _sort(self, step: Step) -> bool:
        """Files a step under its next action. Returns whether the steps that wait for it are now to be freed."""
        name = step.name
        free = not self._blockers.get(name)
        planned = next_action(self.state, step, free)
        earlier = self.next_actions.get(name)
        if earlier is not None and earlier is not NOT_ITS_TURN and self.ready.pop(name, None) is None:
            self._stop_waiting(name)
        self.next_actions[name], self.unreported[name] = planned, None
        if planned is DONE:
            self.remaining.discard(name)
            return free and name not in self._cleared
        self.remaining.add(name)
        if planned is NOT_ITS_TURN:
            return False
        if planned.what == "stuck":
            self.stuck[name] = planned
        elif planned.what == "paused":
            self.paused[name] = planned
        elif planned.what == "approval" or (planned.at and planned.at > self._waits_from(step, planned) + PATIENCE):
            self.parked[name] = planned
            heappush(self._timers, (planned.at, name))
            if planned.what == "approval" and (request := step.call(planned.kind).approval):
                self.approvals[request.id], self._approval_ids[name] = request, request.id
        else:
            self.ready[name] = self._unranked[name] = planned
        return False

    def _stop_waiting(self, name: str) -> None:
        self.unreported[name] = None
        for bucket in (self.parked, self.stuck, self.paused):
            bucket.pop(name, None)
        self.approvals.pop(self._approval_ids.pop(name, ""), None)

    def _waits_from(self, step: Step, planned: NextAction) -> float:
        return max(step.at, planned.in_flight_until, self.state.stopped.at if self.state.stopped else 0.0)

    def _clear(self, node: Node) -> None:
        """Frees the steps that waited for a finished node, and goes on from those of them that are already done."""
        cleared = [node]
        while cleared:
            node = cleared.pop()
            self._cleared.add(node)
            for freed in self._frees.get(node, ()):
                self._blockers[freed] -= 1
                if not self._blockers[freed] and (isinstance(freed, tuple) or self._sort(self.state.steps[freed])):
                    cleared.append(freed)
