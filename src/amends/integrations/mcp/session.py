"""One client's runs, one after another: where each begins and ends, and which of them a call belongs to.

They are never atomic, so nothing but an undo turns one back.
"""

import asyncio
import json
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from amends import AmbiguousCall, InvalidInput, Orchestrator, Report, RunBusy, RunClosed, StepReport, tool_call
from amends.integrations.mcp.held import HeldScope
from amends.report.text import shown, without_commands

IDLE = 1800.0
_UNSETTLED = ("pending", "waiting", "running", "unknown")
_PATIENCE = 20.0  # seconds to wait for a run that a worker is moving
_POLL = 0.05
_BY = "the MCP client"


def identified(meta: Mapping[str, Any] | None, nth: int = 1) -> AbstractContextManager[None]:
    """MCP has no call id, but a client may give one in `_meta`. One request may call a decorated tool many times."""
    given = (meta or {}).get("amends/call-id")
    return tool_call(None if given is None else f"{nth}:{given}")


def who_decides(ledger: str | None) -> str:
    """A model is given no command, which it could run if it had a shell."""
    return f"Only the user may decide, with amends{f' on the ledger {ledger}' if ledger else ''}."


async def unfinished_runs(orchestrator: Orchestrator) -> list[Report]:
    """Read before any worker starts, since a call that it settles is still news to the client that made it."""
    return (await orchestrator.aruns(status=("running", "waiting", "compensating", "needs_attention")))[::-1]


