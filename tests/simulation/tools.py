"""A plan as an application would declare it, with functions that reach the world over a faulty network."""

import asyncio
from functools import lru_cache

from amends import Compensation, Conflict, Failed, Paused, Saga, Transient, compensable, current
from simulation import weather
from simulation.plans import TIMEOUT, draw_plan
from simulation.world import Request

here = asyncio.get_running_loop  # the process that is running this code


class Application:
    def __init__(self, plan):
        self.plan = plan
        self.tools = {step.name: _declare(step) for step in plan.steps}
        self.options = {"on_attention": _on_attention}
        if plan.is_scope:
            self.options["tools"] = list(self.tools.values())
        else:
            self.saga = Saga("plan", parallel=plan.parallel, deadline=plan.deadline)
            for name, tool in self.tools.items():
                self.saga = self.saga.step(name, tool)
            self.options["sagas"] = [self.saga]
        if plan.has_approver:
            self.options["approver"] = _approver
        if any(call and call.approval == "policy" for tool in plan.tools.values() for call in (tool.action, tool.undo)):
            self.options["policy"] = _policy


@lru_cache(maxsize=4)
def application(seed, most_steps):
    return Application(draw_plan(seed, most_steps))


def _declare(tool):
    async def act(order: str):
        return await _call(tool, "action", order)

    async def key(order):
        return f"{tool.name}/{order}"

    options = _call_options(tool, "action")
    if tool.undo:
        options["correct" if tool.kind == "mitigable" else "compensate"] = _compensation(tool)
    else:
        options["compensability"] = tool.kind
    return compensable(
        name=tool.name,
        pivot=tool.pivot,
        priority=tool.priority,
        depends_on=tool.depends_on,
        on_failure=_on_failure if tool.on_failure == "hook" else tool.on_failure,
        on_unknown="compensate" if tool.harmless else "ask",
        alternatives=[_declare(other) for other in tool.alternatives],
        idempotency_key=key if tool.own_key else None,
        snapshot=_snapshot if tool.snapshot else None,
        external_id=_document if tool.guard == "shared" else None,
        defer=tool.defer,
        **options,
    )(act)


def _compensation(tool):
    async def undo(order, result):
        await _call(tool, "compensation", order, result["id"])

    async def restore(order, result, snapshot):
        return await _call(tool, "compensation", order, result["id"], snapshot or {"id": None})

    async def undo_whatever_stands(order):
        await _call(tool, "compensation", order)

    return Compensation(
        undo_whatever_stands if tool.harmless else restore if tool.guard == "shared" else undo,
        window=tool.window,
        cost=_fee if tool.has_fee else None,
        **({"reread": _reread, "version": "version"} if tool.guard else {}),
        **_call_options(tool, "compensation"),
    )


def _call_options(tool, kind):
    call = tool.call(kind)

    async def lookup():
        schedule = await _hook()
        found = schedule.world.look_up(tool, kind, current().key)
        schedule.note(f"{here()} looks up the {kind} of {current().step}: {found}")
        await _hook()
        return found

    return {
        "timeout": TIMEOUT,
        "retry": call.retry,
        "settle": call.settle,
        "idempotent": call.idempotent,
        "lookup": lookup if call.lookup else None,
        "approval": _wants_approval if call.approval == "hook" else call.approval == "option",
        "check": _check if call.check else None,
    }


async def _call(tool, kind, order, target=None, restores=None):
    process, call = here(), current()
    schedule = process.schedule
    if process.dead:
        raise ConnectionResetError
    request = Request(tool, order, kind, call.step, call.key, process, call.forced, target, restores)
    schedule.note(f"call: {request}")
    schedule.checker.called(request)
    schedule.world.requests.append(request)
    try:
        return await _exchange(schedule, request)
    finally:
        request.running = False


