"""A run's state is a fold of its events. Live runs, recovery and reports all go through `apply`."""

from collections.abc import Iterator, Sequence
from typing import Literal

from amends.core import events as ev
from amends.core.rules import Kind, Rules
from amends.core.step import Step, new_step

Phase = Literal["open", "waiting", "ended", "committed"]


class RunState:
    """A declared saga is `committed` from its start; a scope gets there by way of the other phases."""

    def __init__(self, run_id: str, start: ev.Started) -> None:
        self.id = run_id
        self.start = start
        self.seq = 1
        self.at = start.at
        self.stopped: ev.TurnedBack | None = None
        self.pivot: Step | None = None  # the latest pivot to succeed
        self.compensation_began = False
        self.abandoned = False  # a person closed it past a pivot
        self.anything_left = False
        self.ever_asked = False  # for an approval
        self.finished: str | None = None
        self.blocked: ev.Blocked | None = None
        self.entry = 1
        self.waits_until: float | None = None
        self.suspended = False
        self.epoch = 0  # rises whenever an event can change the move of a step that it does not name
        self.deadline = start.deadline
        self.is_scope = start.saga is None
        self.phase: Phase = "open" if self.is_scope else "committed"
        self.steps = {
            name: new_step(name, index, rules) for index, (name, rules) in enumerate((start.steps or {}).items())
        }
        self.changed: list[Step] = []  # since the agenda last looked
        self.in_flight: dict[tuple[str, Kind], None] = {}
        self.in_doubt: dict[str, Step] = {}
        self.pivots_in_doubt: set[str] = set()
        self.noticed: set[str] = set()
        self.by_key: dict[tuple[str, str], Step] = {}
        self.last_on_target: dict[str, Step] = {}
        self.tools: dict[str, Rules] = {}
        self.calls_of: dict[str, int] = {}
        self.by_fingerprint: dict[str, list[Step]] = {}
        self.by_call_id: dict[tuple[str, str], Step] = {}
        self.unfinished: dict[str, dict[str, Step]] = {}
        self.replaceable: dict[str, dict[str, Step]] = {}  # failed, with an alternative left
        self._failures: dict[str, dict[str, Step]] = {}

    @property
    def going_back(self) -> bool:
        return self.stopped is not None and self.pivot is None and not self.pivots_in_doubt

    def open_failures(self) -> Iterator[Step]:
        """Failures in a scope that nothing has made good."""
        for equals in self._failures.values():
            yield from equals.values()

    def apply(self, event: ev.Event) -> None:
        self.seq += 1
        self.at = event.at
        if isinstance(event, ev.StepEvent):
            self._apply_to_step(self.steps[event.step], event)
        elif isinstance(event, ev.StepAdded):
            self._add(event)
        elif isinstance(event, ev.Finished):
            self.finished, self.deadline = event.status, None
        elif isinstance(event, ev.Blocked | ev.Unblocked):
            self.blocked = event if isinstance(event, ev.Blocked) else None
        elif isinstance(event, ev.Noticed):
            self.noticed.update(event.needs)
        else:
            self._apply_to_run(event)
            self.epoch += 1

    def _apply_to_run(self, event: ev.Event) -> None:
        if isinstance(event, ev.TurnedBack):
            self.stopped, self.finished = self.stopped or event, None
            if self.phase == "waiting":
                self.phase = "ended"
        elif isinstance(event, ev.Entered):
            self._enter(event)
        elif isinstance(event, ev.Exited):
            self._exit(event)
        elif isinstance(event, ev.Committed):
            self.phase = "committed"
        elif isinstance(event, ev.FailuresAccepted):
            for step in self.open_failures():
                step.forgiven = True
            self._failures.clear()

    def _enter(self, event: ev.Entered) -> None:
        self.deadline = event.deadline or self.deadline
        if self.phase in ("committed", "ended"):
            for step in self.steps.values():
                step.action.paused = False
        else:
            self.phase = "open"
            self.entry += 1

    def _exit(self, event: ev.Exited) -> None:
        self.suspended = event.suspended
        if event.until is not None and self.stopped is None:
            self.phase, self.waits_until = "waiting", event.until
            return
        self.phase = "ended"
        for equals in self.unfinished.values():
            for step in equals.values():
                call = step.action
                # Once something has gone wrong with a call, it must not just vanish.
                unbegun = not (call.attempts or call.error or step.decisions or step.replaced)
                if not call.in_doubt and (unbegun or call.paused or call.awaits_approval):
                    call.verdict = "skipped"  # nobody is left to make this call

    def _add(self, event: ev.StepAdded) -> None:
        if event.rules is not None:
            self.tools[event.tool] = event.rules
        step = self.steps[event.step] = new_step(event.step, len(self.steps), self.tools[event.tool])
        step.arguments, step.fingerprint, step.deferred = event.arguments, event.fingerprint, event.deferred
        step.added_in, step.code = self.entry, event.code
        step.action.key = event.key
        self.calls_of[event.tool] = self.calls_of.get(event.tool, 0) + 1
        self.by_fingerprint.setdefault(event.fingerprint, []).append(step)
        if event.key is not None:
            self.by_key[event.tool, event.key] = step
        self._note_call_id(step, event.call_id)
        self._index(step)

    def _apply_to_step(self, step: Step, event: ev.StepEvent) -> None:
        call = step.call(event.kind)
        had_succeeded = step.action.verdict == "succeeded"
        if isinstance(event, ev.Intent):
            self.compensation_began |= event.kind == "compensation"
            if event.kind == "action" and "idempotency_key" in call.rules.hooks:
                self.by_key[step.rules.tool, event.key] = step
        elif isinstance(event, ev.Outcome):
            if call.verdict is not None or call.running is None or call.running.attempt != event.attempt:
                self.epoch += 1  # a late outcome can reopen what was settled
                self.finished = None
        elif isinstance(event, ev.ApprovalRequested):
            self.ever_asked = True
        elif isinstance(event, ev.Resolved):
            self._resolve(event)
        elif isinstance(event, ev.Rejoined):
            self._note_call_id(step, event.call_id)
        if call.verdict == "failed" and self._was_made_again(step, event):
            call.surplus = True
        else:
            step.apply(call, event)
        if call.running is None:
            self.in_flight.pop((step.name, event.kind), None)
        else:
            self.in_flight[step.name, event.kind] = None
        if not had_succeeded and step.action.verdict == "succeeded":
            self._succeeded(step)
        self._index(step)

    def _was_made_again(self, step: Step, event: ev.StepEvent) -> bool:
        """A scope's call was taken for failed and an equal one followed, but now it may have landed after all."""
        if not (isinstance(event, ev.Outcome) and event.kind == "action"):
            return False
        later = (equal for equal in self.by_fingerprint.get(step.fingerprint, ()) if equal.index > step.index)
        may_have_landed = event.outcome in ev.MAY_HAVE_LANDED
        return may_have_landed and any(equal.action.verdict in (None, "succeeded") for equal in later)

    def _resolve(self, event: ev.Resolved) -> None:
        self.epoch += 1
        self.anything_left |= event.decision == "leave"
        if event.problem != "pivot":
            return
        if event.decision == "leave":
            self.abandoned = True
        else:
            self.stopped = self.deadline = None

    def _succeeded(self, step: Step) -> None:
        step.succeeded_seq = self.seq
        if step.rules.pivot:
            self.epoch += self.pivot is None
            self.pivot = step
        if step.external_id is not None and not step.rules.read_only:
            if earlier := self.last_on_target.get(step.external_id):
                earlier.next_on_target = step
            self.last_on_target[step.external_id] = step
        for equal in self._failures.pop(step.fingerprint, {}).values():
            if equal is not step:
                equal.forgiven = True
                self.changed.append(equal)

    def _note_call_id(self, step: Step, call_id: str | None) -> None:
        if call_id is not None:
            step.call_ids += (call_id,)
            self.by_call_id[call_id, step.fingerprint] = step

    def _index(self, step: Step) -> None:
        step.at, step.revision, step.touched_in = self.at, self.seq, self.entry
        self.changed.append(step)
        action, name = step.action, step.name
        doubted = action.in_doubt and not action.left and not step.rules.read_only
        if doubted:
            self.in_doubt[name] = step
        else:
            self.in_doubt.pop(name, None)
        if step.rules.pivot and doubted != (name in self.pivots_in_doubt):
            self.pivots_in_doubt ^= {name}
            self.epoch += self.stopped is not None
        if step.fingerprint and not step.deferred:
            _file(self.unfinished, step, action.verdict is None)
            _file(self.replaceable, step, action.verdict == "failed" and step.has_alternative)
            is_open = action.verdict == "failed" and not (step.forgiven or action.left or step.rules.read_only)
            _file(self._failures, step, is_open and step.on_failure != "skip")


def _file(index: dict[str, dict[str, Step]], step: Step, belongs: bool) -> None:
    if belongs:
        index.setdefault(step.fingerprint, {})[step.name] = step
    elif (equals := index.get(step.fingerprint)) and equals.pop(step.name, None) and not equals:
        del index[step.fingerprint]


def fold(run_id: str, events: Sequence[ev.Event]) -> RunState:
    start = events[0]
    assert isinstance(start, ev.Started)
    state = RunState(run_id, start)
    for event in events[1:]:
        state.apply(event)
    return state