class Session:
    """`context` marks its runs in the ledger, and it reads and undoes no others."""

    def __init__(self, orchestrator: Orchestrator, context: Any, idle: float, unfinished: Iterable[Report]) -> None:
        self._orchestrator, self._context, self._idle = orchestrator, context, idle
        self._current: HeldScope | None = None
        self._held: dict[asyncio.Task[None], HeldScope] = {}
        self._turn = asyncio.Lock()  # a call that arrives during a commit or an undo goes to the next run
        self._owed: dict[str, tuple[str, str]] = {}  # calls left without an outcome: the run and step of each
        self._earlier: dict[str, None] = {}  # ids of the runs that the next report mentions
        for report in unfinished:
            if report.saga is None and report.context == context:
                self._note(report)

    async def join(self, tool: str, arguments: dict[str, Any]) -> HeldScope:
        """The scope in which to make that call. The caller parts from it afterwards."""
        async with self._turn:
            await self._retire_if_over()
        if earlier := await self._rejoin(_identity(tool, arguments)):
            return earlier
        async with self._turn:
            await self._retire_if_over()
            held = self._current = self._current or self._hold(None)
            await held.join()
            return held

    def part(self, held: HeldScope) -> None:
        held.part()
        if held is not self._current:
            self._told(held.scope.report)

    async def report(self, run_id: str | None) -> str:
        if run_id is not None:
            return self._words(await self._own(run_id))
        held = self._current
        if held is None or held.task.done():
            self._current = None
            return await self._with_earlier("No run is open. The next call with an effect begins one.")
        await held.join()
        held.part()
        return await self._with_earlier(self._words(await self._orchestrator.areport(held.scope.run_id)))

    async def commit(self) -> str:
        async with self._turn:
            report = await self._end()
        return await self._with_earlier(self._words(report) if report else "No run is open, so nothing was committed.")

    async def undo(self, run_id: str | None, reason: str) -> tuple[bool, str]:
        """Whether everything was undone, and the report."""
        async with self._turn:
            held = self._current
            if held is not None and held.open and run_id in (None, held.scope.run_id):
                await held.until_quiet()
                await self._turn_back(held.scope.run_id, reason)
                report = await self._end()
            elif run_id is not None:
                await self._turn_back(run_id, reason)
                report = await self._once_moved(run_id)
            elif (report := await self._end()) and not report.reason:  # it had ended by itself, and stands
                self._earlier[report.run_id], report = None, None
        if report is None:
            return False, await self._with_earlier("Nothing was undone: no run is open. An earlier run needs its id.")
        self._earlier.pop(report.run_id, None)
        return report.status == "compensated", await self._with_earlier(self._words(report))

    async def close(self) -> None:
        """What was done stands."""
        for held in self._held.values():
            held.close()
        if self._held:
            await asyncio.wait(self._held)

    def _hold(self, run_id: str | None) -> HeldScope:
        scope = self._orchestrator.scope(run_id, atomic=False, context=self._context)
        held = HeldScope(self._orchestrator, scope, self._idle, self._note if run_id is None else lambda _: None)
        self._held[held.task] = held
        held.task.add_done_callback(self._held.pop)
        return held

    async def _retire_if_over(self) -> None:
        """After a person's undo the model's picture of the world is wrong, so it must look before it goes on."""
        held = self._current
        if held is not None and not held.open:
            await asyncio.wait([held.task])
            if held.began and (report := held.scope.report).reason:
                advice = "Tell the user; after amends_report you may go on."
                raise RunClosed(f"This call was not made. {self._words(report)}\n{advice}").stating_outcome()
            self._current = None

    async def _end(self) -> Report | None:
        held, self._current = self._current, None
        if held is None:
            return None
        held.close()
        await asyncio.wait([held.task])
        held.check()
        report = held.scope.report
        self._told(report)
        self._earlier.pop(report.run_id, None)
        return report

    def _note(self, report: Report) -> None:
        self._earlier[report.run_id] = None
        for step in report.steps.values():
            if step.status in _UNSETTLED and step.compensability != "read_only":
                self._owed[_identity(step.tool, step.arguments)] = report.run_id, step.name

    def _told(self, report: Report) -> None:
        for step in report.steps.values():
            call = _identity(step.tool, step.arguments)
            if step.status not in _UNSETTLED and self._owed.get(call) == (report.run_id, step.name):
                del self._owed[call]

    async def _rejoin(self, call: str) -> HeldScope | None:
        """A call that an earlier run left without an outcome goes back to that run, which will not repeat it."""
        give_up_at = time.monotonic() + _PATIENCE
        while owed := self._owed.get(call):
            report = await self._orchestrator.areport(owed[0])
            step = report.steps[owed[1]]
            self._earlier[report.run_id] = None
            if step.status not in _UNSETTLED or report.status == "closed":
                self._owed.pop(call, None)
                if step.name in report.succeeded:
                    raise _already_done(report, step)
                break
            held = self._hold(report.run_id)
            try:
                await held.join()
                if held.scope.report.steps[step.name].status in _UNSETTLED:
                    return held
                held.part()  # a worker settled it since we looked
            except RunBusy:
                if time.monotonic() >= give_up_at:
                    message = f"This call was not made: an equal one, {step.name}, is unsettled. {self._words(report)}"
                    raise RunBusy(message).stating_outcome() from None
            finally:
                held.close()
            await asyncio.sleep(_POLL)
        return None

    async def _own(self, run_id: str) -> Report:
        report = await self._orchestrator.areport(run_id.strip())
        if report.saga is not None or report.context != self._context:
            raise InvalidInput(f"run {run_id!r} belongs to another server or client")
        return report

    async def _turn_back(self, run_id: str, reason: str) -> None:
        report = await self._own(run_id)
        if report.reason is None:
            await self._orchestrator.aundo(report.run_id, by=_BY, note=reason)

    async def _once_moved(self, run_id: str) -> Report:
        give_up_at = time.monotonic() + _PATIENCE
        while (report := await self._own(run_id)).status == "compensating" and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL)
        return report

    def _words(self, report: Report) -> str:
        plain = without_commands(report)
        return f"{plain}\n{who_decides(self._orchestrator.ledger.location)}" if report.todo else plain

    async def _with_earlier(self, text: str) -> str:
        earlier, self._earlier = list(self._earlier), {}
        reports = [await self._orchestrator.areport(run_id) for run_id in earlier[-5:]]
        more = [f"More earlier runs: {', '.join(earlier[:-5][-50:])}"] if earlier[:-5] else []
        return "\n\n".join([text, *(f"From earlier: {self._words(report)}" for report in reports), *more])


def _identity(tool: str, arguments: dict[str, Any] | None) -> str:
    return json.dumps([tool, arguments], sort_keys=True)


def _already_done(report: Report, step: StepReport) -> AmbiguousCall:
    return AmbiguousCall(
        f"This call was not made again: it already happened, as {step.name} of run {report.run_id},"
        f" with the result {shown(step.result, 2_000)}. Repeat it only if the user wants it twice.",
        step.result,
    )
