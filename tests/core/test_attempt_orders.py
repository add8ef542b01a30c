"""Every order of one step's attempts, takeovers, lookups, decisions, compensations and late outcomes.

The core chooses what is done next, and the test tries each piece of news that can follow. After each, what the core
says must hold in every world that the evidence allows, and each alarm must be true in some.
"""

import re
from collections import Counter
from typing import NamedTuple

import pytest

from amends.core import decisions
from amends.core import events as ev
from amends.core.next_action import event_without_call, next_action
from amends.core.scheduler import Scheduler
from amends.core.spec import CallSpec, StepSpec
from amends.core.state import fold
from amends.core.status import status
from core.worlds import MARGIN, World, Worlds

STEP, TIMEOUT = "charge", 4.0
MOST_ATTEMPTS, MOST_DECISIONS = 3, 2
ENDINGS = ("succeeded", "transient", "failed", "unknown")
# With one step, it does not matter where in the run an event was stored, nor when, unless a request may still land.
IRRELEVANT = re.compile(r"\b(\w*position|revision|succeeded_seq|at|began|finished_at|message|decisions)=[^,)]*")
TIME = re.compile(r"\d+\.\d+")


class Story(NamedTuple):
    events: tuple[ev.Event, ...]
    worlds: Worlds
    now: float = 0.0

    def then(self, event, worlds=None):
        return Story((*self.events, event), (worlds or self.worlds).after_landings(self.now), self.now)

    def at(self, time):
        return self if time <= self.now else Story(self.events, self.worlds.after_landings(time), time)

    def count(self, event_class, **fields):
        matches = (each for each in self.events if isinstance(each, event_class))
        return sum(all(getattr(each, name) == value for name, value in fields.items()) for each in matches)

    def state_reached(self, state):
        """Equal for two orders of events that have the same future."""

        def from_now(time):
            return str(max(float(time[0]) - self.now, -MARGIN))

        record = repr((state.steps[STEP], self.worlds.requests))
        return TIME.sub(from_now, IRRELEVANT.sub("", record)), state.stopped is None, self.worlds.possible

    def __str__(self):
        return "\n".join(map(str, (*self.events[1:], *sorted(self.worlds.expected, key=str))))


def continuations(story, scheduler, move):
    """Yields each story that is one event longer."""
    step = scheduler.state.steps[STEP]
    call = step.call(move.kind)
    if event := event_without_call(step, move, story.now):
        yield story.then(event)
        return
    if move.what == "attempt":
        yield from attempts(story.at(move.at), step, call)
    elif move.what == "running":
        yield from endings(story, call.running.number, ENDINGS, call.tries < MOST_ATTEMPTS)
        yield from takeovers(story, call)
    elif move.what == "lookup":
        yield from lookups(story.at(move.at), call)
    elif move.what == "stuck" and story.count(ev.Resolved) < MOST_DECISIONS:
        yield from answers(story, scheduler, move)
    for number, request in enumerate(story.worlds.requests, 1):
        if request.is_unheard:
            yield from endings(story, number, ["succeeded", "failed", "unknown"], may_retry=True)
    if scheduler.state.stopped is None and move.what in ("done", "lookup"):
        yield story.then(*decisions.undo(scheduler, story.now, "support", ""))


def attempts(story, step, call):
    number = story.count(ev.Intent) + 1
    if number <= MOST_ATTEMPTS:
        key, deadline = call.key or step.default_key("nonce", call.kind), story.now + TIMEOUT
        intent = ev.Intent(
            at=story.now, step=STEP, kind=call.kind, attempt=number, key=key, worker=f"w{number}", deadline=deadline
        )
        yield story.then(intent, story.worlds.sent(call.kind, key, deadline))


def endings(story, number, outcomes, may_retry):
    worlds, now = story.worlds, story.now
    for outcome in outcomes:
        if outcome == "unknown":
            after = worlds.got_no_reply(number, now)
        else:
            after = worlds.replied(number, acted=outcome == "succeeded")
        retry_at = now if may_retry and outcome in ("transient", "unknown") else None
        kind = worlds.requests[number - 1].kind
        event = ev.Outcome(at=now, step=STEP, kind=kind, attempt=number, outcome=outcome, retry_at=retry_at)
        yield story.then(event, after)


def takeovers(story, call):
    number, now = call.running.number, story.now
    retry_at = now + TIMEOUT if call.tries < MOST_ATTEMPTS else None
    event = ev.OwnerLost(at=now, step=STEP, kind=call.kind, attempt=number, may_be_alive=True, retry_at=retry_at)
    yield story.then(event, story.worlds.lost_its_worker(number, now))


