"""Recording what the application answered to a framework's pause. Everything here waits on the ledger."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from amends.adapters.identity import CallId
from amends.core import events as ev
from amends.errors import DecisionError
from amends.runtime.scope import Scope

APPLICATION = "application"  # The ledger names it as the decider, if the answer names nobody.


class Answer(NamedTuple):
    approved: bool
    by: str | None = None
    note: str | None = None


class Approvals:
    """The approvals that a scope's calls have asked for, as the ledger had them when this was made."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._steps: dict[str, str] = {}  # It gives the first step of each call id.
        self._first: dict[str, str] = {}  # It gives the first approval of each call id.
        self._verdicts: dict[str, str | None] = {}  # The key is an approval's id.
        callers: defaultdict[str, list[str]] = defaultdict(list)
        undecided: dict[str, str] = {}
        for entry in scope.orchestrator.history(scope.run_id):
            match event := entry.event:
                case ev.StepAdded() | ev.Rejoined() if event.call_id:
                    caller = event.call_id.partition("#")[0]
                    callers[event.step].append(caller)
                    self._steps.setdefault(caller, event.step)
                case ev.ApprovalRequested(kind="action"):
                    undecided[event.step] = event.id
                    self._verdicts[event.id] = None
                case ev.ApprovalDecided() if event.id in self._verdicts:
                    undecided.pop(event.step, None)
                    self._verdicts[event.id] = event.verdict
                case _:
                    continue
            for caller in callers[event.step] if event.step in undecided else ():
                self._first.setdefault(caller, undecided[event.step])

    def first(self, call: CallId) -> str | None:
        """Returns the call's first approval, which is the only one that an answer naming just the call can decide.

        If it could decide any, a saved state that was resumed twice would grant one that nobody had seen.
        """
        return self._first.get(self.stored_id(call))

    def stored_id(self, call: CallId) -> str:
        """Returns the id under which the ledger knows the call.

        A conversation that went through a browser may have lost what names its turns. Its call is then recognised
        by its digest, if only one step has that digest and nobody has decided on it.
        """
        step = self._steps.get(call.text())
        if call.digest in self._steps and step in (None, self._steps[call.digest]):
            return call.digest  # It was first recorded without a turn.
        if step is not None:
            return call.text()
        alike = {step: id for id, step in reversed(self._steps.items()) if id.endswith(call.digest)}
        if len(alike) == 1:
            (only,) = alike.values()
            if self._verdicts.get(self._first.get(only, "")) is None:
                return only
        return call.text()

    def pending(self) -> set[str]:
        return {approval.id for approval in self._scope.orchestrator.approvals(self._scope.run_id)}

    def record(self, approval: str, answer: Answer) -> None:
        """Records a decision, unless one stands. A late grant is harmless, since the call then says it was refused."""
        if approval not in self._verdicts:
            raise DecisionError(f"run {self._scope.run_id!r} never asked for approval {approval!r}")
        orchestrator = self._scope.orchestrator
        decide = orchestrator.approve if answer.approved else orchestrator.reject
        try:
            decide(approval, by=answer.by or APPLICATION, note=answer.note or "")
        except DecisionError:
            if approval in self.pending():
                raise
            if not answer.approved and Approvals(self._scope)._verdicts[approval] == "approved":
                raise DecisionError(f"approval {approval!r} cannot be rejected: it was already granted") from None


def record_answers(scope: Scope, answers: Mapping[CallId, Answer]) -> Approvals:
    """Records answers that name calls. A grant of a question that only the framework asked needs no record."""
    approvals = Approvals(scope)
    for call, answer in answers.items():
        if approval := approvals.first(call):
            approvals.record(approval, answer)
        if not answer.approved:  # The tool itself may have paused, and will not be called again.
            reason = f"rejected by {answer.by or APPLICATION}: {answer.note or 'no reason given'}"
            scope.refuse(approvals.stored_id(call), reason)
    return approvals


def withdraw(scope: Scope, call: CallId, by: str) -> None:
    """Fails a call that the framework has stopped, whether its approval is pending or granted."""
    try:
        record_answers(scope, {call: Answer(False, by)})
    except DecisionError:
        scope.refuse(call.text(), f"stopped by {by}")
