"""Serving a saga's calls in another process than the one that drives its run, with only data passing between them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import msgspec

from amends.adapters.journal import Journal
from amends.core import events as ev
from amends.core.scheduler import Scheduler
from amends.core.spec import StepSpec
from amends.core.state import RunState
from amends.core.status import due
from amends.define.compatibility import arguments_incompatibility, rules_incompatibility
from amends.define.saga import Saga
from amends.define.tool import Tool
from amends.engine.requests import Invoke, Reply
from amends.engine.run import Settings
from amends.execute.bindings import Bindings, LocalValues
from amends.execute.invocation import Invocation
from amends.execute.sources import Sources
from amends.execute.step_invocation import invocation_for
from amends.report.model import Report
from amends.report.subjects import subject_of
from amends.runtime.background import BackgroundCall
from amends.runtime.blocking import left_to_others_until, run_incompatibility
from amends.runtime.cache import BoundedCache
from amends.runtime.live import LiveRun
from amends.runtime.logs import get_logger
from amends.runtime.pool import Pool
from amends.runtime.registry import Registry, tightening_events
from amends.runtime.threads import call_awaiting
from amends.runtime.waiting import LoopWaiter

SMALLEST_ROOM = 1 << 10  # A run that has only this much room for a value keeps no tracebacks.
_MOST_REMEMBERED = 256  # A worker never hears that a run has finished.
_OBSERVERS = ("policy", "approver", "on_attention", "on_event")


class Admission(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A worker's settings, and what its definitions say of a run."""

    settings: Settings
    has_on_event: bool = False
    preconditions: list[ev.SpecTightened] = []  # Its definition has these, and the run as yet lacks them.
    incompatibility: str | None = None  # It says why the worker cannot advance the run.
    blocked_from: float | None = None  # From this time the incompatibility blocks the run. None means nothing is due.


class Work(msgspec.Struct, kw_only=True, omit_defaults=True):
    """An `Invoke`, with what a worker needs to serve it."""

    request: Invoke
    start: ev.Started  # It comes without its steps and its input.
    rules: StepSpec | None = None  # The run has these for the request's step.
    needs_memory: bool = False  # It needs a result that could not be stored, which only one process has.
    room: int  # The reply's values may take this many bytes.
    size: int  # The run's journal had this many bytes when the work was handed out.


class Answer(msgspec.Struct, kw_only=True, omit_defaults=True):
    """How a piece of work ended. Without a reply, no action or compensation was called."""

    reply: Reply | None = None
    note: Literal["forgotten", "oversize"] | None = None
    holder: str | None = None  # This other run holds the key that an `idempotency_key` hook gave.


class View:
    """Shows user code its run. Without a journal it serves only work that does not look at the run."""

    def __init__(self, journal: Journal | None, report: Callable[[RunState], Report]) -> None:
        self._journal, self._report = cast(Journal, journal), report

    def report(self) -> Report:
        return self._report(self._journal.state())

    def subject(self, request: Invoke) -> Any:
        if request.hook == "on_attention":
            return self.report()
        if request.hook == "approver":
            request = replace(request, subject=msgspec.convert(request.subject, ev.ApprovalRequested))
        return subject_of(self._journal.state(), request, self.report)

    def with_entries(self, request: Invoke) -> Invoke:
        """Replaces the positions that `on_event` is sent by the entries at those positions."""
        entries = self._journal.entries()
        return replace(request, subject=[entries[position] for position in request.subject])


