"""A run as a driver sees it, and the contract that every driver keeps.

A driver resumes one procedure of a run at a time, having set `run.now`, and throws any interrupt into it. It serves
the procedure's requests as follows, and changes the run only through the methods that are named here.

Start a call
    For `Invoke`, it runs the user's code and answers with a `Reply`. If it stops waiting for an attempt that goes on,
    it calls `detach`, and then answers `overdue` or throws. For `Spawn`, it drives a second procedure beside the first.
Deliver an outcome
    When a detached attempt ends, it calls `deliver`, however late that is, and then commits.
Commit
    For `Commit`, it makes `pending` durable, and calls `stored` and `announce`. If someone else wrote first, it calls
    `rebase`. If another run holds a custom key, it calls `refuse_key`.
Sleep
    For `Wait`, it calls `watch`, sleeps until it is woken or the time has come, and calls `unwatch`.

To release the run, it calls `stop`, and keeps the run until it `is_quiet`. To drive it again, it calls `restart`.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from amends.core import events as ev
from amends.core.scheduler import Level, Scheduler
from amends.core.spec import Kind
from amends.core.state import RunState, fold
from amends.core.status import follow_up
from amends.core.step import Step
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
    queueing: float = 0.0  # After its intent, a call may wait this long for a worker to begin it.


class Run:
    """A run that is being driven. Events apply to `state` when emitted, and wait in `pending` for the next commit."""

    halt: BaseException | None = None  # Once this is set, no further call is made.
    released = False
    rebases = 0
    changes = 0
    caller_leaves_at = float("inf")  # A cancelled caller waits for no request to land after this time.
    # This function says why this process cannot make a call.
    incompatibility: Callable[[Step, Kind], str | None] | None = None
    remembered: Container[str] = ()  # The results of these steps could not be stored, but are still in memory.

    def __init__(self, state: RunState, settings: Settings, now: float, worker: str | None = None) -> None:
        self.id = state.id
        self.state = state
        self.scheduler = Scheduler(state)
        self.settings = settings
        self.now = now
        self.worker = worker
        self.pending: list[ev.Event] = []
        self.unannounced: list[object] = []  # `on_event` is still to be told of these events.
        self.busy: dict[str, Level] = {}  # A procedure is working on each of these steps.
        self.detached: dict[tuple[str, Kind], Invoke] = {}  # These attempts go on, though nobody waits for them.
        self.targets_in_use: set[str | None] = set()  # These targets are reserved for a call that has no intent yet.
        self.replies: dict[str, Reply] = {}  # This is how each action last ended in this process.
        self.keys_taken: dict[tuple[str, str], str] = {}  # These custom keys were refused, and map to their runs.
        self.asked: set[str] = set()  # These approvals have been put to the inline approver.
        self.asked_for_attention: set[str] = set()
        self._waiters: list[Callable[[], None]] = []
        self._facts: set[int] = set()  # These are the `id()`s of the pending events that survive a rebase.

    def begin(self) -> None:
        """Stages the first event of a new run."""
        self.pending.append(self.state.start)
        self._facts.add(id(self.state.start))

    def emit(self, event: ev.Event, *, fact: bool = False) -> None:
        """Applies an event, and queues it for the next commit.

        A `fact`, such as a call's outcome, is true whatever others have written meanwhile, so it survives a rebase. Any
        other event was decided from the state, so a rebase drops it and it is decided afresh.
        """
        self.state.apply(event)
        self.pending.append(event)
        if fact:
            self._facts.add(id(event))
        self.touch()

    def emit_follow_ups(self) -> None:
        while event := follow_up(self.scheduler.advance_to(self.now), self.now):
            self.emit(event)

    def detach(self, request: Invoke) -> None:
        """Notes that an attempt goes on though nobody waits for it, so that it is not recorded as lost."""
        self.detached[request.step, request.kind] = request

    def deliver(self, request: Invoke, reply: Reply | None, now: float) -> None:
        """Records how an attempt ended after its procedure stopped waiting. With no reply, the attempt is lost."""
        if self.detached.get((request.step, request.kind)) is request:
            del self.detached[request.step, request.kind]
        self.now = now
        if reply is not None and request.late is not None:
            request.late(reply)
        self.touch()

    def stored(self, count: int) -> None:
        """Notes that the first `count` pending events are durable."""
        self._facts.difference_update(map(id, self.pending[:count]))
        del self.pending[:count]

    def announce(self, entries: Iterable[object]) -> None:
        """Queues durable events for `on_event`, in whatever form the driver's `Invoke` takes them."""
        self.unannounced += entries

    def refuse_key(self, key: tuple[str, str], holder: str) -> None:
        """Notes that another run holds a tool's custom key, which fails the step that asked for it."""
        self.keys_taken[key] = holder

    def rebase(self, durable: Sequence[ev.Event], *, still_owner: bool = True) -> None:
        """Reloads the run after a rejected write, and keeps only the pending events that were emitted as facts.

        A worker that no longer owns the run keeps only the outcomes of its calls.
        """
        dropped = {(event.step, event.attempt) for event in self.pending if isinstance(event, ev.Intent)}

        def holds(event: ev.Event) -> bool:
            if isinstance(event, ev.Outcome):
                return id(event) in self._facts and (event.step, event.attempt) not in dropped
            return still_owner and id(event) in self._facts

        self.asked -= {event.id for event in self.pending if isinstance(event, ev.ApprovalDecided)}
        self.pending = [event for event in self.pending if holds(event)]
        self._facts = {id(event) for event in self.pending}
        self.state = fold(self.id, [*durable, *self.pending])
        self.scheduler = Scheduler(self.state)
        self.rebases += 1
        self.touch()

    def watch(self, seen: int, wake: Callable[[], None]) -> bool:
        """Has `wake` called once, at the next change. Returns False if the run has changed since `seen`."""
        if self.changes == seen:
            self._waiters.append(wake)
        return self.changes == seen

    def unwatch(self, wake: Callable[[], None]) -> None:
        if wake in self._waiters:
            self._waiters.remove(wake)

    def stop(self, reason: BaseException) -> None:
        """Lets the calls in flight end, and raises `reason` in each procedure that would make another."""
        self.halt = self.halt or reason
        self.touch()

    @property
    def is_quiet(self) -> bool:
        """Whether every call that was begun here has ended."""
        return not (self.busy or self.detached)

    def restart(self, worker: str, settings: Settings) -> None:
        """Readies a run that was stopped or parked to be driven again, as if a new owner had just read it."""
        self.worker, self.settings, self.halt = worker, settings, None
        self.asked.clear()
        self.asked_for_attention.clear()

    def check(self) -> None:
        """Raises the reason for which the run was stopped, if it was."""
        if self.halt is not None:
            raise self.halt

    def touch(self) -> None:
        """Counts a change to the run, and wakes the procedures that wait for one."""
        self.changes += 1
        while self._waiters:
            self._waiters.pop()()

    def commit(self, request: Commit = _COMMIT) -> Procedure[None]:
        if self.pending or request is not _COMMIT:
            yield request
        if self.unannounced:
            events, self.unannounced = self.unannounced, []
            yield Invoke("on_event", subject=events)

    def wait(self, until: float | None = None) -> Procedure[None]:
        """Commits pending outcomes before waiting, so that a crash cannot lose them."""
        seen = self.changes
        yield from self.commit()
        yield Wait(until, seen)
        self.check()
