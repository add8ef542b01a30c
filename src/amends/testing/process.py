"""An orchestrator whose calls meet a schedule's faults, and which can die as a process does."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, cast

from amends import Approval, Failed, Ledger, LedgerError, Orchestrator
from amends.adapters.runner import DEFAULT_TIMEOUT, Caller, Invocation, Reply, StepInvocation, with_runners
from amends.ledger.protocol import Rejected, Write
from amends.testing import schedule as faults
from amends.testing.case import Case
from amends.testing.runners import explorer_runners
from amends.testing.schedule import Schedule
from amends.testing.timeline import Timeline

LEASE = 30.0
MOST_TRIES = 200
_MAY_SAY_NO = ("check", "approval", "policy")  # These hooks may refuse a call by raising, which is not a problem.


class Crash(BaseException):
    """Unwinds a process that has died. Nothing that it does on the way reaches the ledger or calls a step."""


class _Connection:
    """One process's use of the ledger, which ends when that process dies."""

    identity = "0" * 32  # Every schedule gets the same keys and back-off, so that states compare and replays repeat.

    def __init__(self, ledger: Ledger, process: "Process") -> None:
        self._ledger, self._process = ledger, process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ledger, name)

    def write(self, writes: Sequence[Write], now: float) -> list[Rejected | None]:
        if not self._process.dead:
            return self._ledger.write(writes, now)
        if any(write.lease is not None for write in writes):
            raise LedgerError("this process has crashed")
        return [None] * len(writes)  # A release is dropped, since the orchestrator would retry one that failed.


class Process:
    """One life of an orchestrator. `errors` gets the last error of a step's own functions, by step, kind and hook."""

    dead = False
    endless: str | None = None  # It names a step that is tried without end.

    def __init__(
        self,
        case: Case,
        ledger: Ledger,
        timeline: Timeline,
        schedule: Schedule,
        approver: Callable[[Approval], bool | None],
        errors: dict[tuple[str, str, str], str],
    ) -> None:
        orchestrator = Orchestrator(
            cast(Ledger, _Connection(ledger, self)),
            sagas=[] if case.saga is None else [case.saga],
            tools=case.tools,
            provide=case.provide,
            policy=case.policy,
            approver=approver,
            auto_approve_cost=case.auto_approve_cost,
            lease=LEASE,
            clock=timeline,
        )
        self.timeline, self._schedule, self._errors = timeline, schedule, errors
        self._invocations = 0
        self._quiet = threading.Condition()
        self.orchestrator = with_runners(orchestrator, partial(explorer_runners, self))

    def check_alive(self) -> None:
        if self.dead:
            raise Crash

    def await_calls(self) -> None:
        """Waits for an agent's other calls, because they are real and a simulated crash does not stop them."""
        with self._quiet:
            self._quiet.wait_for(lambda: not self._invocations)

    async def perform(self, invocation: Invocation, caller: Caller) -> Reply:
        request = invocation.request
        struck = False

        async def call(function: Callable[[], Any], is_async: bool) -> Any:
            nonlocal struck
            self.check_alive()
            if not (
                isinstance(invocation, StepInvocation)
                and request.hook == "attempt"
                and _is_the_call(invocation, function)
            ):
                return await caller(function, is_async)
            if request.attempt > MOST_TRIES:
                self.endless = request.step
                self._die()
            what = self._schedule.reach(request.step, invocation.tool.name, request.kind, pivot=invocation.tool.pivot)
            if what is None:
                return await caller(function, is_async)
            struck = True
            return await self._strike(what, invocation, caller, function, is_async)

        with self._quiet:
            self._invocations += 1
        try:
            reply = await invocation.run(call)
        finally:
            with self._quiet:
                self._invocations -= 1
                self._quiet.notify_all()
        if request.hook not in _MAY_SAY_NO:
            where = (request.step, request.kind, request.hook)
            self._errors.pop(where, None)
            is_own = not struck and isinstance(reply.exception, Exception | None)
            if reply.error and is_own and reply.ending != "conflict":
                self._errors[where] = reply.error.traceback or reply.error.message
        return reply

    async def _strike(
        self, what: str, invocation: StepInvocation, caller: Caller, function: Callable[[], Any], is_async: bool
    ) -> NoReturn:
        """Injects a fault. It raises where the function would, so that `classify` and `fails_on` see the error."""
        if what == faults.REFUSAL:
            raise Failed("the service refused (injected)")
        if what == faults.LATE:
            rules = invocation.call.rules()  # With no `settle` given, its margin counts from the attempt's deadline.
            waited = rules.timeout or (DEFAULT_TIMEOUT if rules.lands_until_deadline else 0.0)
            await caller(partial(self.timeline.time_out, function, waited, rules.settle), False)
            raise TimeoutError("no reply came in time (injected)")
        if what in (faults.LOST_REPLY, faults.CRASH_AFTER):
            with suppress(Exception):
                await caller(function, is_async)
        if what in (faults.CRASH_BEFORE, faults.CRASH_AFTER):
            self._die()
        raise ConnectionResetError("the connection broke (injected)")

    def _die(self) -> NoReturn:
        self.dead = True
        raise Crash


def _is_the_call(invocation: StepInvocation, function: Callable[[], Any]) -> bool:
    """Tells an attempt's action or compensation from the hooks and `provide` functions that it also calls."""
    return getattr(partial(function).func, "__self__", None) is invocation.call.function
