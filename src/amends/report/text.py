"""Reports in words, for a person or a model. Whatever came from a tool or a model is shown as one line of text."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from amends.report.model import Approval, Report, StepReport, Todo

_HEADLINES = {
    "running": "is running",
    "waiting": "is waiting",
    "compensating": "is compensating: it is turning back",
    "needs_attention": "needs attention",
    "completed": "completed",
    "compensated": "was compensated: it turned back, and nothing is outstanding",
    "closed": "is closed: a person chose to leave something as it is",
}
_OWED = {
    None: "still stands",
    "pending": "still stands, and waits its turn to be undone",
    "waiting": "still stands; undoing it waits for an approval or a later try",
    "running": "is being undone",
    "succeeded": "was undone, but may have taken effect twice",
    "failed": "still stands",
    "unknown": "may or may not have been undone",
    "conflict": "still stands",
    "left": "may or may not have been undone, and was left so",
}
_MOST_LINES = 50
_LONGEST_ARGUMENT = 500  # characters of one text in an approval
_MOST_ITEMS = 100  # of one list of plain values there


def printable(text: str) -> str:
    """Spells out escape codes, line breaks and other invisible characters."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def shown(value: Any, most: int | None = 120) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return printable(text if most is None or len(text) <= most else f"{text[:most]}...")


def _abridged(value: Any) -> str:
    """JSON with every field, at any depth. Each long value is cut by itself, so that none pushes another out."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_abridged(name)}: {_abridged(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        most = len(value) if any(isinstance(each, dict | list) for each in value) else _MOST_ITEMS
        rest = [f"and {len(value) - most:,} more"] if len(value) > most else []
        return "[" + ", ".join([*map(_abridged, value[:most]), *rest]) + "]"
    if isinstance(value, str) and len(value) > _LONGEST_ARGUMENT:
        return f"{_abridged(value[:_LONGEST_ARGUMENT])} and {len(value) - _LONGEST_ARGUMENT:,} more characters"
    return json.dumps(value, ensure_ascii=False)


def approval_text(approval: Approval) -> str:
    what = approval.step if approval.kind == "action" else f"undoing {approval.step}"
    warning = "This cannot be undone. " if approval.irreversible else ""
    arguments = f" with {printable(_abridged(approval.arguments))}" if approval.arguments else ""
    fee = f", at an estimated cost of {approval.cost}" if approval.cost else ""
    return f"{warning}Approve or reject {printable(what)}{arguments}{fee}, by {when(approval.expires_at)}."


def todo_text(todo: Todo) -> str:
    return "\n".join([printable(todo.text), *(f"  {command}" for command in todo.commands.values())])


def report_text(report: Report) -> str:
    lines = [f"Run {printable(report.run_id)} {_HEADLINES[report.status]}."]
    if report.reason:
        lines.append(f"Why: {printable(report.reason).rstrip('.')}.")
    listed = {*report.succeeded, *report.compensated, *report.corrected, *report.failed, *report.unresolved}
    steps = report.steps
    sections = {
        "Stands": [name for name in report.succeeded if steps[name].compensability != "read_only"],
        "Read, with no effect": [name for name in report.succeeded if steps[name].compensability == "read_only"],
        "Undone": report.compensated,
        "Incidents (could not be undone, so corrected)": report.corrected,
        "Failed, with no effect": report.failed,
        "Unresolved": report.unresolved,
        "Not done": [name for name in steps if name not in listed],
    }
    for heading, names in sections.items():
        if names:
            lines.append(f"{heading}:")
            for name in names[:_MOST_LINES]:
                lines += _step_lines(steps[name], unresolved=heading == "Unresolved")
            if len(names) > _MOST_LINES:
                lines.append(f"  and {len(names) - _MOST_LINES:,} more")
    if report.todo:
        lines.append("To do:")
        lines += ("  - " + todo_text(todo).replace("\n", "\n    ") for todo in report.todo[:_MOST_LINES])
        if len(report.todo) > _MOST_LINES:
            lines.append(f"  and {len(report.todo) - _MOST_LINES:,} more")
    return "\n".join(lines)


def without_commands(report: Report) -> str:
    """For a model, which could run the commands if it has a shell."""
    todo = [each.model_copy(update={"commands": {}}) for each in report.todo]
    return report_text(report.model_copy(update={"todo": todo}))


def _step_lines(step: StepReport, unresolved: bool) -> Iterator[str]:
    notes = []
    if step.status in ("unknown", "running") and step.compensation != "succeeded":
        notes.append("may or may not have happened" if step.status == "unknown" else "is running")
    elif unresolved:
        notes.append(_OWED[step.compensation])
    elif step.compensation == "left":
        notes.append("left by choice")
    elif step.status in ("pending", "waiting"):
        notes.append(step.status)
    elif step.status == "succeeded" and step.compensation is None and step.result is not None and not step.external_id:
        notes.append(shown(step.result))
    if step.message:
        notes.append(" ".join(step.message[:300].split()))
    if step.made_good_by:
        notes.append(f"made good by {step.made_good_by}")
    if step.unstored:
        notes.append(f"its result is not stored ({step.unstored})")
    if step.cost:
        notes.append(f"estimated cost {step.cost}")
    if step.approver:
        notes.append("approved inline" if step.approver == "approver" else f"approved by {step.approver}")
    name = f"{step.name} ({step.external_id})" if step.external_id else step.name
    yield printable(f"  - {name}: {'; '.join(notes)}" if notes else f"  - {name}")
    for change in step.diff or () if unresolved else ():
        yield f"      {printable(change.field)}: was {shown(change.expected)}, is now {shown(change.found)}"
