"""One client's runs, one after another: where each begins and ends, and which of them a call belongs to.

They are never atomic, so nothing but an undo turns one back.
"""

import asyncio
import json
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from amends import AmbiguousCall, InvalidInput, Orchestrator, Report, RunBusy, RunClosed, tool_call
from amends.adapters import plain
from amends.adapters.agents import advice, without_commands
from amends.integrations.mcp.open_scope import OpenScope

IDLE = 1800.0
_UNSETTLED = ("pending", "waiting", "running", "unknown")
_LONGEST_WAIT = 20.0  # seconds to wait for a run that a worker is moving
_POLL = 0.05
_BY = "the MCP client"


def client_call_id(meta: Mapping[str, Any] | None, nth: int = 1) -> AbstractContextManager[None]:
    """MCP has no call id, but a client may give one in `_meta`, with its turn if its ids repeat.

    `nth` numbers the calls of decorated tools within one request.
    """
    given, turn = (meta or {}).get("amends/call-id"), (meta or {}).get("amends/turn", 0)
    return tool_call(None) if given is None else tool_call(f"{nth}:{given}", turn=str(turn))


async def unfinished_runs(orchestrator: Orchestrator) -> list[Report]:
    """Call this before any worker starts, since a call that a worker settles is still news to its client."""
    return (await orchestrator.aruns(status=("running", "waiting", "compensating", "needs_attention")))[::-1]