class Worker:
    """Makes the calls that a run's driver hands out, with this process's definitions."""

    def __init__(self, registry: Registry, settings: Settings, observers: Mapping[str, Callable[[Any], Any]]) -> None:
        self._registry, self._settings, self._observers = registry, settings, observers
        self._pool = Pool()
        self._local_values = BoundedCache[tuple[str, float], LocalValues](_MOST_REMEMBERED)

    def admit(self, journal: Journal) -> Admission:
        registry, scheduler = self._registry, Scheduler(state := journal.state())
        admission = Admission(settings=self._settings, has_on_event="on_event" in self._observers)
        admission.incompatibility = run_incompatibility(registry, scheduler, time.time())
        if admission.incompatibility is None:
            events = tightening_events(state, state.steps.values(), state.at, registry.saga_of(state), LocalValues())
            admission.preconditions = cast("list[ev.SpecTightened]", events)
        elif (due_at := due(scheduler)) is not None:
            admission.blocked_from = max(due_at, left_to_others_until(registry, scheduler, self._settings.lease))
        return admission

    def refusal(self, run_id: str, work: Work) -> Answer | None:
        """Returns the answer to work that this worker cannot serve, though another admitted its run."""
        request, saga = work.request, self._saga(run_id, work)
        if request.hook in _OBSERVERS:
            return None if request.hook in self._observers else Answer()
        if saga is None or not self._fits(saga, work):
            return Answer()
        return (
            Answer(note="forgotten")
            if work.needs_memory and request.step not in self._local_values_of(work).results
            else None
        )

    def looks_at_run(self, run_id: str, work: Work) -> bool:
        """Tells whether the work needs a `View` with a journal."""
        request, saga = work.request, self._saga(run_id, work)
        if request.hook in _OBSERVERS or saga is None:
            return True
        return "report" in saga.tools[request.step].named_by_hooks | _tool(saga, request).named_by_hooks

    async def serve(self, run_id: str, work: Work, view: View, tell: Callable[[Answer], Awaitable[bool]]) -> Answer:
        """Does a piece of work, however long it takes. An overdue attempt is reported until `tell` returns True."""
        request, saga, local_values = work.request, self._saga(run_id, work), self._local_values_of(work)
        provide, context = self._registry.provide, work.start.context
        run = LiveRun(RunState(run_id, work.start), self._settings, time.time(), None, None)
        run.bindings = Bindings(run_id, saga, local_values, context, provide, self._observers, time.time)
        late: asyncio.Future[Reply] = asyncio.Future()
        request = view.with_entries(request) if request.hook == "on_event" else request
        invocation = invocation_for(
            run.bindings, replace(request, late=late.set_result if request.hook == "attempt" else None), view
        )
        began, reply = time.monotonic(), await self._call(run, invocation)
        if reply.ending == "overdue":
            while not late.done() and not await tell(Answer(reply=replace(reply, exception=None))):
                await asyncio.wait([late], timeout=1)
            reply = await late
        if request.hook == "attempt" and reply.ending == "unknown" and invocation.timeout is not None:
            reply.time_left = max(0.0, began + invocation.timeout - time.monotonic())
        if reply.exception is not None and request.hook in _OBSERVERS:
            get_logger(run_id=run_id).warning(f"{request.hook} raised", error=type(reply.exception).__name__)
        answer = _within_room(replace(reply, live=None, exception=None), work, run.bindings)
        if local_values.results or local_values.errors:
            self._local_values.pop((work.start.nonce, work.start.at), None)
            self._local_values[work.start.nonce, work.start.at] = local_values
        return answer

    async def _call(self, run: LiveRun, invocation: Invocation) -> Reply:
        loop = asyncio.get_running_loop()
        call = BackgroundCall(run, invocation, LoopWaiter(loop), commit=lambda run: None)
        call.start_on(loop, partial(invocation.run, partial(call_awaiting, self._pool)))
        return await call.within_timeout(partial(LoopWaiter, loop))

    def _saga(self, run_id: str, work: Work) -> Saga | None:
        return self._registry.saga_of(RunState(run_id, work.start))

    def _local_values_of(self, work: Work) -> LocalValues:
        """Returns a run's local values. Its start time tells it from a forgotten run with the same id and nonce."""
        return self._local_values.get((work.start.nonce, work.start.at)) or LocalValues(salt=work.start.nonce)

    def _fits(self, saga: Saga, work: Work) -> bool:
        request, recorded, today = work.request, work.rules, saga.rules.get(work.request.step)
        if recorded is None or today is None or rules_incompatibility(recorded, today):
            return False
        if recorded != today and recorded != recorded.tightened_by(today):
            return False
        if request.arguments is None or request.hook in ("arguments", "backoff"):
            return True
        declared, provide = saga.tools[request.step], self._registry.provide
        sources = Sources(declared, request.option, request.arguments, {}, provide, work.start.nonce)
        has_self = any(tool.owner is not None for tool in (declared, sources.tool))
        attempting = request.hook not in ("lookup", "on_failure")
        return not (
            (request.hook == "attempt" and arguments_incompatibility(sources.tool, request.arguments))
            or sources.incompatibility(request.kind, attempting=attempting, has_self=has_self)
        )


def _within_room(reply: Reply, work: Work, bindings: Bindings) -> Answer:
    """Returns a reply within the room that the run has for it. An effect stays a success, whatever is left out."""
    request, room = work.request, work.room
    if reply.error is not None and room == SMALLEST_ROOM:
        reply.error = ev.ErrorInfo(message=reply.error.message)
    if (size := len(msgspec.json.encode(reply.value))) > room:
        why = f"it is over the {room:,} bytes that this run has room for in its history"
        if request.hook not in ("attempt", "lookup"):
            refused = Reply("failed", error=ev.ErrorInfo(message=f"its answer is refused: {why}"))
            return Answer(reply=refused, note="oversize")
        if request.kind == "action" and bindings.saga is not None:
            bindings.local_values.results[request.step] = _tool(bindings.saga, request).result_codec.load(reply.value)
            reply.unstored = why
        reply.value, size = None, 0
    if reply.after is not None and size + len(msgspec.json.encode(reply.after)) > room:
        reply.after = {"error": "TooLarge"}  # No later reading equals this, so a person is asked before a restore.
    return Answer(reply=reply)


def _tool(saga: Saga, request: Invoke) -> Tool:
    return saga.tools[request.step].option(request.option)
