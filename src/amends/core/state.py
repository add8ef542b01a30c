"""A run's state is a fold of its events. Live runs, recovery and reports all go through `apply`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from amends.core import events as ev
from amends.core.attempts import Attempt
from amends.core.call import CallState
from amends.core.scope import ScopeState
from amends.core.spec import Kind, StepSpec
from amends.core.step import Step, new_step

Phase = Literal["open", "waiting", "ended", "committed"]


class RunState:
    """The state of one run. A saga is `committed` from its start; a scope gets there by way of the other phases."""

    seq = 1  # This is the position of the latest event.
    epoch = 0  # The epoch rises whenever an event can change the next action of a step that it does not name.
    stopped: ev.TurnedBack | None = None
    blocked: ev.Blocked | None = None
    finished: str | None = None
    pivot: Step | None = None  # This is the latest pivot step to have succeeded.
    first_compensation = 0  # The first compensation began, or was made by hand, at this position.
    abandoned = False  # A person closed the run past a pivot.
    anything_left = False  # A person chose `leave` for some step.
    ever_asked = False  # Some call has asked for an approval.

    def __init__(self, run_id: str, start: ev.Started) -> None:
        self.id, self.start, self.at, self.deadline = run_id, start, start.at, start.deadline
        self.is_scope = start.saga is None
        self.phase: Phase = "open" if self.is_scope else "committed"
        declared = enumerate((start.steps or {}).items())
        self.steps = {name: new_step(name, index, rules, name) for index, (name, rules) in declared}
        self.tools: dict[str, StepSpec] = {}  # These are the latest rules of each tool that was added as a step.
        self.changed: list[Step] = []  # The scheduler has not looked at these steps since they changed.
        self.in_flight: dict[tuple[str, Kind], Attempt] = {}
        self.in_doubt: dict[str, Step] = {}  # The actions of these steps may or may not have happened.
        self.unsettled: dict[str, Step] = {}  # These steps have had an attempt in doubt, which may yet land.
        self.pivots_in_doubt: set[str] = set()
        self.noticed: set[str] = set()
        self.by_key: dict[tuple[str, str], Step] = {}
        self._last_on_target: dict[str, Step] = {}
        self._last_with_id: dict[str, Step] = {}

    @cached_property
    def scope(self) -> ScopeState:
        """The state of the run's tool calls, which is empty for a run without any."""
        return ScopeState()

    @property
    def compensation_began(self) -> bool:
        return self.first_compensation > 0

    @property
    def going_back(self) -> bool:
        return self.stopped is not None and self.pivot is None and not self.pivots_in_doubt

    def goes_back(self, step: Step) -> bool:
        """Whether a step is to be compensated, either with its whole run or because it alone was undone."""
        return step.turned_back or (self.stopped is not None and self.going_back)

    def holder_of(self, key: tuple[str, str]) -> Step | None:
        """Returns the step that holds a tool's custom key, as a step does while its call may have had an effect."""
        step = self.by_key.get(key)
        return step if step is not None and step.keys().get(key) else None

    def apply(self, event: ev.Event) -> None:
        self.seq += 1
        self.at = event.at
        if isinstance(event, ev.Intent):
            self._begin_attempt(self.steps[event.step], event)
        elif isinstance(event, ev.StepEvent):
            self._apply_to_step(self.steps[event.step], event)
        elif isinstance(event, ev.Finished):
            self.finished, self.deadline = event.status, None
        elif isinstance(event, ev.StepAdded):
            self._add(event)
        elif isinstance(event, ev.Noticed):
            self.noticed.update(event.needs)
        elif isinstance(event, ev.Blocked | ev.Unblocked):
            self.blocked = event if isinstance(event, ev.Blocked) else None
        else:
            self._apply_to_run(event)

    def _apply_to_run(self, event: ev.Event) -> None:
        if isinstance(event, ev.Entered | ev.Exited) and self.phase in ("open", "waiting") and self.stopped is None:
            self.changed += self.scope.steps_that_heed_the_phase(self.pivot is not None)
        else:
            self.epoch += 1
        match event:
            case ev.TurnedBack():
                self.stopped, self.finished = self.stopped or event, None
                if self.phase == "waiting":
                    self.phase = "ended"
            case ev.Entered():
                self._enter(event)
            case ev.Exited():
                self._exit(event)
            case ev.Committed():
                self.phase = "committed"
            case ev.FailuresAccepted():
                self.scope.accept_failures()

    def _enter(self, event: ev.Entered) -> None:
        self.deadline = event.deadline or self.deadline
        if self.phase in ("committed", "ended"):
            for step in self.steps.values():
                step.action.paused = False
        else:
            self.phase = "open"
            self.scope.entry, self.scope.entered_at = self.scope.entry + 1, self.seq

    def _exit(self, event: ev.Exited) -> None:
        self.scope.suspended = event.suspended
        if event.until is not None and self.stopped is None:
            self.phase, self.scope.waits_until = "waiting", event.until
            return
        self.phase = "ended"
        for step in list(self.scope.unfinished_calls()):
            call = step.action
            # Nobody is left to make the call. But once something has gone wrong with it, it must not just vanish.
            unbegun = not (call.attempts or call.error or step.decisions or step.replaced)
            if not call.in_doubt and (unbegun or call.paused or call.awaits_approval):
                call.given_up = call.verdict = "skipped"
                self.scope.index(step)

    def _add(self, event: ev.StepAdded) -> None:
        if event.rules is not None:
            self.tools[event.tool] = event.rules
        step = self.steps[event.step] = new_step(event.step, len(self.steps), self.tools[event.tool], event.tool)
        step.arguments, step.fingerprint, step.on_demand = event.arguments, event.fingerprint, not event.deferred
        step.target, step.code, step.action.key = event.target, event.code, event.key
        step.asked_target, step.subject, step.captured = event.target, event.subject, event.captured
        if event.key is not None and not self.holder_of((event.tool, event.key)):  # A late outcome may have taken it.
            self.by_key[event.tool, event.key] = step
        if event.deferred and self.phase == "committed":
            self.epoch, self.finished = self.epoch + 1, None
        if event.replaces is not None:
            self._supersede(self.steps[event.replaces], event.at)
        self.scope.add(step, event.call_id)
        self._index(step)

    def _supersede(self, step: Step, at: float) -> None:
        """Treats a late outcome that was stored just before a call's repeat like one that is stored after it."""
        action = step.action
        if step.had_late_news and action.verdict != "failed":
            action.given_up, action.effect, action.result = "superseded", None, None
            action.conclude(at)
            self.epoch += 1
            self._index(step)

    def _begin_attempt(self, step: Step, intent: ev.Intent) -> None:
        if intent.kind == "compensation":
            self.first_compensation = self.first_compensation or self.seq
        elif "idempotency_key" in step.action.rules.hooks:
            self.by_key[step.rules.tool, intent.key] = step
        step.apply(intent, self.seq)
        self.in_flight[step.name, intent.kind] = step.call(intent.kind).history[-1]
        self._index(step)

    def _apply_to_step(self, step: Step, event: ev.StepEvent) -> None:
        had_succeeded, late = step.action.effect is not None, None
        if isinstance(event, ev.Outcome):
            running = self.in_flight.get((step.name, event.kind))
            if running is None or running.number != event.attempt or step.had_late_news or running.state == "applied":
                self.epoch, self.finished = self.epoch + 1, None  # A late outcome can reopen what was settled.
                late = step.find_attempt(event.attempt)
                late = late if late and late[1] is not running and late[1].state != "applied" else None
        else:
            self._note(step, event)
        step.apply(event, self.seq)
        if late is not None and late[1].may_have_applied:
            self._check_order(step, *late)
        call = step.action if event.kind == "action" else step.compensation
        if call is None or call.running is None:
            self.in_flight.pop((step.name, event.kind), None)
        if call is not None and (len(call.history) > 1 or call.effect is None) and call.doubts:
            self.unsettled[step.name] = step
        if not had_succeeded and step.action.effect is not None:
            self._succeeded(step)
        self._index(step)

    def _note(self, step: Step, event: ev.StepEvent) -> None:
        """Applies what an event of one step means for the whole run."""
        match event:
            case ev.ApprovalRequested():
                self.ever_asked = True
            case ev.Rejoined():
                self.scope.note_call_id(step, event.call_id)
            case ev.ResultCorrected():
                for other in self.steps.values():  # A retry fills the arguments of a failed step afresh.
                    if other.action.verdict == "failed" and step.name in (other.declared.uses or ()):
                        other.arguments = other.target = None
                        self.changed.append(other)
            case ev.StepTurnedBack():
                self.epoch, self.finished = self.epoch + 1, None
            case ev.LookedUp(answer="found") | ev.SpecTightened() if self.stopped is not None:
                self.epoch += 1  # The step may now share a target with another.
            case ev.Resolved():
                self.epoch += 1
                self.anything_left |= event.decision == "leave"
                if event.decision == "compensated" and event.kind == "compensation":
                    self.first_compensation = self.first_compensation or self.seq
                if event.problem == "pivot" and event.decision == "leave":
                    self.abandoned = True
                elif event.problem == "pivot":
                    self.stopped = self.deadline = None

    def _check_order(self, step: Step, call: CallState, late: Attempt) -> None:
        """Notes that an attempt whose outcome came late may have landed after calls that should have followed it.

        A compensation that is declared harmless is simply made again. In any other case a person must decide.
        """
        undoing = step.compensation if call is step.action else None
        if undoing is not None and undoing.history:
            accounted_for = call.rules.idempotent or late not in call.extra_attempts()
            if step.rules.on_unknown == "compensate" and accounted_for and not (undoing.running or undoing.in_doubt):
                step.void_compensation()
            else:
                late.followers = undoing.history
        if step.rules.orders_target and step.target is not None and call.effect not in (None, late):
            others = (other for other in self.steps.values() if other.target == step.target and other is not step)
            attempts = (attempt for other in others for each in other.calls() for attempt in each.history)
            late.followers += tuple(each for each in attempts if each.position > late.position)

    def _succeeded(self, step: Step) -> None:
        step.succeeded_seq = self.seq
        if step.rules.pivot:
            self.epoch += self.pivot is None
            self.pivot = step
        if step.target is not None and step.rules.orders_target and not step.rules.read_only:
            if earlier := self._last_on_target.get(step.target):
                earlier.next_on_target = step
            self._last_on_target[step.target] = step
        if step.external_id is not None and not step.rules.read_only:
            if earlier := self._last_with_id.get(step.external_id):
                earlier.next_with_id = step
                self.epoch += self.stopped is not None
            self._last_with_id[step.external_id] = step
        if step.fingerprint:
            self.changed += self.scope.make_good(step)

    def _index(self, step: Step) -> None:
        step.at, step.revision = self.at, self.seq
        step.first_position = step.first_position or self.seq
        self.changed.append(step)
        action, name = step.action, step.name
        doubted = action.verdict is None and action.in_doubt and not action.left and not step.rules.read_only
        if doubted:
            self.in_doubt[name] = step
        else:
            self.in_doubt.pop(name, None)
        if step.rules.pivot and doubted != (name in self.pivots_in_doubt):
            self.pivots_in_doubt ^= {name}
            self.epoch += self.stopped is not None
        if step.fingerprint:
            step.touched_in = self.scope.entry
            self.scope.index(step)


def fold(run_id: str, events: Sequence[ev.Event]) -> RunState:
    start = events[0]
    assert isinstance(start, ev.Started)
    state = RunState(run_id, start)
    for event in events[1:]:
        state.apply(event)
    return state
