"""The record of one attempt, and the table of its state transitions.

A call keeps every attempt that it has made. `News` is anything learnt about an attempt: a reply, a timeout, a lookup's
answer or a person's word. It changes only the attempts that it is about, however late it comes. Everything else that
is known of the call is worked out from the list of attempts.
"""

from typing import Literal

from msgspec import Struct

from amends.core.events import Ending, Reading
from amends.core.spec import DEFAULT_SETTLE, DEFAULT_TIMEOUT, CallSpec

State = Literal["running", "overdue", "unknown", "applied", "not_applied"]
Evidence = Literal["reply", "lookup", "person", "presumed"]
News = Literal[
    "returned", "refused", "no_answer", "timed_out", "owner_lost", "found", "no_trace", "happened", "did_not_happen",
    "retried",
]  # fmt: skip

# News that the table does not list for a state changes nothing. An effect that anyone has seen stays applied.
TRANSITIONS: dict[tuple[State, News], tuple[State, Evidence | None]] = {
    ("running", "returned"): ("applied", "reply"),
    ("running", "refused"): ("not_applied", "reply"),
    ("running", "no_answer"): ("unknown", None),
    ("running", "owner_lost"): ("unknown", None),
    ("running", "timed_out"): ("overdue", None),
    ("overdue", "returned"): ("applied", "reply"),
    ("overdue", "refused"): ("not_applied", "reply"),
    ("overdue", "no_answer"): ("unknown", None),
    ("overdue", "owner_lost"): ("unknown", None),
    ("overdue", "found"): ("applied", "lookup"),
    ("unknown", "returned"): ("applied", "reply"),
    ("unknown", "refused"): ("not_applied", "reply"),
    ("unknown", "no_answer"): ("unknown", None),
    ("unknown", "timed_out"): ("unknown", None),
    ("unknown", "found"): ("applied", "lookup"),
    ("unknown", "no_trace"): ("not_applied", "lookup"),
    ("unknown", "happened"): ("applied", "person"),
    ("unknown", "did_not_happen"): ("not_applied", "person"),
    ("unknown", "retried"): ("not_applied", "presumed"),
    ("applied", "returned"): ("applied", "reply"),
    ("not_applied", "returned"): ("applied", "reply"),
    ("not_applied", "refused"): ("not_applied", "reply"),
    ("not_applied", "no_answer"): ("unknown", None),
    ("not_applied", "timed_out"): ("unknown", None),
}

NEWS_OF: dict[Ending, News] = {
    "succeeded": "returned",
    "failed": "refused",
    "transient": "refused",
    "conflict": "refused",
    "paused": "refused",
    "withdrawn": "refused",
    "unknown": "no_answer",
    "overdue": "timed_out",
}


class Attempt(Struct, eq=False):
    """One try of a call. `position` places its intent among the run's events; `began` and `ended` are times.

    An effect that was made by hand, or that a lookup found without telling whose it is, has the number 0.
    One that was made by hand has no key.
    """

    number: int
    key: str
    worker: str
    position: int
    began: float
    deadline: float | None
    ended: float = 0.0
    state: State = "running"
    evidence: Evidence | None = None
    after: Reading | None = None  # The snapshot hook read this from the target once the attempt had applied.
    # These attempts should land after this one, but began before its late outcome was known.
    followers: "tuple[Attempt, ...]" = ()
    dismissed: bool = False  # A person has dealt with any effect that the attempt left.

    def hear(self, news: News, at: float) -> bool:
        """Applies the transition for that news. Returns whether the table has one for this attempt's state."""
        change = TRANSITIONS.get((self.state, news))
        if change is None:
            return False
        self.state, self.evidence = change
        self.ended, self.dismissed = max(self.ended, at), False
        return True

    @property
    def may_have_applied(self) -> bool:
        return self.state != "not_applied" and not self.dismissed

    @property
    def overtaken(self) -> bool:
        """Whether this attempt may have landed after a call that should have followed it."""
        return any(follower.state != "not_applied" for follower in self.followers)

    @property
    def in_doubt(self) -> bool:
        return self.state in ("overdue", "unknown") and not self.dismissed

    def in_flight_until(self, rules: CallSpec) -> float:
        """Returns how long the service may still be working on the request, if no `settle` says otherwise."""
        return (self.deadline or self.began + DEFAULT_TIMEOUT) + DEFAULT_SETTLE if rules.lands_until_deadline else 0.0

    def lands_by(self, rules: CallSpec) -> float:
        """Returns the time after which a request that is in doubt can no longer take effect."""
        return max(self.ended + rules.settle, self.in_flight_until(rules))
