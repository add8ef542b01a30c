"""Every step's next move, kept current at a cost per event that does not grow with the run."""

from collections.abc import Container
from heapq import heappop, heappush
from typing import Any

from amends.core.events import ApprovalRequested
from amends.core.moves import DONE, HELD, Move, next_move
from amends.core.order import Edge, Node, backward_edges, forward_edges, inherited_priorities
from amends.core.rules import PATIENCE
from amends.core.state import RunState
from amends.core.step import Step

Level = tuple[int, float]


class Agenda:
    """Sorts the steps by what they need: `moving` now or soon, `timed` later, `stuck` a person, `paused` a caller."""

    reported: Any = None  # Reports keep here what they know of the steps that are not `unreported`.

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.unreported: dict[str, None] = {}  # These steps have been sorted since the last report.
        self._epoch = -1

    def current(self) -> "Agenda":
        """Returns itself, having sorted the steps that have changed."""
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

    def first(self, now: float, busy: Container[str] = ()) -> Step | None:
        """Returns the step to move next. One that is passed over as busy must be given back with `offer`."""
        moving = self.moving
        while self._timers and self._timers[0][0] <= now:
            name = heappop(self._timers)[1]
            if name in self.timed and self.timed[name].at <= now:
                moving[name] = self._unranked[name] = self.timed[name]
                self._stop_waiting(name)
        if len(moving) < 2:  # Ranking is only worth its cost when several steps can move.
            for name in moving:
                return None if name in busy else self.state.steps[name]
            return None
        while self._unranked:
            self._rank(self._unranked.popitem()[0])
        while self._queue:
            rank, name = self._queue[0]
            if self._queued.get(name) == rank:
                if name in moving and name not in busy:
                    return self.state.steps[name]
                del self._queued[name]
            heappop(self._queue)
        return None

    def earliest_timed(self) -> float | None:
        """Returns the time of the first move that is for later."""
        while self._timers:
            at, name = self._timers[0]
            if name in self.timed and self.timed[name].at == at:
                return at
            heappop(self._timers)
        return None

    def offer(self, name: str) -> None:
        self._unranked[name] = None

    def _rank(self, name: str) -> None:
        if name in self.moving:
            step = self.state.steps[name]
            going_back = self.moving[name].kind == "compensation"
            rank = (self.level(name), -(step.succeeded_seq or step.revision) if going_back else step.index)
            if self._queued.get(name) != rank:
                self._queued[name] = rank
                heappush(self._queue, (rank, name))

    def level(self, name: str) -> Level:
        """Lower goes first: turning back, then actions, then compensations by priority."""
        move = self.moving[name]
        if move.kind == "compensation":
            return 2, -self._priorities.get(name, 0)
        return (0, 0) if move.what == "stop" else (1, 0)

    def _rebuild(self) -> None:
        state = self.state
        self._epoch = state.epoch
        self.moves: dict[str, Move] = {}
        self.moving: dict[str, Move] = {}
        self.timed: dict[str, Move] = {}
        self.stuck: dict[str, Move] = {}
        self.paused: dict[str, Move] = {}
        self.approvals: dict[str, ApprovalRequested] = {}  # The `timed` steps wait for these, which are by id.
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
        is_held = state.stopped is None and not state.abandoned  # This goes for a step that has not had its turn.
        for name, step in state.steps.items():
            if name in self.moves:
                continue
            if is_held and not step.revision and self._blockers.get(name):
                self.moves[name], self.unreported[name] = HELD, None
            elif self._sort(step):
                self._clear(name)

    def _sort(self, step: Step) -> bool:
        """Puts a step where its move belongs, and says whether it now holds nothing up."""
        name = step.name
        free = not self._blockers.get(name)
        move = next_move(self.state, step, free)
        earlier = self.moves.get(name)
        if earlier is not None and earlier is not HELD and self.moving.pop(name, None) is None:
            self._stop_waiting(name)
        self.moves[name], self.unreported[name] = move, None
        if move is DONE:
            self.remaining.discard(name)
            return free and name not in self._cleared
        self.remaining.add(name)
        if move is HELD:
            return False
        if move.what == "stuck":
            self.stuck[name] = move
        elif move.what == "paused":
            self.paused[name] = move
        elif move.what == "approval" or (move.at and move.at > self._waits_from(step, move) + PATIENCE):
            self.timed[name] = move
            heappush(self._timers, (move.at, name))
            if move.what == "approval" and (request := step.call(move.kind).approval):
                self.approvals[request.id], self._approval_ids[name] = request, request.id
        else:
            self.moving[name] = self._unranked[name] = move
        return False

    def _stop_waiting(self, name: str) -> None:
        self.unreported[name] = None
        for bucket in (self.timed, self.stuck, self.paused):
            bucket.pop(name, None)
        self.approvals.pop(self._approval_ids.pop(name, ""), None)

    def _waits_from(self, step: Step, move: Move) -> float:
        return max(step.at, move.in_flight_until, self.state.stopped.at if self.state.stopped else 0.0)

    def _clear(self, node: Node) -> None:
        cleared = [node]
        while cleared:
            node = cleared.pop()
            self._cleared.add(node)
            for freed in self._frees.get(node, ()):
                self._blockers[freed] -= 1
                if not self._blockers[freed] and (isinstance(freed, tuple) or self._sort(self.state.steps[freed])):
                    cleared.append(freed)
