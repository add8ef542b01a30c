"""One call, whether an action or a compensation: its attempts, its verdict, and what governs its next attempt."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from amends.core import events as ev
from amends.core.attempts import NEWS_OF, Attempt, News
from amends.core.spec import REASK_AFTER, CallSpec, Kind

Verdict = Literal["succeeded", "failed", "skipped"]
Refusal = ev.Precondition | Literal["conflict", "cancelled"]

_OWNER_LOST = ev.ErrorInfo(message="its process stopped before the outcome was recorded")
_CANCELLED = ev.ErrorInfo(message="the call was cancelled")


class CallState(Struct, eq=False):
    """The state of one call. `history` lists its attempts, and `verdict` is worked out from them after each event."""

    kind: Kind
    rules: CallSpec
    history: tuple[Attempt, ...] = ()
    running: Attempt | None = None  # This attempt's function has not returned yet.
    effect: Attempt | None = None  # This is the first attempt known to have applied. It gave `result`.
    result: Any = None
    unstored: str | None = None  # This says why the result could not be stored.
    verdict: Verdict | None = None
    finished_at: float | None = None
    given_up: Literal["skipped", "superseded"] | None = None  # The call is no longer wanted, or was replaced.
    left: bool = False  # A person chose `leave`.

    # These fields govern the next attempt.
    key: str | None = None
    attempts: int = 0  # Attempts that were paused or withdrawn do not count.
    tries: int = 0  # Tries count against the `retry` option, and a person's retry resets them.
    retry_at: float | None = 0.0
    refusal: Refusal | None = None
    error: ev.ErrorInfo | None = None
    paused: bool = False
    waited: bool = False  # The run has waited out `settle` for the overdue attempt.
    lookups: tuple[ev.LookedUp, ...] = ()  # These lookups settled nothing since the latest attempt came into doubt.
    cost: str | None = None
    approval: ev.ApprovalRequested | None = None
    approver: str | None = None
    approvals: int = 0
    conflict: ev.ConflictFound | None = None
    forced: tuple[Refusal, ...] = ()  # A person overrode these refusals with `force`.

    @property
    def started_at(self) -> float | None:
        return self.history[0].began if self.history and self.history[0].number else None

    @property
    def doubts(self) -> list[Attempt]:
        """The attempts whose outcome is unknown."""
        return [attempt for attempt in self.history if attempt.in_doubt]

    @property
    def in_doubt(self) -> bool:
        return self.verdict is None and (self.running is not None or bool(self.history and self.doubts))

    @property
    def may_have_effect(self) -> bool:
        return self.effect is not None or self.in_doubt

    @property
    def may_retry(self) -> bool:
        return self.retry_at is not None and self.refusal is None

    @property
    def awaits_approval(self) -> bool:
        return self.approval is not None and self.approver is None

    @property
    def by_hand(self) -> bool:
        return self.effect is not None and self.effect.evidence == "person"

    @property
    def lands_by(self) -> float:
        """The time after which none of the call's attempts can take effect any more."""
        return max((attempt.lands_by(self.rules) for attempt in self.doubts), default=0.0)

    @property
    def in_flight_until(self) -> float:
        """Until this time, waiting for an attempt to land counts as waiting for the call itself."""
        return max((attempt.in_flight_until(self.rules) for attempt in self.doubts), default=0.0)

    @property
    def unanswered(self) -> bool:
        """Whether the lookup has used up its retries without an answer."""
        return bool(self.lookups) and self.lookups[-1].again_at is None

    @property
    def lookup_at(self) -> float:
        if not self.lookups:
            return 0.0
        last = self.lookups[-1]
        return last.at + REASK_AFTER if last.again_at is None else last.again_at

    def extra_attempts(self) -> list[Attempt]:
        """Returns the attempts that may have left an effect besides the one that the run accounts for.

        While the call is in doubt, those under its key are not counted yet: a lookup or a person settles them first.
        """
        ended = [each for each in self.history if each.may_have_applied and each is not self.running]
        if self.given_up == "superseded":
            return ended
        effect = self.effect
        key = self.key if effect is None else effect.key
        key_used_once = len(self._candidates(key)) < 2
        if key_used_once and effect is not None and not effect.number:  # That attempt made the effect that was seen.
            return [each for each in ended if each.key != key]
        key_excuses = key_used_once or effect is None or self.rules.idempotent  # No attempt under the key is extra.
        return [each for each in ended if each.overtaken or not (each is effect or (key_excuses and each.key == key))]

    def attempt(self, number: int) -> Attempt | None:
        for attempt in reversed(self.history):
            if attempt.number == number:
                return attempt
        return None

    # The methods below apply events. `conclude` is called after each of them.

    def begin(self, intent: ev.Intent, position: int) -> None:
        self.running = Attempt(intent.attempt, intent.key, intent.worker, position, intent.at, intent.deadline)
        self.history += (self.running,)
        self.attempts += 1
        self.tries += 1
        self.key, self.cost, self.lookups = intent.key, intent.cost, ()

    def end(self, attempt: Attempt, outcome: ev.Outcome) -> None:
        was_running, decides = attempt is self.running, self.verdict is None and attempt is self.history[-1]
        was_open, ending = was_running or attempt.in_doubt, outcome.outcome
        if was_running and ending != "overdue":
            self.running, self.waited = None, False
        if not was_running:
            self._reconsider_credit(attempt, NEWS_OF[ending])
        if not attempt.hear(NEWS_OF[ending], outcome.at):
            return
        if self.key is None and attempt.may_have_applied:  # A person's retry dropped a key that is still in use.
            self.key = attempt.key
        if attempt.state == "applied":
            self._succeed(attempt, outcome.result, outcome.unstored, outcome.after)
        elif attempt.in_doubt:
            self._doubt(outcome.error, outcome.retry_at if was_running else self.retry_at)
        elif was_open and ending in ("paused", "withdrawn"):
            self.attempts -= 1
            if decides:
                self.tries -= 1
                self.retry_at, self.paused = outcome.retry_at, ending == "paused" and self.kind == "action"
        elif was_open and decides:
            self.error, self.retry_at = outcome.error, outcome.retry_at
            if ending == "conflict":
                self.refusal, self.conflict = "conflict", None

    def lose_owner(self, attempt: Attempt, event: ev.OwnerLost) -> None:
        self.running, self.waited = None, False
        ends_by = max(event.at, attempt.deadline or 0.0) if event.may_be_alive else event.at
        if attempt.hear("owner_lost", ends_by):
            self._doubt(_OWNER_LOST, event.retry_at)

    def look(self, event: ev.LookedUp, position: int) -> None:
        if event.answer == "found":
            self._succeed(self._credit("found", event.at, position), event.result, event.unstored, event.after)
        elif event.answer == "absent":
            self._tell_doubts("no_trace", event.at)
        else:
            self.lookups += (event,)

    def refuse(self, reason: Refusal, error: ev.ErrorInfo | None) -> None:
        self.refusal, self.error = reason, error
        if self.awaits_approval:
            self.approval = None

    def lose_caller(self) -> None:
        self.refuse("cancelled", self.error if self.in_doubt else _CANCELLED)

    def rejoin(self) -> None:
        """Resumes a call that paused, or whose last caller was cancelled, for a new caller."""
        self.paused = False
        if self.verdict is None and self.refusal == "cancelled":
            self.refusal = None

    def confirm(self, event: ev.Resolved, position: int, unstored: str | None) -> None:
        """Records a person's word that the call happened. They may have made a compensation themselves."""
        if self.kind == "compensation" and (self.rules.idempotent or len(self.doubts) < 2):
            for attempt in self.doubts:
                attempt.dismissed = True
        self._succeed(self._credit("happened", event.at, position), event.result, unstored, None)

    def rule_out(self, event: ev.Resolved) -> None:
        """Records a person's word that the call did not happen."""
        self._tell_doubts("did_not_happen", event.at)
        self.retry_at, self.error = None, ev.ErrorInfo(message=f"{event.by} found that it did not happen")

    def restart(self, at: float) -> None:
        """Grants a fresh round of attempts, for a person's `retry` or `force`.

        A call that provably had no effect gets a new default key, since a service may replay its refusal by key.
        """
        proven = all(each.evidence in ("reply", "lookup") and each.state == "not_applied" for each in self.history)
        if self.history and proven and "idempotency_key" not in self.rules.hooks:
            self.key = None
        self._tell_doubts("retried", at)
        self.refusal, self.given_up, self.tries, self.retry_at = None, None, 0, 0.0

    def dismiss_extras(self) -> None:
        """Records a person's word that any effects of the extra attempts have been dealt with."""
        for attempt in self.history:
            attempt.followers = ()
        for attempt in self.extra_attempts():
            attempt.dismissed = True

    def drop_followers(self, ruled_out: list[Attempt], at: float) -> None:
        """Removes followers that were just ruled out from each attempt that can no longer land.

        Should such a follower land after all, it comes after those attempts, which is the right order.
        """
        for attempt in self.history:
            if not attempt.in_doubt or at >= attempt.lands_by(self.rules):
                attempt.followers = tuple(each for each in attempt.followers if each not in ruled_out)

    def conclude(self, at: float) -> None:
        """Works out the verdict from the attempts."""
        verdict: Verdict | None
        if self.effect is not None:
            verdict = "succeeded"
        elif self.given_up == "superseded":
            verdict = "failed"
        elif self.running is not None or self.doubts:
            verdict = None
        else:
            verdict = self.given_up or (None if self.may_retry else "failed")
        if verdict != self.verdict:
            self.verdict, self.finished_at = verdict, at if verdict in ("succeeded", "failed") else None

    def _doubt(self, error: ev.ErrorInfo | None, retry_at: float | None) -> None:
        if self.effect is None and self.given_up != "superseded":
            self.error, self.retry_at, self.lookups = error, retry_at, ()

    def _succeed(self, attempt: Attempt, result: Any, unstored: str | None, after: ev.Reading | None) -> None:
        # A lookup and a late reply each bring a reading. If they differ, either may hold someone else's change.
        attempt.after = after if attempt.after in (None, after) else {"error": "it changed between two readings"}
        if self.effect is None and self.given_up != "superseded":
            self.effect, self.result, self.unstored = attempt, result, unstored
            self.error = self.refusal = None

    def _credit(self, news: Literal["found", "happened"], at: float, position: int) -> Attempt:
        """Returns the attempt that made an effect which a lookup or a person saw.

        If several attempts are in doubt, any of them may yet land, so the effect gets a record of its own instead.
        """
        doubts = self.doubts
        if len(doubts) == 1 and doubts[0].hear(news, at):
            return doubts[0]
        key = self.key if doubts or news == "found" else None
        effect = Attempt(0, key or "", "", position, at, None, state="unknown")
        effect.hear(news, at)
        self.history += (effect,)
        return effect

    def _reconsider_credit(self, late: Attempt, news: News) -> None:
        """Puts an attempt back in doubt if late news shows that the effect it was credited with may be another's."""
        credited = self.effect
        if credited is None or not credited.number or credited.evidence == "reply" or late.key != credited.key:
            return
        if (late is credited) == (news == "refused"):
            self.effect = replace(credited, number=0)
            credited.state, credited.evidence = "overdue" if credited is self.running else "unknown", None
            self.history += (self.effect,)

    def _candidates(self, key: str | None) -> list[Attempt]:
        """Returns the attempts that may have made an effect under that key, even if a person has dealt with them."""
        return [each for each in self.history if each.number and each.key == key and each.state != "not_applied"]

    def _tell_doubts(self, news: News, at: float) -> None:
        self.lookups = ()
        for attempt in self.doubts:
            attempt.hear(news, at)
