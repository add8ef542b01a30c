"""What it takes to give an orchestrator other runners, which decide how its calls are made and how its runs wait."""

from amends.core.rules import DEFAULT_TIMEOUT, Kind
from amends.definition.job import Caller, Job
from amends.definition.step_job import StepJob
from amends.engine.requests import Reply, Wait
from amends.runtime.live import LiveRun
from amends.runtime.orchestrator import Orchestrator
from amends.runtime.pool import Pool
from amends.runtime.runners import MakeRunners, Runner, standard_runners

__all__ = [
    "DEFAULT_TIMEOUT",
    "Caller",
    "Job",
    "Kind",
    "LiveRun",
    "Pool",
    "Reply",
    "Runner",
    "StepJob",
    "Wait",
    "standard_runners",
    "with_runners",
]


def with_runners(orchestrator: Orchestrator, make: MakeRunners) -> Orchestrator:
    """Gives an orchestrator that has run nothing yet the runners that `make` returns, and returns it."""
    orchestrator._host.use_runners(make)
    return orchestrator
