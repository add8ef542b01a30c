"""Recording what the application answered to a framework's pause. These functions wait on the ledger."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from amends.core import events as ev
from amends.errors import DecisionError
from amends.runtime.scope import Scope

APPLICATION = "application"  # who decided, if the answer does not say


class Answer(NamedTuple):
    approved: bool
    by: str | None = None
    note: str | None = None


class Asked:
    """The approvals that a scope's calls have asked for.

    An answer that names only a call is for that call's first approval. Were it for any, a saved state that was
    resumed twice would grant one that nobody had seen.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.first: dict[str, str] = {}  # by a call's identity
        self._granted: set[str] = set()
        self._ids: set[str] = set()
        callers: defaultdict[str, list[str]] = defaultdict(list)
        undecided: dict[str, str] = {}
        for entry in scope.orchestrator.history(scope.run_id):
            match event := entry.event:
                case ev.StepAdded() | ev.Rejoined() if event.call_id:
                    callers[event.step].append(event.call_id.partition("#")[0])
                case ev.ApprovalRequested(kind="action"):
                    undecided[event.step] = event.id
                    self._ids.add(event.id)
                case ev.ApprovalDecided():
                    undecided.pop(event.step, None)
                    if event.verdict == "approved":
                        self._granted.add(event.id)
                case _:
                    continue
            for caller in callers[event.step] if event.step in undecided else ():
                self.first.setdefault(caller, undecided[event.step])

    def pending(self) -> set[str]:
        return {approval.id for approval in self._scope.orchestrator.approvals(self._scope.run_id)}

    def record(self, approval: str, answer: Answer) -> None:
        """The first decision stands. A late grant is harmless, since the call then tells the model it was refused."""
        if approval not in self._ids:
            raise DecisionError(f"run {self._scope.run_id!r} never asked for approval {approval!r}")
        orchestrator = self._scope.orchestrator
        decide = orchestrator.approve if answer.approved else orchestrator.reject
        try:
            decide(approval, by=answer.by or APPLICATION, note=answer.note or "")
        except DecisionError:
            if approval in self.pending():
                raise
            if not answer.approved and approval in Asked(self._scope)._granted:
                raise DecisionError(f"approval {approval!r} cannot be rejected: it was already granted") from None


def record_by_call(scope: Scope, answers: Mapping[str, Answer]) -> Asked:
    """`answers` go by a call's identity. A grant of the framework's own question needs no record."""
    asked = Asked(scope)
    for identity, answer in answers.items():
        if identity in asked.first:
            asked.record(asked.first[identity], answer)
        if not answer.approved:  # the tool itself may have paused, and will not be called again
            scope.refuse(identity, f"rejected by {answer.by or APPLICATION}: {answer.note or 'no reason given'}")
    return asked


def withdraw(scope: Scope, identity: str, by: str) -> None:
    """Fails a call that the framework has stopped, whether its approval is pending or granted."""
    try:
        record_by_call(scope, {identity: Answer(False, by)})
    except DecisionError:
        scope.refuse(identity, f"stopped by {by}")
