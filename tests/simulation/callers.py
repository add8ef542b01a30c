"""The application's side: running the saga, being the scope's agent, and recovering."""

import asyncio
from contextlib import nullcontext

from amends import (
    AmbiguousCall,
    ApprovalRequired,
    Failed,
    KeyReused,
    LedgerError,
    OutcomeUnknown,
    Paused,
    RunBusy,
    RunClosed,
    SagaFailed,
    Transient,
    tool_call,
)
from simulation.process import is_ours

RUN = "run"


class AgentGaveUp(Exception):
    pass


async def call(process):
    schedule = process.schedule
    await _enduring(process, _agent(process) if schedule.plan.is_scope else _run(process))


async def recover(process):
    async def recover():
        for report in await process.orchestrator.arecover():
            process.schedule.checker.returned(report)

    await _enduring(process, recover())


async def work(process):
    """A worker that is soon told to stop, often in the middle of something."""
    stop = asyncio.Event()
    process.call_later(process.schedule.random.uniform(0, 1.5), stop.set)
    await _enduring(process, process.orchestrator.awork(stop))


async def _enduring(process, work):
    """Any error but these fails the schedule."""
    try:
        await work
    except SagaFailed as failure:
        process.schedule.checker.returned(failure.report)
    except (RunBusy, RunClosed, AgentGaveUp, Paused) as error:
        process.schedule.note(f"{process} gets {type(error).__name__}")
    except LedgerError as error:
        if not is_ours(error):
            raise


async def _run(process):
    schedule = process.schedule
    report = await process.orchestrator.arun(schedule.application.saga, {"order": "first"}, run_id=RUN)
    schedule.checker.returned(report)


async def _agent(process):
    """Each entry goes through its turns from the top, as a resumed framework does."""
    schedule = process.schedule
    plan = schedule.plan
    replay = True if plan.replay == "replay" else None
    async with process.orchestrator.scope(RUN, atomic=plan.atomic, replay=replay, deadline=plan.deadline) as scope:
        schedule.entries += 1
        for turn in plan.turns:
            if schedule.entries > 1 and schedule.weather.strikes("change of mind"):
                continue
            calls = [_use_tool(schedule, name, order) for name, order in turn]
            if not all(await asyncio.gather(*calls) if len(calls) > 1 else [await calls[0]]):
                break
        else:
            if plan.ending == "raise":
                raise AgentGaveUp
            if plan.ending in ("abort", "commit") or (plan.ending == "suspend" and schedule.entries == 1):
                getattr(scope, plan.ending)()
    schedule.checker.returned(scope.report)


async def _use_tool(schedule, name, order):
    """Asks again after any error, as a model may whatever it is told. False if the agent must stop and wait."""
    plan = schedule.plan
    tool = plan.tools[name]
    # A failure that goes to a person is theirs to repeat: both doing so would ask for the effect twice.
    for attempt in range(1 + plan.retries * (tool.on_failure in ("compensate", "skip"))):
        call_id = f"{name}/{order}/{attempt}" if plan.replay == "call ids" else None
        try:
            if plan.proposes and call_id:
                with tool_call(call_id, proposal=True):
                    await schedule.application.tools[name](order)
            with tool_call(call_id) if call_id else nullcontext():
                result = await schedule.application.tools[name](order)
        except AmbiguousCall:
            return True
        except (ApprovalRequired, Paused):
            return False
        except (Failed, Transient, OutcomeUnknown, KeyReused, ConnectionResetError, TimeoutError) as error:
            schedule.note(f"the agent gets {type(error).__name__} from {name}")
        else:
            if not (tool.defer or tool.kind == "read_only"):
                schedule.checker.answered(name, order, result)
            return True
    return True
