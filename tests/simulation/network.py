"""The way from a step's function to its service and back, with the faults on it."""

import asyncio

from amends import Conflict, Failed, Paused, Transient, current
from simulation import threads, weather
from simulation.plans import CORRECTED
from simulation.timeline import Timeline
from simulation.world import Request


def here():
    """The process that is running this code."""
    return Timeline.current.process


async def sleep(seconds, *, stubborn=False):
    """A stubborn async function ignores its cancellation."""
    loop = asyncio._get_running_loop()
    if loop is None:
        threads.sleep(seconds)
        return
    until = loop.time() + seconds
    while loop.time() < until:
        try:
            await asyncio.sleep(until - loop.time())
        except asyncio.CancelledError:
            if not stubborn or Timeline.current.over:
                raise


async def call(tool, kind, order, target=None, restores=None):
    process, now = here(), current()
    schedule, settle = process.schedule, process.application.settle_of(tool.call(kind))
    deadline = now.deadline.timestamp()
    request = Request(tool, order, kind, now.step, now.key, process, deadline, settle, now.forced, target, restores)
    schedule.note("call: {}", request)
    schedule.checker.called(request)
    schedule.world.requests.append(request)
    try:
        return await _exchange(schedule, request)
    finally:
        request.end(schedule.now())


async def _exchange(schedule, request):
    random, process, call = schedule.random, request.process, request.tool.call(request.kind)
    fault = schedule.weather.strikes(*weather.CALL, *weather.PROCESS)
    if fault in weather.PROCESS:
        schedule.timeline.after(random.uniform(0, 0.1), process.suffer, fault)
    if fault == "stall":  # the process stops between its last look at the lease and sending the request
        schedule.timeline.after(0.001, process.suffer, "stall")
    stubborn = fault in ("slow thread", "stall") or (fault is not None and random.random() < 0.3)
    if fault == "slow thread":
        await sleep(call.time_allowed + random.uniform(-1, 12), stubborn=True)
    if fault in ("slow thread", "stall"):
        fault = random.choice((None, None, "refusal", "lost reply", "late landing", "lost request"))
    await sleep(random.uniform(0.01, 0.05), stubborn=stubborn)
    if fault == "refusal" and call.replays_errors:
        request.is_refused = True
    else:
        _raise_if_never_sent(fault, random)
    if request.tool.kind == "read_only":
        if not schedule.plan.is_scope and schedule.hiccups(request.step, call):
            raise random.choice((TimeoutError, ConnectionResetError))("no reply")
        return "read"
    if _is_mistaken(schedule, request):
        raise Failed("those arguments are wrong")
    delay = _time_to_land(schedule, request, fault)
    schedule.send(request, delay)
    if fault != "late landing":
        await sleep(delay + (call.time_allowed + 1 if fault == "hang" else 0.01), stubborn=stubborn)
    if fault == "lost reply" and random.random() < 0.5:  # an error that says nothing of the connection
        raise RuntimeError("the reply could not be read")
    if fault in ("late landing", "lost reply") or request.may_land:
        raise ConnectionResetError("no reply")
    if request.answer == "conflict":
        raise Conflict("412")
    if request.answer == "refused":
        raise Failed("refused")
    return request.answer


def _time_to_land(schedule, request, fault):
    """A slow service takes anything up to the timeout. After a fault a request takes as long as its tool allows."""
    random, now = schedule.random, schedule.now()
    longest = 0.95 * (request.lands_by(now) - now)
    if fault == "late landing" or (fault is not None and random.random() < 0.3):
        return longest * max(random.random(), random.random())
    if request.tool.is_slow:
        return random.random() * min(longest, 0.8 * request.tool.call(request.kind).time_allowed)
    return random.uniform(0.01, 0.05)


def _is_mistaken(schedule, request):
    """Whether a model gave arguments that the service will never take, and that the model can correct."""
    world, call = schedule.world, (request.tool.name, request.order)
    if request.kind != "action" or call in world.mistakes:
        return request.kind == "action"
    can_correct = schedule.plan.is_scope and request.tool.is_the_agents_to_repeat and not request.tool.defer
    is_new = not any(each is not request and (each.tool.name, each.order) == call for each in world.requests)
    if can_correct and is_new and CORRECTED not in request.order and schedule.weather.strikes("mistake"):
        world.mistakes.add(call)
    return call in world.mistakes


def _raise_if_never_sent(fault, random):
    if fault == "refusal":
        raise Failed("refused")
    if fault == "transient":
        raise Transient("busy", retry_after=random.choice((None, None, 40)))
    if fault == "pause":
        raise Paused
    if fault == "lost request":
        raise ConnectionResetError("no reply")
