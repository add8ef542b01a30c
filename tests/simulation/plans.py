"""Random sagas and scopes, as plain data."""

from dataclasses import dataclass, field
from functools import lru_cache
from random import Random

TIMEOUT = 4.0
DEFAULT_TIMEOUT, DEFAULT_MARGIN = 30.0, 5.0  # as the manual gives them
RAISED_SETTLE = 50.0
LEASE = 30.0
APPROVAL_TTL = 200.0
CORRECTED = ", corrected"
CHANGES = ("parameter added", "settle raised", "gate added", "definition missing")
_KINDS = ("automatic",) * 9 + ("mitigable", "read_only")
_DOCUMENTS = ("shared", "target", "snapshot")


def account_of(order):
    """A call's first argument, which is its default target. Every order but the second is for one account."""
    return "other" if order.startswith("second") else "main"


@dataclass(frozen=True)
class CallPlan:
    idempotent: bool | float  # a number if the service forgets keys after that long
    lookup: bool
    approval: str | None  # who demands one: the "option", a "hook" or the "policy"
    check: bool
    retry: int
    timeout: float | None
    settle: float | None
    replays_errors: bool  # its service answers a key that it has refused with that refusal

    @property
    def time_allowed(self):
        return self.timeout or DEFAULT_TIMEOUT


@dataclass(frozen=True, eq=False)
class ToolPlan:
    name: str
    slot: str  # the name of the tool that it is an alternative to, or else its own
    kind: str
    pivot: bool
    action: CallPlan
    undo: CallPlan | None
    harmless: bool  # undoing it does no harm if nothing happened
    is_grant: bool  # its service keeps no keys, but granting or revoking twice is the same as once
    is_slow: bool
    is_sync: bool
    # Against others' edits: a "reread", or that and a "conditional" write. The rest write a document, and restore a
    # snapshot: one "shared" by external id and reread, an explicit "target", or its "snapshot"'s default target.
    guard: str | None
    has_fee: bool
    window: float | None
    own_key: bool
    snapshot: bool
    priority: int = 0
    depends_on: tuple[str, ...] = ()
    on_failure: str = "compensate"
    defer: bool = False
    alternatives: tuple["ToolPlan", ...] = ()

    def call(self, kind):
        return self.action if kind == "action" else self.undo

    @property
    def restores(self):
        return self.guard in _DOCUMENTS

    @property
    def is_guarded_by_snapshot(self):
        return self.guard in ("target", "snapshot")

    @property
    def is_the_agents_to_repeat(self):
        return self.on_failure in ("compensate", "skip")


@dataclass(frozen=True, eq=False)
class Plan:
    is_scope: bool
    parallel: bool
    atomic: bool
    deadline: float | None
    has_approver: bool
    agent_is_sync: bool
    change: str  # what a deploy changes
    steps: tuple[ToolPlan, ...]
    # A scope's agent: its turns of (tool, order) calls, how it knows them again, and how it ends.
    turns: tuple[tuple[tuple[str, str], ...], ...]
    replay: str
    proposes: bool  # it first asks whether a call needs approval
    retries: int
    ending: str
    tools: dict[str, ToolPlan] = field(repr=False)


class _Dice(Random):
    """In each plan a few features are common and the rest rare, so that those few meet often."""

    def __init__(self, seed):
        super().__init__(seed)
        self._common = {}

    def usual(self, feature, choices):
        """The same choice throughout a plan."""
        return self._common.setdefault(feature, self.choice(choices))

    def has(self, feature, chance):
        is_common = self._common.setdefault(feature, self.random() < 0.2)
        return self.random() < (0.65 if is_common else chance)


