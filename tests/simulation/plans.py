"""Random sagas and scopes, as plain data."""

from dataclasses import dataclass, field
from random import Random

TIMEOUT = 4.0
LEASE = 30.0
APPROVAL_TTL = 200.0


@dataclass(frozen=True)
class CallPlan:
    idempotent: bool | float  # a number if the service forgets keys after that long
    lookup: bool
    approval: str | None  # who demands one: the "option", a "hook" or the "policy"
    check: bool
    retry: int
    settle: float


@dataclass(frozen=True)
class ToolPlan:
    name: str
    slot: str  # the name of the tool that it is an alternative to, or else its own
    kind: str
    pivot: bool
    action: CallPlan
    undo: CallPlan | None
    harmless: bool  # undoing it does no harm if nothing happened
    guard: str | None  # against others' edits: a "reread", or that and a "conditional" write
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


@dataclass(frozen=True, eq=False)
class Plan:
    is_scope: bool
    parallel: bool
    atomic: bool
    deadline: float | None
    has_approver: bool
    steps: tuple[ToolPlan, ...]
    # A scope's agent: its turns of (tool, order) calls, how it knows them again, and how it ends.
    turns: tuple[tuple[tuple[str, str], ...], ...]
    replay: str
    retries: int
    ending: str
    tools: dict[str, ToolPlan] = field(repr=False)


def draw_plan(seed, most_steps):
    random = Random(f"plan {seed}")
    is_scope, parallel = random.random() < 0.5, random.random() < 0.4
    steps = []
    for index in range(random.randint(min(2, most_steps), most_steps)):
        steps.append(_step(random, f"s{index}", steps, is_scope))
    calls = [(step.name, "first") for step in steps]
    calls += [(random.choice(steps).name, "second")] * (random.random() < 0.4)
    turns = []
    for call in calls:
        if turns and parallel and random.random() < 0.6:
            turns[-1] += (call,)
        else:
            turns.append((call,))
    return Plan(
        is_scope=is_scope,
        parallel=parallel,
        atomic=not is_scope or random.random() < 0.75,
        deadline=random.choice((3.0, 60.0)) if random.random() < 0.15 else None,
        has_approver=random.random() < 0.3,
        steps=tuple(steps),
        turns=tuple(turns) if is_scope else (),
        replay=random.choice(("call ids", "replay", "neither")),
        retries=random.choice((0, 1, 2)),
        ending=random.choice(("return",) * 4 + ("raise", "raise", "abort", "commit", "suspend")),
        tools={tool.name: tool for step in steps for tool in (step, *step.alternatives)},
    )


def _step(random, name, earlier, is_scope):
    kind = random.choice(("automatic",) * 9 + ("mitigable", "irreversible", "read_only"))
    pivot = kind == "irreversible" or (kind == "automatic" and random.random() < 0.04)
    other_kinds = ("automatic", "irreversible") if pivot else ("automatic",)
    alternatives = []
    while kind != "read_only" and len(alternatives) < 2 and random.random() < 0.2:
        other = random.choice(other_kinds)
        alternatives.append(_tool(random, f"{name}-or{len(alternatives)}", name, other, other == "irreversible"))
    return _tool(
        random,
        name,
        name,
        kind,
        pivot,
        priority=random.choice((0, 0, 0, 1, 2)),
        depends_on=tuple(step.name for step in earlier if random.random() < 0.35),
        on_failure=random.choice(("compensate",) * 7 + ("skip", "ask", "hook")),
        defer=is_scope and kind != "read_only" and random.random() < 0.15,
        alternatives=tuple(alternatives),
    )


def _tool(random, name, slot, kind, pivot, **more):
    undoable = kind in ("automatic", "mitigable")
    harmless = undoable and random.random() < 0.2
    guarded = kind == "automatic" and not harmless and random.random() < 0.35
    return ToolPlan(
        name=name,
        slot=slot,
        kind=kind,
        pivot=pivot,
        action=_call(random, 0.5 if kind == "irreversible" else 0.15),
        undo=_call(random, 0.1) if undoable else None,
        harmless=harmless,
        guard=random.choice(("reread", "reread", "conditional")) if guarded else None,
        has_fee=undoable and random.random() < 0.12,
        window=20.0 if undoable and random.random() < 0.08 else None,
        own_key=random.random() < 0.15,
        snapshot=random.random() < 0.1,
        **more,
    )


def _call(random, approvals):
    return CallPlan(
        idempotent=random.choice((False,) * 6 + (True,) * 3 + (8.0,)),
        lookup=random.random() < 0.45,
        approval=random.choice(("option", "option", "hook", "policy")) if random.random() < approvals else None,
        check=random.random() < 0.1,
        retry=random.choice((1, 2, 3, 3)),
        settle=random.choice((2.0, 5.0, 5.0, 15.0)),
    )
