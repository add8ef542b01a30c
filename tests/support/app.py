"""An orchestrator seen through one runner, so that one test serves both sync and async."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from amends import Orchestrator, Report, Saga, Scope, StepReport, tool_call
from support.world import World

RUN = "trip-1"
RUNNERS = ("sync", "async")
LISTS = ("succeeded", "compensated", "corrected", "failed", "unresolved")

sync_only = pytest.mark.parametrize("runner", ["sync"], indirect=True)
async_only = pytest.mark.parametrize("runner", ["async"], indirect=True)


class App:
    """Has the orchestrator's methods, or their async twins, and short forms for the run RUN."""

    def __init__(self, orchestrator: Orchestrator, runner: str, world: World) -> None:
        self.orchestrator = orchestrator
        self._asynchronous = runner == "async"
        self._world = world
        self._await: Callable[[Any], Any] = asyncio.run

    def __getattr__(self, method: str) -> Any:
        if not self._asynchronous:
            return getattr(self.orchestrator, method)
        twin = getattr(self.orchestrator, f"a{method}")
        return lambda *args, **kwargs: asyncio.run(twin(*args, **kwargs))

    def close(self) -> None:
        self.orchestrator.close()

    def play(self, saga: Saga, input: Any = None, **options: Any) -> Report:
        return self.run(saga, input, **{"run_id": RUN, "check": False, **options})

    @contextlib.contextmanager
    def scope(self, run_id: str | None = RUN, **options: Any) -> Iterator[Scope]:
        """`with` or `async with` a scope. Call its tools through `call`."""
        scope = self.orchestrator.scope(run_id, **options)
        if not self._asynchronous:
            with scope as entered:
                yield entered
            return
        with asyncio.Runner() as loop:
            entered = loop.run(scope.__aenter__())
            self._await = loop.run
            try:
                yield entered
            except BaseException as error:
                if not loop.run(scope.__aexit__(type(error), error, error.__traceback__)):
                    raise
            else:
                loop.run(scope.__aexit__(None, None, None))
            finally:
                self._await = asyncio.run

    def call(self, tool: Any, *args: Any, call_id: str | None = None, **kwargs: Any) -> Any:
        """Call a tool. In an async scope a sync one goes to a thread, as it does in agent frameworks."""

        def tagged() -> Any:
            return tool_call(call_id) if call_id else contextlib.nullcontext()

        def call() -> Any:
            with tagged():
                return tool(*args, **kwargs)

        async def acall() -> Any:
            with tagged():
                return await tool(*args, **kwargs)

        if inspect.iscoroutinefunction(tool):
            return self._await(acall())
        return self._await(asyncio.to_thread(call)) if self._await is not asyncio.run else call()

    def attempt(self, tool: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a tool as a framework does: its error becomes its answer."""
        try:
            return self.call(tool, *args, **kwargs)
        except Exception as error:
            return error

    def step(self, name: str) -> StepReport:
        return self.report(RUN).steps[name]

    def decide(self, step: str, decision: str, **options: Any) -> None:
        self.resolve(RUN, step, decision, by="ops", **options)

    def grant(self) -> None:
        """Approve the one pending approval."""
        (approval,) = self.approvals(RUN)
        self.approve(approval.id, by="ops")

    def choices(self) -> dict[str, set[str]]:
        """The decisions that the report offers, by step."""
        return {todo.step: set(todo.commands) for todo in self.report(RUN).todo}

    def outcomes(self) -> list[str]:
        """What the audit log says of each attempt, such as "flight action succeeded"."""
        entries = [entry for entry in self.history(RUN) if entry.type == "outcome"]
        return [f"{entry.step} {entry.kind} {entry.event.outcome}" for entry in entries]

    def expect(self, status: str, effects: str, **lists: str) -> Report:
        """Check that the world, the state, the report and the audit log all tell this story."""
        __tracebackhide__ = True
        report = self.orchestrator.report(RUN)
        assert (report.status, self._world.effects) == (status, effects), str(report)
        for name, steps in lists.items():
            assert sorted(getattr(report, name)) == sorted(steps.split()), f"{name}: {report}"

        listed = [step for name in LISTS for step in getattr(report, name)]
        assert len(listed) == len(set(listed)), "a step is in two lists"
        if status in ("completed", "compensated"):
            assert not report.unresolved
            assert not report.todo
        if status == "needs_attention":
            assert any(todo.commands for todo in report.todo), "the report names no way out"

        self.orchestrator.verify(RUN)
        intents = [entry.key for entry in self.orchestrator.history(RUN) if entry.type == "intent"]
        for key in (keys := self._world.keys()):
            assert keys.count(key) <= intents.count(key), "a call was made without an intent"
        return report
