"""The hooks of a step and of an orchestrator. Each is a coroutine that also serves as a sync function."""

from amends import Transient, current
from simulation import weather
from simulation.network import here, sleep
from simulation.plans import TIMEOUT


async def _ask():
    """Waits for a service to answer a hook, or raises."""
    schedule = here().schedule
    fault = schedule.weather.strikes(*weather.HOOK)
    await sleep(schedule.random.uniform(0, 1.5 * TIMEOUT if fault == "slow hook" else 0.02))
    if fault == "hook error" and schedule.random.random() < 0.5:
        schedule.hooks_down_until = schedule.now() + 20  # longer than a lookup's retries
    if fault == "hook error" or schedule.now() < schedule.hooks_down_until:
        raise ConnectionResetError("no answer")
    return schedule


def lookup(tool, kind):
    async def lookup():
        schedule = await _ask()
        found = schedule.world.look_up(tool, kind, current().key)
        schedule.note("{} looks up the {} of {}: {}", here(), kind, current().step, found)
        await _ask()
        return found

    return lookup


def check(call):
    async def check():
        schedule = await _ask()
        if schedule.hiccups(current().step, call):
            raise Transient("ask again")
        return not schedule.weather.strikes("failed check")

    return check


def snapshot(tool):
    async def snapshot(account):
        began = here().schedule.now()
        schedule = await _ask()
        document = schedule.world.document_of(tool, account)
        found = document.versioned if tool.guard == "shared" else {"id": document.author}
        schedule.note("{} reads the document of {}: {}", here(), current().step, found)
        if tool.is_guarded_by_snapshot:
            for effect in schedule.world.effects:
                if effect.step == current().step and effect.tool is tool:
                    schedule.checker.reread(here(), effect, began)
            schedule.maybe_edit()
        return found

    return snapshot


async def reread(result):
    began = here().schedule.now()
    schedule = await _ask()
    effect = next((effect for effect in schedule.world.effects if effect.id == result["id"]), None)
    if effect is None:
        return None
    schedule.checker.reread(here(), effect, began)
    found = effect.target_now
    schedule.maybe_edit()
    return found


async def fee():
    schedule, step = await _ask(), current().step
    schedule.world.fees[step] += 5 if schedule.weather.strikes("fee rise") else 0
    schedule.checker.quoted(here(), step, schedule.world.fees[step])
    return schedule.world.fees[step]


async def external_id():
    return "shared"


async def target():
    return "document"


async def wants_approval():
    await _ask()
    return True


async def on_failure():
    return (await _ask()).random.choice(("compensate", "skip", "ask"))


async def policy(proposal):
    schedule = here().schedule
    call = schedule.plan.tools[proposal.tool].call(proposal.kind)
    if schedule.hiccups(proposal.step, call):
        raise Transient("ask again")
    if call.approval == "policy":
        return "deny" if schedule.weather.strikes("denial") else "ask"
    return None


async def approver(approval):
    schedule = await _ask()
    if schedule.random.random() < 0.3:
        return None
    return schedule.people.would_grant(approval)


async def on_attention(report):
    here().schedule.people.told_of.update(todo.step or todo.reason for todo in report.todo)