def lookups(story, call):
    def answer(answer, **more):
        return ev.LookedUp(at=story.now, step=STEP, kind=call.kind, answer=answer, **more)

    yield story.then(answer("found"), story.worlds.looked(call.key, found=True))
    if story.now >= call.lands_by:
        yield story.then(answer("absent"), story.worlds.looked(call.key, found=False))
    else:  # A service's reads may lag, so this proves nothing.
        yield story.then(answer("early", again_at=call.lands_by))


def answers(story, scheduler, move):
    """A person tells the truth. To say that something is not there, they wait until it can no longer land."""
    call = scheduler.state.steps[STEP].call(move.kind)
    for decision in set(decisions.fitting(scheduler.state, move)) - {"leave"}:
        later = story if decision == "happened" else story.at(story.worlds.quiet_at(story.now))
        if decision == "retry" and not call.in_doubt:  # Retrying a failed call says nothing new of it.
            worlds = later.worlds
        elif decision != "compensated":
            worlds = later.worlds.looked(call.key, found=decision == "happened")
        elif move.problem == "surplus":
            worlds = later.worlds.extras_removed(move.kind)
        else:
            worlds = later.worlds.undone_by_hand()
        yield later.then(*decisions.resolve(scheduler, later.now, STEP, decision, "support", "", None), worlds)


def judge(story, scheduler, move):
    """Returns what the core claims here, having checked it."""
    worlds, step, said = story.worlds.expected, scheduler.state.steps[STEP], status(scheduler)
    if said in ("completed", "compensated"):
        standing = int(said == "completed")
        assert all(each.standing == standing and not each.is_undone_twice for each in worlds), f"{said}:\n{story}"
        return said
    if move.problem == "surplus":
        undoings = {number for number, each in enumerate(story.worlds.requests, 1) if each.kind != "action"}
        was_undone = story.count(ev.Resolved, problem="compensation", decision="compensated")
        too_early = any(each.standing and (was_undone or each.landed & undoings) for each in worlds)
        assert too_early or any(each.made > 1 or each.is_undone_twice for each in worlds), f"a false alarm:\n{story}"
        return "possible duplicate"
    if step.action.verdict == "failed":
        assert not any(each.standing for each in worlds), f"failed:\n{story}"
        return "failed"
    if move.what == "stuck" and (call := step.call(move.kind)).in_doubt:
        assert len({call.key in each.seen for each in worlds}) == 2, f"it is known, and said not to be:\n{story}"
        return "unknown"
    assert move.what not in ("done", "not_its_turn"), f"nothing moves it:\n{story}"
    return None


def call_rules(settled_by):
    return CallSpec(timeout=TIMEOUT, idempotent="key" in settled_by, hooks=("lookup",) * ("lookup" in settled_by))


@pytest.mark.parametrize(
    ("action", "compensation", "on_unknown"),
    [
        ("person", "person", "ask"),
        ("person", "lookup", "compensate"),
        ("lookup", "key", "ask"),
        ("lookup", "person", "compensate"),
        ("key", "lookup", "ask"),
        ("key", "key", "compensate"),
        ("key and lookup", "person", "ask"),
    ],
)
def test_the_core_claims_what_the_evidence_proves_and_no_more(action, compensation, on_unknown):
    rules = StepSpec(
        tool=STEP,
        returns_nothing=True,
        on_unknown=on_unknown,
        action=call_rules(action),
        compensation=call_rules(compensation),
    )
    services = frozenset(map(World, ("keyed", "grant") if "key" in action else ("plain",)))
    started = ev.Started(at=0.0, nonce="nonce", saga="pay", version=1, steps={STEP: rules})
    stories = [Story((started,), Worlds(services, on_unknown == "compensate", compensation == "key"))]
    claims, seen = Counter(), set()
    while stories:
        story = stories.pop()
        scheduler = Scheduler(fold("run", story.events))
        reached = story.state_reached(scheduler.state), story.count(ev.Resolved)
        if reached in seen:
            continue
        seen.add(reached)
        move = next_action(scheduler.state, scheduler.state.steps[STEP])
        if story.worlds.expected:  # Otherwise only a straggler that nobody has heard of explains the evidence.
            claims[judge(story, scheduler, move)] += 1
        stories += (each for each in continuations(story, scheduler, move) if each.worlds.possible)
    assert {"completed", "compensated", "failed"} <= claims.keys()
