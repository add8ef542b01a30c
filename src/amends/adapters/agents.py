"""What an integration with an agent framework imports."""

from amends.adapters.approvals import Answer, Approvals, record_answers, withdraw
from amends.adapters.calls import ModelCall, active_scope, error_words, suspend
from amends.adapters.identity import CallId, digest
from amends.adapters.protecting import Decorate, OptionsByName, protect_each
from amends.report import advice
from amends.report.model import without_commands

__all__ = [
    "Answer",
    "Approvals",
    "CallId",
    "Decorate",
    "ModelCall",
    "OptionsByName",
    "active_scope",
    "advice",
    "digest",
    "error_words",
    "protect_each",
    "record_answers",
    "suspend",
    "withdraw",
    "without_commands",
]