async def _exchange(schedule, request):
    random, process = schedule.random, request.process
    fault = schedule.weather.strikes(*weather.CALL, *weather.PROCESS)
    if fault in weather.PROCESS:
        schedule.timeline.after(random.uniform(0, 0.1), process.suffer, fault)
    if fault == "stall":  # the process stops between its last look at the lease and sending the request
        schedule.timeline.after(0.001, process.suffer, "stall")
    like_a_thread = fault in ("slow thread", "stall") or (fault is not None and random.random() < 0.5)
    delay = random.uniform(0.01, 0.05)
    try:
        if fault == "slow thread":
            await _sleep(TIMEOUT + random.uniform(-1, 12), like_a_thread)
        if fault in ("slow thread", "stall"):
            fault = random.choice((None, None, "refusal", "lost reply", "late landing", "lost request"))
        await _sleep(delay, like_a_thread)
        _raise_if_never_sent(fault, random)
        if process.dead:
            raise ConnectionResetError
    except BaseException:
        request.may_land = False
        raise
    if request.tool.kind == "read_only":
        request.may_land = False
        return "read"
    # Whatever is sent lands within `settle`, as the tool declares.
    is_late = fault == "late landing" or (fault is not None and random.random() < 0.3)
    delay = random.uniform(0, 0.95) * request.tool.call(request.kind).settle if is_late else delay
    schedule.send(request, delay)
    if fault != "late landing":
        await _sleep(delay + (TIMEOUT + 1 if fault == "hang" else 0.01), like_a_thread)
    if fault in ("late landing", "lost reply"):
        raise ConnectionResetError("no reply")
    if request.answer == "conflict":
        raise Conflict("412")
    return request.answer


def _raise_if_never_sent(fault, random):
    if fault == "refusal":
        raise Failed("refused")
    if fault == "transient":
        raise Transient("busy", retry_after=random.choice((None, None, 40)))
    if fault == "pause":
        raise Paused
    if fault == "lost request":
        raise ConnectionResetError("no reply")


async def _sleep(seconds, like_a_thread):
    """A thread cannot be cancelled."""
    until = here().now() + seconds
    while here().now() < until:
        try:
            await asyncio.sleep(until - here().now())
        except asyncio.CancelledError:
            if not like_a_thread:
                raise


async def _hook():
    process = here()
    schedule = process.schedule
    fault = None if process.dead else schedule.weather.strikes(*weather.HOOK)
    await asyncio.sleep(schedule.random.uniform(0, 1.5 * TIMEOUT if fault == "slow hook" else 0.02))
    if fault == "hook error" and schedule.random.random() < 0.5:
        schedule.hooks_down_until = process.now() + 20  # longer than a lookup's retries
    if fault == "hook error" or process.dead or process.now() < schedule.hooks_down_until:
        raise ConnectionResetError("no answer")
    return schedule


async def _reread(result):
    schedule = await _hook()
    effect = next((effect for effect in schedule.world.effects if effect.id == result["id"]), None)
    if effect is None:
        return None
    schedule.checker.reread(here(), effect)
    found = schedule.world.target_of(effect)
    schedule.maybe_edit()
    return found


async def _fee():
    schedule, step = await _hook(), current().step
    schedule.world.fees[step] += 5 if schedule.weather.strikes("fee rise") else 0
    schedule.checker.quoted(here(), step, schedule.world.fees[step])
    return schedule.world.fees[step]


async def _check():
    return not (await _hook()).weather.strikes("failed check")


async def _snapshot():
    return (await _hook()).world.document


async def _document():
    return "document"


async def _wants_approval():
    await _hook()
    return True


async def _on_failure():
    return (await _hook()).random.choice(("compensate", "skip", "ask"))


async def _policy(proposal):
    schedule = here().schedule
    if schedule.plan.tools[proposal.tool].call(proposal.kind).approval == "policy":
        return "deny" if schedule.weather.strikes("denial") else "ask"
    return None


async def _approver(approval):
    schedule = await _hook()
    if schedule.random.random() < 0.3:
        return None
    return schedule.people.would_grant(approval)


async def _on_attention(report):
    if not here().dead:
        here().schedule.people.told_of.update(todo.step for todo in report.todo)
