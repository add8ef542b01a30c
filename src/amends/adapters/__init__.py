"""What the integrations, `testing`, the command line and the console may import besides the public names.

This module has what they share, and each module beside it serves one kind of caller. Nothing here imports a framework.
"""

from amends.adapters.internals import private_names
from amends.core.status import FINAL, UNFINISHED
from amends.core.values import plain
from amends.define.context import Current, call_handler
from amends.define.frameworks import function_of
from amends.define.function import signature
from amends.define.options import Amount, Duration, seconds, suggestion
from amends.define.tool import Tool, tool_of
from amends.extras import needs_extra
from amends.report.text import printable, when
from amends.runtime.threads import running_loop
from amends.runtime.tracing import AttemptSpan, RunSpan

__all__ = [
    "FINAL",
    "UNFINISHED",
    "Amount",
    "AttemptSpan",
    "Current",
    "Duration",
    "RunSpan",
    "Tool",
    "call_handler",
    "function_of",
    "needs_extra",
    "plain",
    "printable",
    "private_names",
    "running_loop",
    "seconds",
    "signature",
    "suggestion",
    "tool_of",
    "when",
]
