"""The tools with which a model sees, commits and undoes its run, and the words for its errors. None can approve."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from mcp.server.extension import ToolBinding
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from amends import AmendsError, ApprovalRequired, Failed, LedgerError, RunBusy, RunClosed, Scope, Transient
from amends.adapters.agents import advice, error_words
from amends.integrations.mcp.session import Session

T = TypeVar("T")
NAMES = ("amends_report", "amends_commit", "amends_undo")


def control_tools(session: Callable[[], Session]) -> list[ToolBinding]:
    async def amends_report(run_id: str | None = None) -> str:
        """Says what the calls of the open run really did: what stands, failed, is unknown or waits for a person.

        Give run_id only to see an earlier run."""
        return await _answer(session().report(run_id or None))

    async def amends_commit() -> str:
        """Keeps what the open run did, and ends it. Call it when a task is done, so that a later undo spares it."""
        return await _answer(session().commit())

    async def amends_undo(reason: str = "", run_id: str | None = None) -> str:
        """Undoes every call of the open run, latest first, and ends it. amends_report lists those calls.

        Call it when a task cannot be finished, or the user takes it back. Give run_id only to undo an earlier run."""
        complete, report = await _answer(session().undo(run_id or None, reason))
        if not complete:
            raise ToolError(report)
        return report

    hints = (
        (amends_report, ToolAnnotations(read_only_hint=True)),
        (amends_commit, ToolAnnotations(destructive_hint=False)),
        (amends_undo, ToolAnnotations(destructive_hint=True)),
    )
    return [ToolBinding(fn, kwargs={"annotations": hint, "structured_output": False}) for fn, hint in hints]


async def _answer(work: Awaitable[T]) -> T:
    try:
        return await work
    except AmendsError as error:
        raise ToolError(str(error)) from error


def explain(tool: str, error: Exception, ledger: str | None, scope: Scope | None = None) -> str:
    """Returns words for any error, including those that would stop an agent, since a server cannot stop its client."""
    if isinstance(error, ApprovalRequired):
        return f"{error} {advice.who_decides(ledger)} Once they have approved it, make the same call again."
    if isinstance(error, LedgerError | RunClosed | RunBusy) and not error.states_outcome:
        return advice.unknown(tool, str(error))  # these can come after the call was sent
    if isinstance(error, AmendsError) and not isinstance(error, Failed | Transient):
        return str(error)
    return error_words(tool, error, scope)