@lru_cache(maxsize=4)
def draw_plan(seed, most_steps):
    dice = _Dice(f"plan {seed}")
    is_scope, parallel = dice.usual("scope", (True, False)), dice.random() < 0.4
    steps = []
    for index in range(dice.randint(min(2, most_steps), most_steps)):
        steps.append(_step(dice, f"s{index}", steps, is_scope))
    calls = [(step.name, "first") for step in steps]
    calls += [(dice.choice(steps).name, dice.choice(("second", "another")))] * (dice.random() < 0.4)
    calls += [(step.name, "further") for step in steps if step.guard == "snapshot"][:1]
    turns = []
    for call in calls:
        if turns and parallel and dice.random() < 0.6:
            turns[-1] += (call,)
        else:
            turns.append((call,))
    return Plan(
        is_scope=is_scope,
        parallel=parallel,
        atomic=not is_scope or dice.random() < 0.7,
        deadline=dice.choice((0.3, 3.0, 60.0)) if dice.random() < 0.2 else None,
        has_approver=dice.random() < 0.3,
        agent_is_sync=dice.usual("sync", (True, False)),
        change=dice.choice(CHANGES),
        steps=tuple(steps),
        turns=tuple(turns) if is_scope else (),
        replay=dice.choice(("call ids", "call ids", "replay", "neither")),
        proposes=dice.random() < 0.3,
        retries=dice.choice((0, 1, 2)),
        ending=dice.choice(("return",) * 4 + ("raise", "raise", "abort", "commit", "suspend")),
        tools={tool.name: tool for step in steps for tool in (step, *step.alternatives)},
    )


def _step(dice, name, earlier, is_scope):
    pivot = dice.has("pivot", 0.05) and (bool(earlier) or dice.random() < 0.3)
    kind = dice.choice(("irreversible", "irreversible", "automatic") if pivot else _KINDS)
    alternatives = []
    while kind != "read_only" and len(alternatives) < 2 and dice.has("alternative", 0.08):
        other = dice.choice(("automatic", "irreversible")) if pivot else "automatic"
        alternatives.append(_tool(dice, f"{name}-or{len(alternatives)}", name, other, other == "irreversible"))
    return _tool(
        dice,
        name,
        name,
        kind,
        pivot,
        priority=dice.choice((0, 0, 0, 1, 2)),
        depends_on=tuple(step.name for step in earlier if dice.has("dependency", 0.25)),
        on_failure=dice.choice(("skip", "ask", "hook")) if dice.has("on_failure", 0.15) else "compensate",
        defer=is_scope and kind != "read_only" and dice.has("defer", 0.05),
        alternatives=tuple(alternatives),
    )


def _tool(dice, name, slot, kind, pivot, **more):
    undoable = kind in ("automatic", "mitigable")
    harmless = undoable and dice.has("harmless", 0.1)
    is_grant = kind == "automatic" and dice.has("grant", 0.03)
    guard = None
    if kind == "automatic" and not (harmless or is_grant):
        guards = (None,) * 6 + ("reread", "reread", "conditional")
        guard = dice.usual("document", _DOCUMENTS) if dice.has("restores", 0.05) else dice.choice(guards)
    is_mixed = (
        not dice.usual("scope", (True, False)) and dice.random() < 0.2
    )  # only a saga can mix sync and async functions
    return ToolPlan(
        name=name,
        slot=slot,
        kind=kind,
        pivot=pivot,
        action=_call(dice, "action", is_grant),
        undo=_call(dice, "compensation", is_grant) if undoable else None,
        harmless=harmless,
        is_grant=is_grant,
        is_slow=dice.has("slow", 0.1),
        is_sync=dice.usual("sync", (True, False)) != is_mixed,
        guard=guard,
        has_fee=undoable and dice.has("fee", 0.02),
        window=20.0 if undoable and dice.random() < 0.08 else None,
        own_key=dice.random() < 0.15,
        snapshot=guard in _DOCUMENTS or dice.random() < 0.1,
        **more,
    )


def _call(dice, kind, is_grant):
    keeps_keys = not is_grant and dice.has("idempotent", 0.3) and dice.choice((True, True, True, 8.0))
    return CallPlan(
        idempotent=is_grant or keeps_keys,
        lookup=not is_grant and dice.has("lookup", 0.35),
        approval=dice.choice(("option", "option", "hook", "policy")) if dice.has(f"approve {kind}", 0.05) else None,
        check=dice.random() < 0.1,
        retry=dice.choice((1, 2, 3, 3)),
        timeout=dice.choice((TIMEOUT, TIMEOUT, None)),
        settle=dice.choice((None, None, None, 2.0, 5.0, 15.0)),
        replays_errors=keeps_keys is True and dice.random() < 0.5,
    )
