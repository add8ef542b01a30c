"""One step of a run: an action, perhaps alternatives to it, and a compensation."""

import hashlib
from dataclasses import dataclass
from typing import Any

from amends.core import events as ev
from amends.core.call import CallState
from amends.core.rules import Choice, Kind, Rules


def derive_key(*parts: object) -> str:
    """A stable key shaped like a version 4 UUID, which fits every provider's limits."""
    digits = hashlib.sha256(repr(parts).encode()).hexdigest()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:32]}"


@dataclass(slots=True, eq=False, repr=False)
class Step:
    """`declared` holds the step's own rules; `rules` those of the tool in use, which may be an alternative."""

    name: str
    index: int
    declared: Rules
    rules: Rules
    action: CallState
    option: int = 0  # which alternative is in use; 0 for the step's own tool
    arguments: dict[str, Any] | None = None
    snapshot: Any = None
    external_id: str | None = None
    compensation: CallState | None = None
    replaced: tuple[CallState, ...] = ()  # actions that failed and gave way to an alternative
    choice: Choice | None = None
    serial: int = 0  # numbers the attempts of all its calls
    first_serial: int = 1  # the first attempt of the action now in use
    rounds: int = 0  # compensations that a late result made void
    decisions: int = 0
    at: float = 0.0  # the time of its latest event
    revision: int = 0  # the position of its latest event
    succeeded_seq: int = 0
    next_on_target: "Step | None" = None  # the next step to succeed with the same external id

    # In scopes only.
    fingerprint: str = ""
    call_ids: tuple[str, ...] = ()
    deferred: bool = False
    code: str | None = None
    forgiven: bool = False  # its failure is no longer open
    added_in: int = 0  # the entry that added it
    touched_in: int = 0  # the latest entry during or after which it changed

    @property
    def has_alternative(self) -> bool:
        return self.option < len(self.declared.alternatives or ())

    @property
    def on_failure(self) -> str:
        return self.choice or self.declared.on_failure

    def call(self, kind: Kind) -> CallState:
        if kind == "action":
            return self.action
        if self.compensation is None:
            assert self.rules.compensation is not None
            self.compensation = CallState(kind, self.rules.compensation)
        return self.compensation

    def default_key(self, nonce: str, kind: Kind) -> str:
        if kind == "action":
            return derive_key(nonce, self.name, self.option)
        return derive_key(self.action.key, kind, self.rounds)

    def compensation_arguments(self) -> dict[str, Any]:
        """What a compensation has to go on, for whoever judges it."""
        result = {"result": self.action.result} if self.call("compensation").rules.needs_result else {}
        return {**(self.arguments or {}), **result, **({} if self.snapshot is None else {"snapshot": self.snapshot})}

    def apply(self, call: CallState, event: ev.StepEvent) -> None:
        if isinstance(event, ev.Intent):
            self.serial = event.attempt
            call.begin(event)
            if event.arguments is not None:
                self.arguments = event.arguments
            if event.snapshot is not None:
                self.snapshot = event.snapshot
        elif isinstance(event, ev.Outcome):
            self._end(call, event)
        elif isinstance(event, ev.LookedUp):
            call.look(event)
            self.external_id = event.external_id or self.external_id
        elif isinstance(event, ev.Refused):
            call.refuse(event.reason, event.error, event.at, event.retry_at)
            if event.reason == "conflict":
                call.seen, call.diff = event.seen, event.diff
            if event.arguments is not None:
                self.arguments = event.arguments
        elif isinstance(event, ev.ApprovalRequested):
            call.approval, call.approver, call.key, call.cost = event, None, event.key, event.cost
            call.approvals += 1
            if event.kind == "action":
                self.arguments = event.arguments
        elif isinstance(event, ev.ApprovalDecided):
            self._decide(call, event)
        elif isinstance(event, ev.Chose):
            self._choose(event)
        elif isinstance(event, ev.Resolved):
            self._resolve(call, event)
        elif isinstance(event, ev.Rejoined):
            call.rejoin()
        elif isinstance(event, ev.GatesAdded):
            self._adopt(event.rules)

    def _adopt(self, declared: Rules) -> None:
        self.declared = declared
        self.rules = rules = declared.options[self.option]
        self.action.rules = rules.action
        if self.compensation is not None and rules.compensation is not None:
            self.compensation.rules = rules.compensation

    def _end(self, call: CallState, outcome: ev.Outcome) -> None:
        may_have_landed = outcome.outcome in ev.MAY_HAVE_LANDED
        if outcome.attempt < self.first_serial:
            self.action.surplus |= may_have_landed  # an action that we replaced may stand beside its alternative
            return
        undoing = self.compensation
        if call is undoing and outcome.attempt not in call.intents:
            return  # of a compensation made void: it may have come before the effect that it was to undo
        if may_have_landed and call is self.action and call.verdict is None and undoing and undoing.attempts:
            # It was compensated in case it had happened, and may have landed after that.
            if undoing.in_doubt or undoing.running is not None:
                call.surplus = True
            else:
                self.compensation = None
                self.rounds += 1
        call.end(outcome)
        self.external_id = outcome.external_id or self.external_id

    def _decide(self, call: CallState, event: ev.ApprovalDecided) -> None:
        if event.verdict == "approved":
            call.approver = event.by
            return
        message = "the approval expired" if event.verdict == "expired" else f"rejected by {event.by}"
        call.approval = call.approver = None
        call.refuse(event.verdict, ev.Fault(message=f"{message}: {event.note}" if event.note else message), event.at)

    def _choose(self, event: ev.Chose) -> None:
        if event.choice != "alternative":
            self.choice = event.choice
            return
        self.rules = (self.declared.alternatives or ())[self.option]
        self.replaced += (self.action,)
        self.option += 1
        self.action = CallState("action", self.rules.action)
        self.first_serial = self.serial + 1
        self.snapshot = None
        if not self.fingerprint:  # a scope's alternative is filled from the arguments of the call
            self.arguments = None

    def _resolve(self, call: CallState, event: ev.Resolved) -> None:
        self.decisions += 1
        if event.problem == "pivot":
            return
        if event.problem == "surplus":
            call.surplus = False
        elif event.decision == "leave":
            call.left = True
        elif event.decision == "did_not_happen":
            call.fail(event.at)
            call.error = ev.Fault(message=f"{event.by} found that it did not happen")
        elif event.decision in ("happened", "compensated"):
            missing = event.kind == "action" and event.result is None and not self.rules.returns_nothing
            call.succeed(event.at, event.result, f"{event.by} gave no result" if missing else None, call.doubts)
            call.by_hand, call.settles_at = True, 0.0
        elif event.decision == "force":
            call.forced += (call.refusal or "check",)
            call.restart()
        else:
            if call.refusal == "conflict":  # a new one, which an earlier `force` did not cover
                call.forced = tuple(each for each in call.forced if each != "conflict")
            call.restart()
            call.approval = call.approver = self.choice = None
            if event.result is not None:
                self.action.result, self.action.unstored = event.result, None


def new_step(name: str, index: int, rules: Rules) -> Step:
    return Step(name, index, rules, rules, CallState("action", rules.action))
