"""The application's side: running the saga, being the scope's agent, and recovering, under either runner."""

import asyncio
from contextlib import nullcontext
from functools import partial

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
from simulation.plans import CORRECTED, account_of
from simulation.process import is_ours
from simulation.threads import Event, run_blocking

RUN = "run"
_MOST_FAILURES = 8  # a service may replay its refusal of a custom key for ever


class AgentGaveUp(Exception):
    pass


class Caller:
    """One use of an orchestrator, on a thread of its own or in a task. `role` names the method that it runs."""

    def __init__(self, process, role):
        self.process, self.role = process, role
        self._schedule = schedule = process.schedule
        self._plan = plan = schedule.plan
        self.is_sync = plan.agent_is_sync if plan.is_scope and role == "call" else schedule.random.random() < 0.5
        schedule.callers.append(self)
        if self.is_sync:
            thread = process.start_thread(lambda: run_blocking(self._live()))
            self.interrupt = partial(thread.interrupt, KeyboardInterrupt())
        else:
            task = process.loop.create_task(self._live())
            task.add_done_callback(self._leave)  # it may be cancelled before it begins
            self.interrupt = task.cancel

    def __str__(self):
        return f"{self.process}'s {'sync' if self.is_sync else 'async'} {self.role}"

    async def _live(self):
        """Any error but these fails the schedule."""
        try:
            await getattr(self, self.role)()
        except SagaFailed as failure:
            self._schedule.returned(failure.report)
        except (RunBusy, RunClosed, AgentGaveUp, Paused, KeyboardInterrupt) as error:
            self._schedule.note("{} gets {}", self, type(error).__name__)
        except Exception as error:
            if not (isinstance(error, LedgerError) and is_ours(error)):
                self._schedule.engine_raised(error)
        finally:
            self._leave()

    def _leave(self, task=None):
        if self in self._schedule.callers:
            self._schedule.callers.remove(self)

    async def _use(self, method, *args, **options):
        orchestrator = self.process.orchestrator
        if self.is_sync:
            return getattr(orchestrator, method)(*args, **options)
        return await getattr(orchestrator, f"a{method}")(*args, **options)

    async def recover(self):
        for report in await self._use("recover"):
            self._schedule.returned(report)

    async def work(self):
        """A worker that is soon told to stop, often in the middle of something."""
        stop = Event() if self.is_sync else asyncio.Event()
        self.process.loop.call_later(self._schedule.random.uniform(0, 1.5), stop.set)
        await self._use("work", stop)

    async def call(self):
        plan = self._plan
        if not plan.is_scope:
            order = {"account": account_of("first"), "order": "first"}
            self._schedule.returned(await self._use("run", self.process.application.saga, order, run_id=RUN))
            return
        replay = True if plan.replay == "replay" else None
        scope = self.process.orchestrator.scope(RUN, atomic=plan.atomic, replay=replay, deadline=plan.deadline)
        if self.is_sync:
            with scope:
                await self._agent(scope)
        else:
            async with scope:
                await self._agent(scope)
        self._schedule.returned(scope.report)

    async def _agent(self, scope):
        """Each entry goes through its turns from the top, as a resumed framework does."""
        schedule, plan = self._schedule, self._plan
        schedule.entries += 1
        for turn in plan.turns:
            if schedule.entries > 1 and schedule.weather.strikes("change of mind"):
                continue
            if not all(await self._together(scope, [partial(self._use_tool, *call) for call in turn])):
                return
        if plan.ending == "raise":
            raise AgentGaveUp
        if plan.ending in ("abort", "commit") or (plan.ending == "suspend" and schedule.entries == 1):
            getattr(scope, plan.ending)()

    async def _together(self, scope, calls):
        if len(calls) == 1:
            return [await calls[0]()]
        if not self.is_sync:
            return await asyncio.gather(*(call() for call in calls))
        answers, errors = [], []

        def make(call):
            try:
                answers.append(run_blocking(call()))
            except Exception as error:
                errors.append(error)

        for thread in [self.process.start_thread(partial(scope.bind(make), call)) for call in calls]:
            thread.join()
        if errors:
            raise errors[0]
        return answers

    async def _use_tool(self, name, order):
        """Asks again after any error, as a model may whatever it is told. False if the agent must stop and wait."""
        schedule, plan = self._schedule, self._plan
        tool = plan.tools[name]
        if plan.replay == "neither" and (name, order + CORRECTED) in schedule.corrected:
            order += CORRECTED  # a model that is not being replayed remembers its mistake
        # A failure that goes to a person is theirs to repeat: both doing so would ask for the effect twice.
        for attempt in range(1 + plan.retries * tool.is_the_agents_to_repeat):
            if plan.replay == "neither" and schedule.failures[name, order] >= _MOST_FAILURES:
                break
            call_id = f"{name}/{order}/{attempt}" if plan.replay == "call ids" else None
            try:
                if plan.proposes and call_id:
                    with tool_call(call_id, proposal=True):
                        await self._call_tool(name, order)
                with tool_call(call_id) if call_id else nullcontext():
                    result = await self._call_tool(name, order)
            except AmbiguousCall:
                return True
            except (ApprovalRequired, Paused):
                return False
            except (Failed, Transient, OutcomeUnknown, KeyReused, ConnectionResetError, TimeoutError) as error:
                schedule.note("the agent gets {} from {}", type(error).__name__, name)
                schedule.failures[name, order] += isinstance(error, Failed)
                if isinstance(error, Failed) and (name, order) in schedule.world.mistakes:
                    schedule.corrected.add((name, order + CORRECTED))
                    return await self._use_tool(name, order + CORRECTED)
            else:
                if not (tool.defer or tool.kind == "read_only"):
                    schedule.checker.answered(name, order, result)
                return True
        return True

    async def _call_tool(self, name, order):
        answer = self.process.application.tools[name](account_of(order), order)
        return answer if self.is_sync else await answer
