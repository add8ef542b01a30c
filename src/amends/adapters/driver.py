"""What an integration may import to drive runs itself. `amends.engine.run` states the contract that it must keep."""

from amends.adapters.journal import NO_SETTINGS, Decision, Journal
from amends.adapters.worker import SMALLEST_ROOM, Admission, Answer, View, Work, Worker
from amends.core import events as ev
from amends.core.decisions import run_of_approval
from amends.core.next_action import next_action
from amends.core.scheduler import Scheduler
from amends.core.spec import Kind
from amends.core.state import RunState
from amends.core.status import FINAL, UNFINISHED, next_timer, pending_approvals, status, unnoticed
from amends.core.step import Step, derive_key
from amends.define.options import Amount, Duration, label
from amends.engine.attempt import give_up_for_lost, record_outcome
from amends.engine.drive import MAX_PARALLEL, block, carry_out, cut_off, notify
from amends.engine.preconditions import Preconditions, PreconditionUnmet
from amends.engine.requests import Commit, Invoke, Procedure, Reply, Request, Spawn, Wait
from amends.engine.resume import resume
from amends.engine.run import Run, Settings
from amends.execute.bindings import LocalValues
from amends.execute.error_info import storable
from amends.ledger.format_1 import upgrade as upgrade_event
from amends.report.build import build_report
from amends.report.text import when
from amends.runtime.decisions import store_result
from amends.runtime.logs import get_logger
from amends.runtime.queries import Moment, check_listing, moment
from amends.runtime.registry import Registry
from amends.runtime.sagas import Submission, check_same_kind, checked
from amends.runtime.scope import check_not_nested
from amends.runtime.settings import configure

__all__ = [  # noqa: RUF022 (the names are grouped by their use)
    # The contract: a run, its requests, and the procedures that a driver runs.
    "Commit", "Invoke", "MAX_PARALLEL", "Procedure", "Reply", "Request", "Run", "Settings", "Spawn", "Wait", "block",
    "cut_off", "notify", "resume",
    # A run's events, and what they add up to.
    "Scheduler", "Decision", "FINAL", "Journal", "NO_SETTINGS", "RunState", "UNFINISHED", "build_report", "ev",
    "next_timer", "status", "unnoticed", "when",
    # Serving calls in another process.
    "Admission", "Amount", "Answer", "Duration", "Registry", "SMALLEST_ROOM", "View", "Work", "Worker", "configure",
    "get_logger",
    # Checking what a caller gives.
    "LocalValues", "Moment", "Submission", "check_listing", "check_not_nested", "check_same_kind", "checked",
    "derive_key", "label", "moment", "run_of_approval", "storable", "store_result",
    # Working out again the events of a run of format 1.
    "Preconditions", "Kind", "PreconditionUnmet", "Step", "give_up_for_lost", "carry_out", "next_action",
    "pending_approvals", "record_outcome", "upgrade_event",
]  # fmt: skip
