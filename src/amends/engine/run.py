"""A run in the hands of a driver: its state, and the events that are not yet durable."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from decimal import Decimal

from amends.core import events as ev
from amends.core.agenda import Agenda, Level
from amends.core.rules import Kind
from amends.core.state import RunState, fold
from amends.core.step import Step
from amends.core.verdicts import follow_up
from amends.engine.requests import Commit, Invoke, Procedure, Reply, Wait

_COMMIT = Commit()


@dataclass(frozen=True)
class Settings:
    approval_ttl: float
    auto_approve_cost: Decimal
    lease: float
    has_policy: bool = False
    has_approver: bool = False
    has_on_attention: bool = False
    queueing: float = 0.0  # the longest that a call may wait, after its intent, for a worker to begin it


class Run:
    """Events take effect in `state` as they are emitted, and wait in `pending` for the next commit."""

    halt: BaseException | None = None  # once set, no further call is made
    released = False
    rebases = 0
    changes = 0
    caller_leaves_at = float("inf")  # A cancelled caller waits for no request to land after this time.
    obstacle: Callable[[Step, Kind], str | None] | None = None  # It says why this process cannot make a call.
    remembered: Container[str] = ()  # steps whose unstorable result is still in memory

    def __init__(self, state: RunState, settings: Settings, now: float, worker: str | None = None) -> None:
        self.id = state.id
        self.state = state
        self.agenda = Agenda(state)
        self.settings = settings
        self.now = now
        self.worker = worker
        self.pending: list[ev.Event] = []
        self.unannounced: list[object] = []  # for `on_event`; the driver adds to it as events become durable
        self.busy: dict[str, Level] = {}  # steps that a procedure is working on
        self.detached: set[tuple[str, Kind]] = set()
        self.targets_in_use: set[str | None] = set()  # A call on each of these is between its snapshot and intent.
        self.replies: dict[str, Reply] = {}  # how each action last ended here
        self.keys_taken: dict[tuple[str, str], str] = {}  # the run that holds each key which the store refused us
        self.asked: set[str] = set()  # approvals put to the inline approver
        self.asked_for_attention: set[str] = set()
        self.waiters: list[Callable[[], None]] = []
        self._facts: set[int] = set()  # by identity

    def begin(self) -> None:
        """Stages the first event of a new run."""
        self.pending.append(self.state.start)
        self._facts.add(id(self.state.start))

    def emit(self, event: ev.Event, *, fact: bool = False) -> None:
        """A fact holds whatever others have written meanwhile. Any other event is a choice, made again if they have."""
        self.state.apply(event)
        self.pending.append(event)
        if fact:
            self._facts.add(id(event))
        self.touch()

    def emit_follow_ups(self) -> None:
        while event := follow_up(self.agenda, self.now):
            self.emit(event)

    def stored(self, count: int) -> None:
        """The first `count` pending events are durable."""
        self._facts.difference_update(map(id, self.pending[:count]))
        del self.pending[:count]

    def rebase(self, durable: Sequence[ev.Event], *, still_owner: bool = True) -> None:
        """Starts again from what the store holds, keeping facts. A former owner keeps only its calls' outcomes."""
        dropped = {(event.step, event.attempt) for event in self.pending if isinstance(event, ev.Intent)}

        def holds(event: ev.Event) -> bool:
            if isinstance(event, ev.Outcome):
                return id(event) in self._facts and (event.step, event.attempt) not in dropped
            return still_owner and id(event) in self._facts

        self.asked -= {event.id for event in self.pending if isinstance(event, ev.ApprovalDecided)}
        self.pending = [event for event in self.pending if holds(event)]
        self._facts = {id(event) for event in self.pending}
        self.state = fold(self.id, [*durable, *self.pending])
        self.agenda = Agenda(self.state)
        self.rebases += 1
        self.touch()

    def stop(self, reason: BaseException) -> None:
        self.halt = self.halt or reason
        self.touch()

    def check(self) -> None:
        if self.halt is not None:
            raise self.halt

    def touch(self) -> None:
        self.changes += 1
        while self.waiters:
            self.waiters.pop()()

    def commit(self, request: Commit = _COMMIT) -> Procedure[None]:
        if self.pending or request is not _COMMIT:
            yield request
        if self.unannounced:
            events, self.unannounced = self.unannounced, []
            yield Invoke("on_event", subject=events)

    def wait(self, until: float | None = None) -> Procedure[None]:
        """Nothing waits with an outcome unstored."""
        seen = self.changes
        yield from self.commit()
        yield Wait(until, seen)
        self.check()
