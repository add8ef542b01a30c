"""The OpenAI Agents SDK: give an agent `protect(tools)`, and run it with this `Runner`."""

from amends import Report
from amends.adapters import needs_extra
from amends.adapters.agents import advice

with needs_extra("openai-agents"):
    from agents import TResponseInputItem

from amends.integrations.openai_agents.runner import Runner
from amends.integrations.openai_agents.tools import protect

__all__ = ["Runner", "protect", "report_message"]


def report_message(report: Report) -> TResponseInputItem:
    """Add this to the input or session after a run has turned back, or the model believes that its bookings stand."""
    return {"role": "user", "content": advice.report_for_conversation(report)}
