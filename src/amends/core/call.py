"""What is known of one call, action or compensation alike, and how each event changes it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from amends.core import events as ev
from amends.core.rules import REASK_AFTER, CallRules, Kind


@dataclass(slots=True, eq=False, repr=False)
class CallState:
    kind: Kind
    rules: CallRules
    intents: dict[int, str] = field(default_factory=dict)  # who made each attempt

    verdict: Literal["succeeded", "failed", "skipped"] | None = None
    refusal: ev.Refusal | None = None
    left: bool = False  # a person chose `leave`
    surplus: bool = False  # a late outcome shows that it may have taken effect twice
    key: str | None = None
    error: ev.Fault | None = None
    result: Any = None
    unstored: str | None = None
    cost: str | None = None
    started_at: float | None = None
    finished_at: float | None = None

    attempts: int = 0
    tries: int = 0  # what counts against `retry`; a person's retry starts it anew
    retry_at: float | None = 0.0
    retry_offered: float | None = 0.0  # by the last attempt, even if its caller had been cancelled
    running: ev.Intent | None = None
    overdue: bool = False
    waited: bool = False  # the overdue attempt has had its `settle`
    paused: bool = False

    doubts: tuple[int, ...] = ()  # attempts whose outcome is unknown
    credited: tuple[int, ...] = ()  # attempts that may account for the known effect
    settles_at: float = 0.0
    lookup_at: float = 0.0
    lookups: int = 0
    unanswered: bool = False

    approval: ev.ApprovalRequested | None = None
    approver: str | None = None
    approvals: int = 0
    forced: tuple[ev.Refusal, ...] = ()
    seen: list[Any] | None = None
    diff: tuple[ev.Change, ...] | None = None
    by_hand: bool = False

    @property
    def in_doubt(self) -> bool:
        return self.verdict is None and (self.running is not None or bool(self.doubts))

    @property
    def may_have_effect(self) -> bool:
        return self.verdict == "succeeded" or self.in_doubt

    @property
    def awaits_approval(self) -> bool:
        return self.approval is not None and self.approver is None

    @property
    def dropped(self) -> bool:
        """Its caller was cancelled before the outcome was known."""
        return self.verdict is None and self.refusal == "cancelled"

    def begin(self, intent: ev.Intent) -> None:
        self.running = intent
        self.intents[intent.attempt] = intent.worker
        self.attempts += 1
        self.tries += 1
        self.key = intent.key
        self.cost = intent.cost
        if self.started_at is None:
            self.started_at = intent.at

    def end(self, outcome: ev.Outcome) -> None:
        attempt, ending = outcome.attempt, outcome.outcome
        current = self.running is not None and self.running.attempt == attempt
        if current:
            self.retry_offered = outcome.retry_at
            self.overdue = ending == "overdue"
            if not self.overdue:
                self.running, self.waited = None, False
        if ending in ev.MAY_HAVE_LANDED:
            ruled_out = not current and attempt not in self.doubts
            if self.verdict == "succeeded":
                self.surplus |= attempt not in self.credited and not self.rules.idempotent
                if current and ending != "succeeded" and attempt not in self.credited:
                    self.settles_at = outcome.settles_at or 0.0
            elif ending == "succeeded":
                others = set(self.doubts) - {attempt}
                self.surplus |= bool(others) and not self.rules.idempotent
                if not others and not ruled_out:
                    self.settles_at = 0.0
                self.succeed(outcome.at, outcome.result, outcome.unstored, credited=(attempt,))
            else:
                self._doubt(outcome, current, ruled_out)
        elif self.verdict is None and (current or attempt in self.doubts):
            self._had_no_effect(outcome)

    def _doubt(self, outcome: ev.Outcome, current: bool, ruled_out: bool) -> None:
        # One lookup could not tell this attempt's effect from that of the attempt made in its place.
        self.surplus |= ruled_out and self.in_doubt and not self.rules.idempotent
        if outcome.attempt not in self.doubts:
            self.doubts += (outcome.attempt,)
        self.verdict, self.error = None, outcome.error
        self.settles_at = max(self.settles_at, outcome.settles_at or 0.0)
        self.lookup_at, self.lookups, self.unanswered = outcome.at, 0, False
        if current and self.refusal != "cancelled":
            self.retry_at = outcome.retry_at

    def _had_no_effect(self, outcome: ev.Outcome) -> None:
        self.doubts = tuple(doubt for doubt in self.doubts if doubt != outcome.attempt)
        if outcome.outcome in ("paused", "withdrawn"):
            self.attempts -= 1
            self.tries -= 1
            self.paused = outcome.outcome == "paused" and self.kind == "action"
        else:
            self.error = outcome.error
        if outcome.outcome == "conflict":
            self.refusal, self.seen, self.diff = "conflict", None, None
        if self.refusal != "cancelled":
            self.retry_at = outcome.retry_at
        self._fail_if_spent(outcome.at)

    def look(self, event: ev.LookedUp) -> None:
        if event.answer == "found":
            if len(self.doubts) == 1:
                self.settles_at = 0.0
            self.succeed(event.at, event.result, event.unstored, credited=self.doubts)
        elif event.answer == "absent":
            self.doubts, self.unanswered = (), False
            self._fail_if_spent(event.at)
        else:
            self.lookups += event.answer == "none"
            self.unanswered = event.again_at is None
            self.lookup_at = event.at + REASK_AFTER if event.again_at is None else event.again_at

    def refuse(self, reason: ev.Refusal, error: ev.Fault, at: float, retry_at: float | None = None) -> None:
        if reason == "overdue":
            self.waited = True
        elif self.verdict is not None:
            return
        elif reason == "paused":
            self.paused = True
        elif retry_at is not None:
            self.tries += 1
            self.error, self.retry_at = error, retry_at
        else:
            self.refusal, self.retry_at = reason, None
            if reason != "cancelled" or not self.in_doubt:
                self.error = error
            if self.awaits_approval:
                self.approval = None
            self._fail_if_spent(at)

    def succeed(self, at: float, result: Any, unstored: str | None, credited: tuple[int, ...]) -> None:
        self.verdict, self.finished_at, self.result, self.unstored = "succeeded", at, result, unstored
        self.credited, self.doubts = credited, ()
        self.error = self.refusal = None

    def fail(self, at: float) -> None:
        self.verdict, self.finished_at, self.doubts = "failed", at, ()

    def rejoin(self) -> None:
        """A new caller wants the call that paused, or that the last one cancelled."""
        self.paused = False
        if self.dropped:
            self.refusal, self.retry_at = None, self.retry_offered

    def restart(self) -> None:
        """A person's `retry` or `force`: a fresh round of attempts under the same key."""
        self.verdict = self.refusal = self.finished_at = self.diff = None
        self.doubts, self.tries, self.retry_at, self.unanswered = (), 0, 0.0, False

    def _fail_if_spent(self, at: float) -> None:
        if self.retry_at is None and not self.in_doubt:
            self.fail(at)
