"""`Scope`: a run whose steps are whichever tools get called inside it."""

import asyncio
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial, wraps
from types import FrameType, TracebackType
from typing import Any, Protocol, Self, TypeVar, cast

from amends.core import events as ev
from amends.core.matching import ScopeEntry
from amends.core.scheduler import Scheduler
from amends.core.state import RunState
from amends.core.status import FINAL, status
from amends.define.context import CallHandler, Current, call_handler
from amends.define.frames import holding_generator
from amends.define.frameworks import is_pause
from amends.define.function import is_async
from amends.define.options import Duration, of_type, seconds
from amends.define.tool import Tool
from amends.engine.scope import begin, come_back, leave, refusals
from amends.errors import AmendsError, NestedCall, RunClosed, RunMismatch
from amends.execute.error_info import storable
from amends.execute.redaction import redact
from amends.ledger.protocol import Stored
from amends.report.model import Approval, Entry, Report
from amends.runtime.blocking import claim, entry_incompatibility
from amends.runtime.committer import CommitRequest
from amends.runtime.driver import Driver
from amends.runtime.live import AlreadyStarted, LiveRun
from amends.runtime.manager import INTERRUPTS, RunManager
from amends.runtime.sagas import abandon, check_same_kind, failure, read_existing, run_id_or_new, store_context
from amends.runtime.scope_calls import ScopeCalls
from amends.runtime.threads import run_sync, running_loop

F = TypeVar("F", bound=Callable[..., Any])


def check_not_nested(what: str, independent: bool, entering: "Scope | None" = None) -> None:
    """Refuses to begin a run inside a step or an open scope, because undoing the outer run would not undo it."""
    if of_type(what, "independent", independent, bool) or (here := call_handler.get()) is None:
        return
    scope = getattr(here, "scope", here)  # An integration may stand between a tool and its scope.
    if isinstance(here, Current) and here._in_step:
        outer = f"{here.step or 'a hook'} of run {here.run_id!r}"
    elif isinstance(scope, Scope) and not scope._entry.over and not scope._is_same_run(entering):
        outer = f"the open scope of run {scope.run_id!r}"
    else:
        return
    raise NestedCall(
        f"{what} was refused inside {outer}: it would commit alone, and would not be undone with that run."
        " Make its calls steps of that run, or pass independent=True if it is to stand whatever happens there."
    )


class ScopeOwner(Protocol):
    """What an integration asks of the orchestrator that made a scope."""

    @property
    def has_policy(self) -> bool: ...

    def history(self, run_id: str) -> list[Entry]: ...

    def approvals(self, run_id: str | None = None) -> list[Approval]: ...

    def approve(self, id: str, *, by: str, note: str = "") -> Report: ...

    def reject(self, id: str, *, by: str, note: str = "") -> Report: ...


