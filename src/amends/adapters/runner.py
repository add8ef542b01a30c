"""What it takes to give an orchestrator other runners, which decide how its calls are made and how its runs wait."""

from amends.core.spec import DEFAULT_TIMEOUT, Kind
from amends.engine.requests import Reply, Wait
from amends.execute.invocation import Caller, Invocation
from amends.execute.step_invocation import StepInvocation
from amends.runtime.live import LiveRun
from amends.runtime.orchestrator import Orchestrator
from amends.runtime.pool import Pool
from amends.runtime.runners import MakeRunners, Runner, standard_runners

__all__ = [
    "DEFAULT_TIMEOUT",
    "Caller",
    "Invocation",
    "Kind",
    "LiveRun",
    "Pool",
    "Reply",
    "Runner",
    "StepInvocation",
    "Wait",
    "standard_runners",
    "with_runners",
]


def with_runners(orchestrator: Orchestrator, make: MakeRunners) -> Orchestrator:
    """Gives an orchestrator that has run nothing yet the runners that `make` returns, and returns it."""
    orchestrator._manager.use_runners(make)
    return orchestrator
