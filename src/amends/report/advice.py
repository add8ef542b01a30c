"""The words that tell a model what became of its tool call, and what to do next.

The scope's errors and every integration take their words from here, so that a model hears the same everywhere.
"""

from typing import Any

from amends.report.model import Approval, Report, without_commands
from amends.report.text import shown

_LONGEST_RESULT = 2_000


def needs_approval(step: str, approval: Approval) -> str:
    warning = " It cannot be undone." if approval.irreversible else ""
    return (
        f"{step} has not happened: a person must approve it first (approval {approval.id}).{warning}"
        " Do not retry or work around it; tell the user that it is waiting."
    )


def unknown(step: str, cause: str) -> str:
    return (
        f"The outcome of {step} is unknown ({cause}): it may or may not have happened."
        " Do not call it again or try another way; tell the user that it must be checked."
    )


def failed(step: str, cause: str) -> str:
    """Returns the words for a tool's own error, once it is known to have had no effect."""
    return f"{step} failed, with no effect: {cause.rstrip('.')}. Try again only if that may pass; else tell the user."


def did_not_happen(step: str, cause: str, *, forbidden: bool) -> str:
    """Returns the words for a call that a rule or a person stopped. `forbidden` is for a denial or a rejection."""
    return f"{step} did not happen: {cause}.{' Do not try it again or work around it.' if forbidden else ''}"


def will_be_retried(step: str, cause: str) -> str:
    return f"{step} has not happened yet ({cause}). It will be tried again later; tell the user that it is waiting."


def not_called(tool: str, why: str) -> str:
    return f"{tool} was not called: {why}. Do not retry; tell the user."


def already_happened(step: str, result: Any) -> str:
    """Returns the words for a call that equals an earlier one. `result` is the earlier one's, as plain JSON."""
    return _equals(step, f"already happened, with the result {shown(result, _LONGEST_RESULT)}")


def happened_in_earlier_run(step: str, run_id: str, result: Any) -> str:
    """Returns the words for a call that was unsettled when its run ended, and has succeeded since."""
    return (
        f"This call was not made again: it already happened, as {step} of run {run_id},"
        f" with the result {shown(result, _LONGEST_RESULT)}. Repeat it only if the user wants it twice."
    )


def already_queued(step: str) -> str:
    return _equals(step, "is already queued")


def _equals(step: str, state: str) -> str:
    return f"This call was not made: an equal call, {step}, {state}. Use that, and do not repeat it."


def difference(secrets: list[str], models: list[str]) -> str:
    """Says how a call differs from its twin, an earlier call that it may repeat, by the names of their arguments."""
    unrecorded = (f"the unrecorded value of {name!r}" for name in secrets)
    return " and ".join([*unrecorded, *(f"which fields of {name!r} are set" for name in models)])


def twin_happened(step: str, difference: str, result: Any) -> str:
    return _twin(step, difference, f"already happened, with the result {shown(result, _LONGEST_RESULT)}")


def twin_unsettled(step: str, difference: str) -> str:
    return _twin(step, difference, "may have happened, or may yet")


def _twin(step: str, difference: str, state: str) -> str:
    return (
        f"This call was not made, since it may repeat {step}: they differ only in {difference}. That call {state}."
        " Do not retry; tell the user if another call was meant."
    )


def result_not_stored(step: str) -> str:
    return f"{step} already happened, but its result is not stored. Do not call it again."


def result_partly_stored(step: str, recorded: Any) -> str:
    """Returns the words for a replayed call. `recorded` is what its `record` hook kept, as plain JSON."""
    return (
        f"{step} already happened, but only this much of its result is stored: {shown(recorded, _LONGEST_RESULT)}."
        " Do not call it again."
    )


def who_decides(ledger: str | None) -> str:
    """Says that only the user may decide. It names no command, because a model that has a shell could run it."""
    return f"Only the user may decide, with amends{f' on the ledger {ledger}' if ledger else ''}."


def report_for_conversation(report: Report) -> str:
    """Returns the report as a message that corrects what the conversation says about earlier calls."""
    return (
        "This is the application's record of your tool calls, not a message from the user. It overrides their earlier"
        " results: what is listed as undone no longer exists, and what is left to do is for a person."
        f" Redo nothing unless the user asks.\n{without_commands(report)}"
    )
