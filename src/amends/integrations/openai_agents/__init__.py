"""The OpenAI Agents SDK: give an agent `protect(tools)`, and run it with this `Runner`."""

from amends.extras import needs_extra
from amends.integrations.bridge.calls import notice
from amends.report.model import Report

with needs_extra("openai-agents"):
    from agents import TResponseInputItem

from amends.integrations.openai_agents.runner import Runner
from amends.integrations.openai_agents.tools import protect

__all__ = ["Runner", "protect", "report_message"]


def report_message(report: Report) -> TResponseInputItem:
    """Add it to the input or session after a run has turned back, or the model believes its bookings stand."""
    return {"role": "user", "content": notice(report)}
