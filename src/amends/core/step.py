"""One step of a run: an action, perhaps alternatives to it, and a compensation."""

import hashlib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from amends.core import events as ev
from amends.core.attempts import Attempt
from amends.core.call import CallState
from amends.core.spec import Choice, Kind, StepSpec


def derive_key(*parts: object) -> str:
    """Returns a stable key shaped like a version 4 UUID, which fits every provider's limits."""
    digits = hashlib.sha256(repr(parts).encode()).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:32]}"


class Step(Struct, eq=False):
    """The state of one step.

    `declared` holds the step's own rules, and `rules` those of the tool in use, which may be an alternative. A position
    is the place of an event in its run, from 1.
    """

    name: str
    index: int
    declared: StepSpec
    rules: StepSpec
    action: CallState
    group: str  # `depends_on` uses this name: the step's own if it was declared, or else its tool's.
    on_demand: bool = False  # The tool's caller runs the step. Otherwise the scheduler does, in its turn.
    turned_back: bool = False  # The step is to be compensated, whichever way its run goes.
    option: int = 0  # This is the number of the alternative in use, or 0 for the step's own tool.
    arguments: dict[str, Any] | None = None
    snapshot: Any = None
    target: str | None = None
    external_id: str | None = None
    compensation: CallState | None = None  # The compensation is None until an event names it.
    replaced: tuple[CallState, ...] = ()  # These actions failed, and gave way to an alternative.
    voided: tuple[CallState, ...] = ()  # These compensations may have come before the effect that they were to undo.
    choice: Choice | None = None
    serial: int = 0  # This is the number of the latest attempt, counted over all the step's calls.
    decisions: int = 0
    result_from_person: bool = False
    # An outcome came for an attempt that was no longer running. Only then can there be a duplicate.
    had_late_news: bool = False
    at: float = 0.0  # This is the time of the step's latest event, and `revision` is that event's position.
    revision: int = 0
    first_position: int = 0
    succeeded_seq: int = 0
    next_on_target: "Step | None" = None  # This is the next step that succeeded with the same target.
    next_with_id: "Step | None" = None  # This is the next step that succeeded with the same external id.

    # In a scope, these fields say which tool call the step stands for.
    fingerprint: str = ""
    nth: int = 0  # This many equal calls came before the step.
    call_ids: tuple[str, ...] = ()
    asked_target: str | None = None  # This is the target that the caller asked for, whichever alternative runs.
    subject: str | None = None
    code: str | None = None
    captured: str | None = None
    failure_accepted: bool = False
    made_good_by: str | None = None
    added_in: int = 0  # The scope's entry with this number added the step.
    touched_in: int = 0  # The step last changed during or after the entry with this number.

    @property
    def deferred(self) -> bool:
        return bool(self.fingerprint) and not self.on_demand

    @property
    def has_alternative(self) -> bool:
        return self.option < len(self.declared.alternatives or ())

    @property
    def on_failure(self) -> str:
        return self.choice or self.declared.on_failure

    @property
    def result_is_correctable(self) -> bool:
        """Whether a person may replace the step's result: it came from a person, or could not be stored."""
        action = self.action
        return action.effect is not None and (action.by_hand or self.result_from_person or bool(action.unstored))

    @property
    def acted_at(self) -> float:
        """The position by which steps are ordered in time: that of its first attempt that may have applied."""
        positions = (attempt.position for attempt in self.action.history if attempt.may_have_applied)
        return next(positions, self.first_position or float("inf"))

    def call(self, kind: Kind) -> CallState:
        """Returns the step's action or compensation. A compensation that no event has named yet is blank."""
        if kind == "action":
            return self.action
        assert self.rules.compensation is not None
        return self.compensation or CallState(kind, self.rules.compensation)

    def calls(self) -> Iterator[CallState]:
        """Yields the calls whose attempts matter: every action, and the compensation in force."""
        yield self.action
        if self.compensation is not None:
            yield self.compensation
        yield from self.replaced

    def keys(self) -> dict[tuple[str, str], bool]:
        """Returns the tool and the key of each action of the step, and whether it may have had an effect."""
        actions = zip(self.declared.options, (*self.replaced, self.action), strict=False)
        return {(rules.tool, call.key or ""): call.may_have_effect for rules, call in actions}

    def find_attempt(self, number: int) -> tuple[CallState, Attempt] | None:
        for call in (self.action, self.compensation, *self.replaced, *self.voided):
            if call is not None and (attempt := call.attempt(number)) is not None:
                return call, attempt
        return None

    def possible_duplicate(self) -> CallState | None:
        """Returns a call that may have taken effect once more than the run accounts for.

        A compensation that is running or in doubt is settled before a person is asked about its action. A compensation
        that had nothing to undo did no harm.
        """
        if not self.had_late_news:
            return None
        action, undoing, calls = self.action, self.compensation, list(self.calls())
        is_open = undoing is not None and (undoing.in_doubt or undoing.running not in (None, undoing.effect))
        if undoing is not None and is_open and action.may_have_effect and not undoing.left:
            calls.remove(action)
        elif undoing is not None and all(attempt.state == "not_applied" for attempt in action.history):
            calls.remove(undoing)
        return next((call for call in calls if call.extra_attempts()), None)

    def default_key(self, nonce: str, kind: Kind) -> str:
        """Returns the key for the call's next attempt. In a scope it depends on the call, not on the order of calls."""
        earlier = len(self.call(kind).history)
        renewal = (earlier,) if earlier else ()
        if kind == "compensation":
            return derive_key(self.action.key or (nonce, self.name), kind, len(self.voided), *renewal)
        return derive_key(nonce, (self.fingerprint, self.nth) if self.fingerprint else self.name, self.option, *renewal)

    def compensation_arguments(self) -> dict[str, Any]:
        """Returns the compensation's arguments as an approver or a policy sees them."""
        result = {"result": self.action.result} if self.call("compensation").rules.needs_result else {}
        return {**(self.arguments or {}), **result, **({} if self.snapshot is None else {"snapshot": self.snapshot})}

    def apply(self, event: ev.StepEvent, position: int) -> None:
        if event.kind == "action":
            call = self.action
        else:
            call = self.compensation = self.call("compensation")
        doubts = call.doubts if self.had_late_news else ()
        match event:
            case ev.Intent():
                self._begin(call, event, position)
            case ev.Outcome() | ev.OwnerLost() | ev.Delayed():
                call = self._apply_to_attempt(event)
            case ev.LookedUp():
                call.look(event, position)
                self.external_id = event.external_id or self.external_id
            case ev.NotAttempted():
                self._apply_not_attempted(call, event)
            case ev.ApprovalRequested():
                call.approval, call.approver, call.key, call.cost = event, None, event.key, event.cost
                call.approvals += 1
                if event.kind == "action":
                    self.arguments = event.arguments
            case ev.ApprovalDecided():
                self._decide(call, event)
            case ev.Chose():
                self._choose(event)
            case ev.Resolved():
                self._resolve(call, event, position)
            case ev.ResultCorrected():
                call.result, call.unstored = event.result, None
                self.result_from_person = True
            case ev.StoppedWaiting():
                call.waited = True
            case ev.CallerLeft() if call.verdict is None:
                call.lose_caller()
            case ev.Rejoined():
                call.rejoin()
            case ev.StepTurnedBack():
                self.turned_back = True
            case ev.SpecTightened():
                self._adopt(event.rules)
        call.conclude(event.at)
        if doubts and doubts[0].state == "not_applied" and isinstance(event, ev.LookedUp | ev.Resolved):
            self.action.drop_followers([each for each in call.history if each.key == doubts[0].key], event.at)

    def void_compensation(self) -> None:
        """Starts the compensation afresh, under a new key."""
        assert self.compensation is not None
        self.voided, self.compensation = (*self.voided, self.compensation), None

    def _begin(self, call: CallState, intent: ev.Intent, position: int) -> None:
        self.serial = intent.attempt
        call.begin(intent, position)
        if intent.arguments is not None:
            self.arguments = intent.arguments
        if intent.snapshot is not None:
            self.snapshot = intent.snapshot["value"]
        if intent.target is not None:
            self.target = intent.target

    def _apply_to_attempt(self, event: ev.Outcome | ev.OwnerLost | ev.Delayed) -> CallState:
        found = self.find_attempt(event.attempt)
        assert found is not None
        call, attempt = found
        if isinstance(event, ev.Outcome):
            self.had_late_news |= attempt is not call.running
            attempt.deadline = event.deadline or attempt.deadline
            call.end(attempt, event)
            if attempt is self.action.effect:
                self.external_id = event.external_id or self.external_id
        elif isinstance(event, ev.OwnerLost):
            call.lose_owner(attempt, event)
        else:
            attempt.deadline = event.deadline
        return call

    def _apply_not_attempted(self, call: CallState, event: ev.NotAttempted) -> None:
        if event.arguments is not None:
            self.arguments = event.arguments
        if call.verdict is not None:
            return
        if isinstance(event, ev.Refused):
            call.refuse(event.reason, event.error)
        elif isinstance(event, ev.Postponed):
            call.tries += 1
            call.error, call.retry_at = event.error, event.retry_at
        elif isinstance(event, ev.ConflictFound):
            call.refuse("conflict", event.error)
            call.conflict = event
        else:
            call.paused = True

    def _adopt(self, declared: StepSpec) -> None:
        self.declared = declared
        self.rules = rules = declared.options[self.option]
        self.action.rules = rules.action
        if self.compensation is not None and rules.compensation is not None:
            self.compensation.rules = rules.compensation

    def _decide(self, call: CallState, event: ev.ApprovalDecided) -> None:
        if event.verdict == "approved":
            call.approver = event.by
            return
        message = "the approval expired" if event.verdict == "expired" else f"rejected by {event.by}"
        call.approval = call.approver = None
        if call.verdict is None:
            call.refuse(event.verdict, ev.ErrorInfo(message=f"{message}: {event.note}" if event.note else message))

    def _choose(self, event: ev.Chose) -> None:
        if event.choice != "alternative":
            self.choice = event.choice
            return
        self.action.given_up = "superseded"
        self.replaced += (self.action,)
        self.option += 1
        self.rules = self.declared.options[self.option]
        self.action = CallState("action", self.rules.action)
        self.snapshot = None
        if not self.fingerprint:  # A scope's alternative is filled from the arguments of the call.
            self.arguments = self.target = None

    def _resolve(self, call: CallState, event: ev.Resolved, position: int) -> None:
        self.decisions += 1
        if event.problem == "pivot":
            return
        if event.problem == "surplus":
            for each in self.calls():
                if each.kind == event.kind:
                    each.dismiss_extras()
        elif event.decision == "leave":
            call.left = True
        elif event.decision == "did_not_happen":
            call.rule_out(event)
        elif event.decision in ("happened", "compensated"):
            missing = event.kind == "action" and event.result is None and not self.rules.returns_nothing
            call.given_up = None
            call.confirm(event, position, f"{event.by} gave no result" if missing else None)
        elif event.decision == "force":
            call.forced += (call.refusal or "check",)
            call.restart(event.at)
        else:
            if call.refusal == "conflict":  # An earlier `force` does not cover this new conflict.
                call.forced = tuple(each for each in call.forced if each != "conflict")
            call.restart(event.at)
            call.approval = call.approver = self.choice = None
            if event.result is not None:
                self.action.result, self.action.unstored, self.result_from_person = event.result, None, True
            if call is self.compensation and self.rules.on_unknown == "compensate":
                self._void_if_overtaken(call)

    def _void_if_overtaken(self, undoing: CallState) -> None:
        """Renews a harmless compensation that may have spent its key before its action landed."""
        overtaken = [each for each in self.action.history if set(each.followers) & set(undoing.history)]
        for attempt in overtaken:
            attempt.followers = tuple(each for each in attempt.followers if each not in undoing.history)
        if overtaken:
            self.void_compensation()


def new_step(name: str, index: int, rules: StepSpec, group: str) -> Step:
    return Step(name, index, rules, rules, CallState("action", rules.action), group)
