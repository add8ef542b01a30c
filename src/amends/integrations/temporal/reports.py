"""Reports whose advice and commands are those of Temporal, not of a ledger."""

import json
import shlex

from amends import Report, Todo
from amends.adapters.driver import RunState, Scheduler, build_report, when

_OWN_WORDS = {
    "add --result with its result as JSON": 'add its result to the input, as "result"',
    "with --result": 'with "result"',
    "Orchestrator(": "AmendsPlugin(",
    ", and recover again": " on every worker of the task queue",
}


def report_of(
    state: RunState, now: float, namespace: str, workflow_id: str, incompatibility: str | None = None
) -> Report:
    report, target = build_report(Scheduler(state), now, None, incompatibility), (namespace, workflow_id)
    for position, todo in enumerate(report.todo):
        commands = {choice: _command(*target, todo, choice) for choice in todo.commands}
        report.todo[position] = todo.model_copy(update={"text": _text(todo, report), "commands": commands})
    return report


def _text(todo: Todo, report: Report) -> str:
    if todo.reason == "running":
        return (
            f"{todo.step} is overdue, and may still be running. Wait for its outcome,"
            " or stop the worker that Temporal shows for the pending activity."
        )
    if todo.reason == "worker" and report.due_at is not None:
        return f"It goes on at {when(report.due_at)}, if a worker is running then."
    return todo.text if todo.approval else in_own_words(todo.text)


def in_own_words(text: str) -> str:
    for ledger_words, words in _OWN_WORDS.items():
        text = text.replace(ledger_words, words)
    return text


def _command(namespace: str, workflow_id: str, todo: Todo, choice: str) -> str:
    about = {"id": todo.approval.id} if todo.approval else {"step": todo.step} if todo.step else {}
    until_name = json.dumps({"decision": choice, **about, "by": ""}).removesuffix('"}')
    target = f"--namespace={namespace}", f"--workflow-id={workflow_id}"
    words = ["temporal", "workflow", "update", "execute", *target, "--name=decide", "--input", until_name]
    return shlex.join(words) + """"$(whoami)"'"}'"""
