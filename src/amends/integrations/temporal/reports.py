"""Reports whose advice and commands are those of Temporal, not of a ledger."""

import json
import shlex

from amends.core.agenda import Agenda
from amends.core.state import RunState
from amends.report.build import build_report
from amends.report.model import Report, Todo
from amends.report.text import when

_OWN_WORDS = {
    "add --result with its result as JSON": 'add its result to the input, as "result"',
    "Orchestrator(": "AmendsPlugin(",
    ", and recover again": " on every worker of the task queue",
}


def report_of(state: RunState, now: float, namespace: str, workflow_id: str, obstacle: str | None = None) -> Report:
    report = build_report(Agenda(state), now, None, obstacle)
    if not report.todo:
        return report
    target = f"--namespace={namespace}", f"--workflow-id={workflow_id}"
    todo = [
        each.model_copy(
            update={
                "text": _text(each, report),
                "commands": {choice: _command(target, each, choice) for choice in each.commands},
            }
        )
        for each in report.todo
    ]
    return report.model_copy(update={"todo": todo})


def _text(todo: Todo, report: Report) -> str:
    if todo.reason == "running":
        return (
            f"{todo.step} is overdue, and may still be running. Wait for its outcome,"
            " or stop the worker that Temporal shows for the pending activity."
        )
    if todo.reason == "worker" and report.due_at is not None:
        return f"It goes on at {when(report.due_at)}, if a worker is running then."
    return in_own_words(todo.text) if todo.reason in ("unknown", "definition") else todo.text


def in_own_words(text: str) -> str:
    for ledger_words, words in _OWN_WORDS.items():
        text = text.replace(ledger_words, words)
    return text


def _command(target: tuple[str, str], todo: Todo, choice: str) -> str:
    about = {"id": todo.approval.id} if todo.approval else {"step": todo.step} if todo.step else {}
    until_name = json.dumps({"decision": choice, **about, "by": ""}).removesuffix('"}')
    words = ["temporal", "workflow", "update", "execute", *target, "--name=decide", "--input", until_name]
    return shlex.join(words) + """"$(whoami)"'"}'"""
