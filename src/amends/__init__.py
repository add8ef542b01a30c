"""Sagas that know what happened, compensate in the right order, and survive kill -9."""

from amends.core.spec import Compensability
from amends.define.context import current, tool_call
from amends.define.decorator import compensable
from amends.define.options import Compensation
from amends.define.saga import Saga
from amends.errors import (
    AmbiguousCall,
    AmendsError,
    ApprovalRequired,
    Conflict,
    DecisionError,
    DefinitionError,
    Failed,
    InvalidInput,
    KeyReused,
    LedgerCorrupt,
    LedgerError,
    NestedCall,
    NoActiveRun,
    OutcomeUnknown,
    Paused,
    RunBusy,
    RunClosed,
    RunMismatch,
    RunNotFound,
    SagaFailed,
    Transient,
)
from amends.ledger.memory import MemoryLedger
from amends.ledger.protocol import Ledger
from amends.ledger.sqlite import SQLiteLedger
from amends.report.model import Approval, Deferred, Entry, Proposal, Report, StepReport, Todo
from amends.runtime.clock import Clock
from amends.runtime.orchestrator import Orchestrator
from amends.runtime.scope import Scope

__all__ = [
    "AmbiguousCall",
    "AmendsError",
    "Approval",
    "ApprovalRequired",
    "Clock",
    "Compensability",
    "Compensation",
    "Conflict",
    "DecisionError",
    "Deferred",
    "DefinitionError",
    "Entry",
    "Failed",
    "InvalidInput",
    "KeyReused",
    "Ledger",
    "LedgerCorrupt",
    "LedgerError",
    "MemoryLedger",
    "NestedCall",
    "NoActiveRun",
    "Orchestrator",
    "OutcomeUnknown",
    "Paused",
    "Proposal",
    "Report",
    "RunBusy",
    "RunClosed",
    "RunMismatch",
    "RunNotFound",
    "SQLiteLedger",
    "Saga",
    "SagaFailed",
    "Scope",
    "StepReport",
    "Todo",
    "Transient",
    "compensable",
    "current",
    "tool_call",
]
