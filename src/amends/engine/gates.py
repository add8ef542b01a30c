"""Everything that is judged before an attempt, afresh each time, for actions and compensations alike."""

from decimal import Decimal
from typing import Any

from amends.core import conflicts
from amends.core import events as ev
from amends.core.call import CallState
from amends.core.decisions import approval_id
from amends.core.step import Step
from amends.core.verdicts import deadline_in_force
from amends.engine.hooks import Stale, ask, invocation
from amends.engine.requests import Hook, Procedure, Reply
from amends.engine.run import Run
from amends.errors import KeyReused

# Reads that may fail for a passing reason. Any other hook that raises refuses the call.
_RETRIED = ("snapshot", "reread", "cost")


class Shut(Exception):
    """A gate has recorded why the attempt is not made now."""


class Gates:
    snapshot: Any = None
    cost: str | None = None

    def __init__(self, run: Run, step: Step, call: CallState) -> None:
        self.run, self.step, self.call = run, step, call
        self.arguments = step.arguments
        self.key = call.key or ""

    @property
    def new_arguments(self) -> dict[str, Any] | None:
        """The arguments, if the ledger does not have them yet."""
        return None if self.arguments is self.step.arguments else self.arguments

    def until_approval(self) -> Procedure[None]:
        run, step, call = self.run, self.step, self.call
        hooks = call.rules.hooks
        self._check_standing()
        if "arguments" in hooks and (step.arguments is None or (step.option and not (call.attempts or call.approval))):
            self.arguments = (yield from self._ask("arguments", self._sources())).value
        elif self.arguments is None:
            self.arguments = {}
        if not self.key:
            if "idempotency_key" in hooks:
                self.key = (yield from self._ask("idempotency_key")).value
            else:
                self.key = step.default_key(run.state.start.nonce, call.kind)
        if "idempotency_key" in hooks:
            self._check_key_is_ours()
        self.cost = (yield from self._ask("cost")).value if "cost" in hooks else call.rules.cost
        wanted = call.rules.approval or (self.cost is not None and Decimal(self.cost) > run.settings.auto_approve_cost)
        if run.settings.has_policy:
            verdict = (yield from self._ask("policy", (self._shown_arguments(), self.cost))).value
            if verdict == "deny":
                raise self._refuse("denied", "the policy denied it")
            wanted = wanted or verdict == "ask"
        if not wanted and "approval" in hooks:
            wanted = (yield from self._ask("approval")).value
        if wanted:
            self._require_approval()

    def after_approval(self) -> Procedure[None]:
        call = self.call
        hooks = call.rules.hooks
        if "snapshot" in hooks and not call.attempts:
            self.snapshot = (yield from self._ask("snapshot")).value
        if "reread" in hooks and not ("conflict" in call.forced and call.seen is None):
            yield from self._reread()
        if "check" in hooks and "check" not in call.forced and not (yield from self._ask("check")).value:
            raise self._refuse("check", "its check said no")
        self._check_standing()  # the hooks took time

    def _check_standing(self) -> None:
        run, step, call = self.run, self.step, self.call
        rules, now = call.rules, run.now
        if call.approval is not None and now >= call.approval.expires_at:
            raise self._refuse("expired", "the approval expired before it was used")
        if call.doubts and rules.key_lifetime is not None and now >= (call.started_at or 0) + rules.key_lifetime:
            raise self._refuse("key_forgotten", "the service may have forgotten its key, so a repeat is not safe")
        if call.kind == "action":
            if run.state.deadline is not None and now >= run.state.deadline and deadline_in_force(run.agenda):
                run.emit(ev.TurnedBack(at=now, reason="its deadline passed"))
                raise Shut
            if step.rules.pivot and step.fingerprint and not step.deferred:
                self._check_scope_can_pivot()
            return
        if rules.needs_result and step.action.unstored and step.name not in run.remembered:
            raise self._refuse(
                "result_lost", f"it needs the step's result, which is not stored: {step.action.unstored}"
            )
        if "snapshot" in step.action.rules.hooks and not step.action.intents:
            raise self._refuse("result_lost", "the step was done by hand, so no snapshot was taken to go back to")
        acted_at = step.action.finished_at or step.action.started_at or now
        if rules.window is not None and now > acted_at + rules.window and "window" not in call.forced:
            raise self._refuse("window", f"its window of {rules.window:g} s has closed")

    def _check_scope_can_pivot(self) -> None:
        state, step = self.run.state, self.step
        if state.in_flight and any(name in self.run.busy for name, _ in state.in_flight):
            raise Stale  # another call began meanwhile; wait for it
        for other in state.in_doubt.values():
            if other is not step:
                raise self._refuse("unsettled", f"it cannot be undone, and the outcome of {other.name} is unknown")
        for other in state.open_failures() if state.start.atomic else ():
            if other.fingerprint != step.fingerprint and other.action.refusal != "unsettled":
                raise self._refuse("unsettled", f"it cannot be undone, and {other.name} has failed; redo that first")

    def _check_key_is_ours(self) -> None:
        run, claim = self.run, (self.step.rules.tool, self.key)
        other = run.state.by_key.get(claim)
        if claim in run.keys_taken:
            holder = f"run {run.keys_taken.pop(claim)!r}"
        elif other and other is not self.step and other.action.key == self.key and other.action.may_have_effect:
            holder = f"step {other.name!r}"
        else:
            return
        error = KeyReused(f"{holder} has, or may have, had an effect under the key {self.key!r}; use a new key")
        run.replies[self.step.name] = Reply("failed", exception=error)
        raise self._refuse("key_reused", f"KeyReused: {error}")

    def _require_approval(self) -> None:
        run, call = self.run, self.call
        granted = call.approval
        if granted is not None and Decimal(self.cost or 0) <= Decimal(granted.cost or 0):
            return
        run.emit(
            ev.ApprovalRequested(
                at=run.now,
                step=self.step.name,
                kind=call.kind,
                id=approval_id(run.state),
                key=self.key,
                arguments=self._shown_arguments(),
                cost=self.cost,
                expires_at=run.now + run.settings.approval_ttl,
            )
        )
        raise Shut

    def _reread(self) -> Procedure[None]:
        step = self.step
        known = conflicts.evidence(step)
        (found, version), versions = (yield from self._ask("reread", known)).value
        if not conflicts.unchanged(step, (found, version), list(zip(known, versions, strict=True))):
            if self.call.doubts:
                message = "its target has changed, perhaps by the attempt whose reply was lost"
                raise self._refuse("conflict", message, seen=[found])
            changes = tuple(conflicts.diff(step.action.result, found))
            raise self._refuse("conflict", "someone else has changed its target", seen=[found], diff=changes)

    def _sources(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a step's parameters are filled from: input fields, and the results of the steps that it uses."""
        state, step = self.run.state, self.step
        if step.fingerprint:
            return step.arguments or {}, {}
        used = (state.steps[name] for name in step.declared.uses or ())
        results = {
            other.name: (other.option, other.action.result, other.action.unstored)
            for other in used
            if other.action.verdict == "succeeded"
        }
        return state.start.input or {}, results

    def _shown_arguments(self) -> dict[str, Any]:
        return self.step.compensation_arguments() if self.call.kind == "compensation" else self.arguments or {}

    def _ask(self, hook: Hook, subject: Any = None) -> Procedure[Reply]:
        run, step = self.run, self.step
        request = invocation(run, step, self.call, hook, subject, self.key)
        request.arguments, request.attempt = self.arguments, request.attempt + 1
        if self.snapshot is not None:
            request.snapshot = self.snapshot
        reply = yield from ask(run, step, request)
        if reply.ending == "succeeded":
            return reply
        error = reply.error or ev.Fault(message="it did not answer")
        if self.call.kind == "action":
            run.replies[step.name] = reply
        if reply.ending == "paused" and self.call.kind == "action":
            raise self._refuse("paused", error.message)
        retried = hook in _RETRIED and reply.ending != "failed" and reply.delay is not None
        raise self._refuse(
            "check" if hook == "check" else "denied" if hook in ("policy", "approval") else "hook",
            f"its {hook} failed: {error.message}",
            traceback=error.traceback,
            retry_at=run.now + (reply.delay or 0) if retried else None,
        )

    def _refuse(self, reason: ev.Refusal, message: str, traceback: str | None = None, **details: Any) -> Shut:
        self.run.emit(
            ev.Refused(
                at=self.run.now,
                step=self.step.name,
                kind=self.call.kind,
                reason=reason,
                error=ev.Fault(message=message, traceback=traceback),
                arguments=self.new_arguments,
                **details,
            )
        )
        return Shut()