class Session:
    """The runs of one client. `context` marks them in the ledger, and the session reads and undoes no others."""

    def __init__(self, orchestrator: Orchestrator, context: Any, idle: float, unfinished: Iterable[Report]) -> None:
        self._orchestrator, self._context, self._idle = orchestrator, context, idle
        self._current: OpenScope | None = None
        self._opened: dict[asyncio.Task[None], OpenScope] = {}
        self._lock = asyncio.Lock()  # a call that arrives during a commit or an undo goes to the next run
        self._unsettled: dict[str, tuple[str, str]] = {}  # calls left without an outcome: the run and step of each
        self._earlier: dict[str, None] = {}  # ids of the runs that the next report mentions
        for report in unfinished:
            if report.saga is None and report.context == context:
                self._remember(report)

    async def acquire(self, tool: str, arguments: dict[str, Any]) -> OpenScope:
        """Returns the scope in which to make that call. The caller must `release` it afterwards."""
        async with self._lock:
            await self._retire_if_over()
        if earlier := await self._rejoin(_identity(tool, plain(arguments))):
            return earlier
        async with self._lock:
            await self._retire_if_over()
            opened = self._current = self._current or self._open(None)
            await opened.acquire()
            return opened

    def release(self, opened: OpenScope) -> None:
        opened.release()
        if opened is not self._current:
            self._forget_settled(opened.scope.report)

    async def report(self, run_id: str | None) -> str:
        if run_id is not None:
            return self._describe(await self._own_report(run_id))
        opened = self._current
        if opened is None or opened.task.done():
            self._current = None
            return await self._with_earlier("No run is open. The next call with an effect begins one.")
        await opened.acquire()
        opened.release()
        return await self._with_earlier(self._describe(await self._orchestrator.areport(opened.scope.run_id)))

    async def commit(self) -> str:
        async with self._lock:
            report = await self._end()
        return await self._with_earlier(
            self._describe(report) if report else "No run is open, so nothing was committed."
        )

    async def undo(self, run_id: str | None, reason: str) -> tuple[bool, str]:
        """Returns whether everything was undone, and the report."""
        async with self._lock:
            opened = self._current
            if opened is not None and opened.open and run_id in (None, opened.scope.run_id):
                await opened.until_no_calls()
                await self._turn_back(opened.scope.run_id, reason)
                report = await self._end()
            elif run_id is not None:
                await self._turn_back(run_id, reason)
                report = await self._await_compensation(run_id)
            elif (report := await self._end()) and not report.reason:  # it had ended by itself, and stands
                self._earlier[report.run_id], report = None, None
        if report is None:
            return False, await self._with_earlier("Nothing was undone: no run is open. An earlier run needs its id.")
        self._earlier.pop(report.run_id, None)
        return report.status == "compensated", await self._with_earlier(self._describe(report))

    async def close(self) -> None:
        """Ends every open run as a commit would, so that its work stands."""
        for opened in self._opened.values():
            opened.close()
        if self._opened:
            await asyncio.wait(self._opened)

    def _open(self, run_id: str | None) -> OpenScope:
        scope = self._orchestrator.scope(run_id, atomic=False, context=self._context, independent=True)
        opened = OpenScope(self._orchestrator, scope, self._idle, self._remember if run_id is None else lambda _: None)
        self._opened[opened.task] = opened
        opened.task.add_done_callback(self._opened.pop)
        return opened

    async def _retire_if_over(self) -> None:
        """After a person's undo the model's picture of the world is wrong, so it must look before it goes on."""
        opened = self._current
        if opened is not None and not opened.open:
            await asyncio.wait([opened.task])
            if opened.began and (report := opened.scope.report).reason:
                what_next = "Tell the user; after amends_report you may go on."
                raise RunClosed(f"This call was not made. {self._describe(report)}\n{what_next}").stating_outcome()
            self._current = None

    async def _end(self) -> Report | None:
        opened, self._current = self._current, None
        if opened is None:
            return None
        opened.close()
        await asyncio.wait([opened.task])
        opened.check()
        report = opened.scope.report
        self._forget_settled(report)
        self._earlier.pop(report.run_id, None)
        return report

    def _remember(self, report: Report) -> None:
        self._earlier[report.run_id] = None
        for step in report.steps.values():
            if step.status in _UNSETTLED and step.compensability != "read_only":
                self._unsettled[_identity(step.tool, step.arguments)] = report.run_id, step.name

    def _forget_settled(self, report: Report) -> None:
        for step in report.steps.values():
            call = _identity(step.tool, step.arguments)
            if step.status not in _UNSETTLED and self._unsettled.get(call) == (report.run_id, step.name):
                del self._unsettled[call]

    async def _rejoin(self, call: str) -> OpenScope | None:
        """A call that an earlier run left without an outcome goes back to that run, which will not repeat it."""
        give_up_at = time.monotonic() + _LONGEST_WAIT
        while unsettled := self._unsettled.get(call):
            report = await self._orchestrator.areport(unsettled[0])
            step = report.steps[unsettled[1]]
            self._earlier[report.run_id] = None
            if step.status not in _UNSETTLED or report.status == "closed":
                self._unsettled.pop(call, None)
                if step.name in report.succeeded:
                    words = advice.happened_in_earlier_run(step.name, report.run_id, step.result)
                    raise AmbiguousCall(words, step.result)
                break
            opened = self._open(report.run_id)
            try:
                await opened.acquire()
                if opened.scope.report.steps[step.name].status in _UNSETTLED:
                    return opened
                opened.release()  # a worker settled it since we looked
            except RunBusy:
                if time.monotonic() >= give_up_at:
                    message = (
                        f"This call was not made: an equal one, {step.name}, is unsettled. {self._describe(report)}"
                    )
                    raise RunBusy(message).stating_outcome() from None
            finally:
                opened.close()
            await asyncio.sleep(_POLL)
        return None

    async def _own_report(self, run_id: str) -> Report:
        report = await self._orchestrator.areport(run_id.strip())
        if report.saga is not None or report.context != self._context:
            raise InvalidInput(f"run {run_id!r} belongs to another server or client")
        return report

    async def _turn_back(self, run_id: str, reason: str) -> None:
        report = await self._own_report(run_id)
        if report.reason is None:
            await self._orchestrator.aundo(report.run_id, by=_BY, note=reason)

    async def _await_compensation(self, run_id: str) -> Report:
        give_up_at = time.monotonic() + _LONGEST_WAIT
        while (report := await self._own_report(run_id)).status == "compensating" and time.monotonic() < give_up_at:
            await asyncio.sleep(_POLL)
        return report

    def _describe(self, report: Report) -> str:
        plain = without_commands(report)
        return f"{plain}\n{advice.who_decides(self._orchestrator.ledger.location)}" if report.todo else plain

    async def _with_earlier(self, text: str) -> str:
        earlier, self._earlier = list(self._earlier), {}
        reports = [await self._orchestrator.areport(run_id) for run_id in earlier[-5:]]
        more = [f"More earlier runs: {', '.join(earlier[:-5][-50:])}"] if earlier[:-5] else []
        return "\n\n".join([text, *(f"From earlier: {self._describe(report)}" for report in reports), *more])


def _identity(tool: str, arguments: dict[str, Any] | None) -> str:
    return json.dumps([tool, arguments], sort_keys=True)