class Scope:
    """A run whose steps are tool calls. `Orchestrator.scope` makes it. Enter it once, with `with` or `async with`."""

    def __init__(
        self,
        orchestrator: ScopeOwner,
        manager: RunManager,
        run_id: str | None,
        atomic: bool,
        replay: bool | None,
        context: Any,
        deadline: Duration | None,
        independent: bool = False,
    ) -> None:
        self.orchestrator = orchestrator
        self._manager = manager
        self.run_id = run_id_or_new(run_id, manager.clock.now())
        self._atomic = of_type("scope", "atomic", atomic, bool)
        self._replay = None if replay is None else of_type("scope", "replay", replay, bool)
        self._context = store_context(context)
        self._deadline = None if deadline is None else seconds("scope", "deadline", deadline)
        self._independent = of_type("scope", "independent", independent, bool)
        self._run: LiveRun | None = None
        self._entry = ScopeEntry(1, self._replay)
        self._calls = ScopeCalls(manager.registry, self._entry)
        self._aborted = False
        self._suspensions: set[Hashable] = set()
        self._in_generator = False

    @property
    def report(self) -> Report:
        """The report of the run so far or, once the scope has been left, of its result."""
        return self._live.report()

    def abort(self, reason: str = "aborted") -> None:
        """Takes no more calls, and turns the run back on the way out without raising."""
        state = self._check_inside().state
        if state.phase != "open" and not state.stopped:
            raise RunClosed(f"run {self.run_id!r} has already ended; use undo to turn it back")
        self._declare(lambda state, now: [ev.TurnedBack(at=now, reason=storable(str(reason), 2_000))])
        self._aborted = True

    def commit(self) -> None:
        """Accepts the failures so far, so that they no longer turn the run back."""
        self._declare(lambda state, now: [ev.FailuresAccepted(at=now)])

    def refuse(self, call_id: str, reason: str) -> None:
        """Fails the paused or unmade call with that id, because the framework will not make it."""
        self._declare(partial(refusals, call_id=storable(str(call_id), 255), reason=storable(str(reason), 2_000)))

    def suspend(self, cause: Hashable = None) -> None:
        """Makes the run wait, on the way out, to be entered again under the same id."""
        self._check_inside()
        self._suspensions.add(cause)

    def resume(self, cause: Hashable = None) -> None:
        """Takes back the `suspend` that gave this cause, if there was one."""
        self._suspensions.discard(cause)

    def bind(self, fn: F) -> F:
        """Returns `fn`, made to run in this scope on whichever thread or task calls it. Inside a step, it stays there.

        A generator that `fn` returns runs in this scope too, and so do the threads and tasks that it starts.
        """
        bound_in = call_handler.get()

        def here() -> CallHandler:
            steps = (each for each in (call_handler.get(), bound_in) if isinstance(each, Current))
            return next((step for step in steps if step.run_id == self.run_id), self)

        def bound(*args: Any, **kwargs: Any) -> Any:
            return call_handler.run(here(), partial(fn, *args, **kwargs))

        async def abound(*args: Any, **kwargs: Any) -> Any:
            return await bound(*args, **kwargs)

        return cast(F, wraps(fn)(abound if is_async(fn) else bound))

    def redact(self, text: str) -> str:
        """Removes from error text the secrets of this scope's calls, and each URL's password and query values."""
        return redact(text, self._live.bindings.local_values.all_secrets())

    def __enter__(self) -> Self:
        try:
            run_sync(self._enter(self._manager.sync, holding_generator(sys._getframe())))
        except KeyboardInterrupt as interrupt:
            if self._run is not None:  # It was entered, and Python will not call `__exit__`.
                self.__exit__(KeyboardInterrupt, interrupt, None)
            self._entry.over = True
            raise
        return self

    async def __aenter__(self) -> Self:
        await self._enter(self._manager.aio, holding_generator(sys._getframe()))
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> bool | None:
        try:
            return run_sync(self._exit(self._manager.sync, error))
        except KeyboardInterrupt as interrupt:
            if not self._live.driven:  # It came before anything would release the run.
                with suppress(RuntimeError):  # The context may have been left already.
                    self._leave_context()
                self._entry.over = True
                run_sync(self._exit(self._manager.sync, interrupt))
            raise

    async def __aexit__(self, kind: type | None, error: BaseException | None, tb: TracebackType | None) -> bool | None:
        return await self._exit(self._manager.aio, error)

    def call(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run_sync(self._calls.make(self._manager.sync, self._live, tool, args, kwargs))()

    async def acall(self, tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, loop = self._live, asyncio.get_running_loop()
        run.callers.append(loop)
        try:
            return (await self._calls.make(self._manager.aio, run, tool, args, kwargs))()
        finally:
            run.callers.remove(loop)

    @property
    def _live(self) -> LiveRun:
        if self._run is None:
            raise AmendsError(f"the scope of run {self.run_id!r} has not been entered")
        return self._run

    def _check_inside(self) -> LiveRun:
        run = self._live
        if self._entry.over:
            raise RunClosed(f"the scope of run {self.run_id!r} has ended")
        return run

    def _is_same_run(self, other: "Scope | None") -> bool:
        """Tells whether `other` enters this same run. That is not nesting, and the run's lease decides on it."""
        if other is None or other.run_id != self.run_id:
            return False
        ours, theirs = self._manager.ledger, other._manager.ledger
        return ours is theirs or (ours.location is not None and ours.location == theirs.location)

    def _declare(self, events: Callable[[RunState, float], list[ev.Event]]) -> None:
        run, driver = self._check_inside(), self._manager.sync
        with run.lock:
            run.check()
            if run.state.phase == "open":
                for event in events(run.state, self._manager.clock.now()):
                    run.emit(event, fact=True)
        if running_loop() is None:
            run_sync(driver.drive(run, run.commit()))
        else:
            driver.committer.submit(CommitRequest(run))

    async def _enter(self, driver: Driver, generator: FrameType | None) -> None:
        if self._run is not None:
            raise AmendsError(f"this scope was already entered; call scope({self.run_id!r}) again to go on")
        check_not_nested("a scope", self._independent, self)
        manager, now = self._manager, self._manager.clock.now()
        deadline = None if self._deadline is None else now + self._deadline
        run: LiveRun | None = None
        try:
            if self.run_id in manager.recent:
                run = await driver.runner.blocking(self._take_recent, partial(abandon, manager))
            is_new = run is None
            if run is None:
                start = {"at": now, "atomic": self._atomic, "context": self._context, "deadline": deadline}
                run = manager.create(self.run_id, None, True, **start)
                try:
                    await driver.drive(run, begin(run))
                except AlreadyStarted:
                    await manager.release(driver, run)
                    run, is_new = await driver.runner.blocking(self._take_stored, partial(abandon, manager)), False
            if not is_new:
                run.loop = running_loop()
                if not run.released:
                    await driver.drive(run, come_back(run, manager.dead_workers(run), deadline))
            self._leave_context, self._in_generator = call_handler.enter(self, generator), generator is not None
            self._run, self._entry.number = run, run.state.scope.entry + (run.state.phase != "open")
        except BaseException:
            if run is not None and not run.driven:
                await manager.release(driver, run)
            raise

    def _take_recent(self) -> LiveRun | None:
        self._manager.check_open()
        if (kept := self._manager.recent.take(self.run_id)) is None:
            return None
        stored, scheduler = kept
        check_same_kind(scheduler.state, None, self._context)
        return self._take(stored, scheduler)

    def _take_stored(self) -> LiveRun:
        stored, state = read_existing(self._manager, self.run_id, None, self._context)
        return self._take(stored, Scheduler(state))

    def _take(self, stored: Stored, scheduler: Scheduler) -> LiveRun:
        manager, registry, state = self._manager, self._manager.registry, scheduler.state
        if state.start.atomic != self._atomic:
            raise RunMismatch(f"run {self.run_id!r} began with atomic={state.start.atomic}; enter it the same way")
        local_values = registry.local_values_of(state)
        if status(scheduler) in FINAL:  # A final run can only replay its calls, which needs no lease.
            return manager.open(state, stored, None, None, local_values)
        if incompatibility := entry_incompatibility(registry, state, local_values):
            raise RunMismatch(f"run {self.run_id!r} cannot be entered: {incompatibility}")
        run = claim(manager, stored, state)
        run.reuse(scheduler)
        registry.note_checked(state, local_values)
        return run

    async def _exit(self, driver: Driver, error: BaseException | None) -> bool | None:
        manager, run = self._manager, self._live
        if not self._entry.over:
            self._leave_context()
        with run.lock:
            self._entry.over = True
        if run.driven:  # The orchestrator was closed, and has released it.
            if error is None:
                run.check()
            return None
        # A coroutine that is closed cannot await, and an interpreter that is exiting can start no thread.
        closed = isinstance(error, GeneratorExit) and self._in_generator and not sys.is_finalizing()
        if error is not None and (closed or isinstance(error, INTERRUPTS)):
            await driver.runner.shielded(manager.turn_back(driver, run, error))
            return None
        if error is not None and not isinstance(error, Exception):
            await manager.release(driver, run)
            return None
        self._entry.suspended = bool(self._suspensions) or (error is not None and is_pause(error))
        reason = None if error is None else storable(self.redact(f"{type(error).__name__} was raised: {error}"), 300)
        report = await manager.run_owned(driver, run, leave(run, self._entry, reason), caller=True)
        if report.status == "waiting":
            manager.recent.keep(run)
        if error is not None:
            if self._aborted and isinstance(error, RunClosed):
                return True
            vars(error).setdefault("__notes__", []).append(str(report))  # `add_note` fails on a frozen dataclass.
        elif not self._aborted and report.status != "completed" and (report.reason or report.status != "waiting"):
            raise failure(report, run)
        return None
