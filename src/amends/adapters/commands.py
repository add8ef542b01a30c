"""What the command line imports to open a ledger and to show its runs."""

from amends.core.decisions import run_of_approval
from amends.core.events import Decision
from amends.define.options import is_plain_text
from amends.ledger.location import is_postgres, open_ledger, without_passwords
from amends.report.diagram import run_diagram, saga_diagram
from amends.report.text import shown
from amends.report.todo import command, describe_worker

__all__ = [
    "Decision",
    "command",
    "describe_worker",
    "is_plain_text",
    "is_postgres",
    "open_ledger",
    "run_diagram",
    "run_of_approval",
    "saga_diagram",
    "shown",
    "without_passwords",
]
