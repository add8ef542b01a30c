"""What an integration may import besides the public names. Nothing here imports a framework."""

from amends.adapters.approvals import Answer, Approvals, record_answers, withdraw
from amends.adapters.calls import ModelCall, active_scope, error_words, suspend
from amends.adapters.identity import CallId, digest
from amends.adapters.internals import private_names
from amends.adapters.protecting import Decorate, OptionsByName, protect_each
from amends.core.values import plain
from amends.definition.context import place
from amends.definition.frameworks import function_of
from amends.definition.function import signature
from amends.definition.options import Duration, seconds, suggestion
from amends.definition.tool import Tool, tool_of
from amends.extras import needs_extra
from amends.report import advice
from amends.report.text import printable, without_commands
from amends.runtime.threads import running_loop

__all__ = [
    "Answer",
    "Approvals",
    "CallId",
    "Decorate",
    "Duration",
    "ModelCall",
    "OptionsByName",
    "Tool",
    "active_scope",
    "advice",
    "digest",
    "error_words",
    "function_of",
    "needs_extra",
    "place",
    "plain",
    "printable",
    "private_names",
    "protect_each",
    "record_answers",
    "running_loop",
    "seconds",
    "signature",
    "suggestion",
    "suspend",
    "tool_of",
    "withdraw",
    "without_commands",
]
