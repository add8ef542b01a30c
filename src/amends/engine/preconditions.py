"""The preconditions of an attempt. They are judged afresh before each one, for actions and compensations alike."""

from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

from amends.core import conflicts
from amends.core import events as ev
from amends.core.call import CallState
from amends.core.decisions import approval_id
from amends.core.next_action import key_may_be_forgotten
from amends.core.scope import makes_good
from amends.core.spec import PATIENCE, Kind, StepSpec
from amends.core.status import past_deadline
from amends.core.step import Step
from amends.engine.hooks import Stale, ask, request_for
from amends.engine.requests import Hook, Procedure, Reply
from amends.engine.run import Run
from amends.errors import KeyReused

# These reads are asked again after any error but `Failed`. Other hooks are asked again only after `Transient`.
_READS = ("snapshot", "reread", "cost")


class PreconditionUnmet(Exception):
    """A precondition has recorded why the attempt is not made now."""


Check = Callable[["Preconditions"], Procedure[None] | None]


@lru_cache(maxsize=4096)
def _plan(rules: StepSpec, kind: Kind, has_policy: bool, can_lapse: bool) -> tuple[list[Check], list[Check]]:
    """Returns the checks that apply to a call, in order: those up to its approval, and those after it.

    A new option that can keep a call from being made gets a method below, and a row here.
    """
    call = rules.action if kind == "action" else rules.compensation
    assert call is not None
    hooks, can_lapse = call.hooks, can_lapse or kind == "compensation"
    is_pivot = rules.pivot and kind == "action"
    has_cost = "cost" in hooks or call.cost is not None
    until_approval: list[tuple[Check, bool]] = [
        (Preconditions._check_without_hooks, can_lapse),
        (Preconditions._check_scope_can_pivot, is_pivot),
        (Preconditions._fill_arguments, "arguments" in hooks),
        (Preconditions._take_custom_key, "idempotency_key" in hooks),
        (Preconditions._estimate_cost, "cost" in hooks),
        (Preconditions._seek_approval, call.approval or has_cost or has_policy or "approval" in hooks),
    ]
    after_approval: list[tuple[Check, bool]] = [
        (Preconditions._take_target, rules.orders_target),
        (Preconditions._take_snapshot, "snapshot" in hooks),
        (Preconditions._reread, "reread" in hooks),
        (Preconditions._guard_with_snapshot, call.guarded_by_snapshot and "reread" not in hooks),
        (Preconditions._ask_check, "check" in hooks),
        (Preconditions._check_without_hooks, can_lapse),  # The checks before it took time.
        (Preconditions._check_scope_can_pivot, is_pivot),
    ]
    return [check for check, applies in until_approval if applies], [
        check for check, applies in after_approval if applies
    ]


class Preconditions:
    """Judges one attempt's preconditions, and gathers what its intent needs: arguments, key, target and snapshot."""

    snapshot: ev.Reading | None = None
    holds_target = False

    def __init__(self, run: Run, step: Step, call: CallState) -> None:
        self.run, self.step, self.call = run, step, call
        self.arguments, self.target, self.cost = step.arguments or {}, step.target, call.rules.cost
        takes_none = step.arguments is None and "arguments" not in step.action.rules.hooks
        self.new_arguments = self.arguments if takes_none else None  # The ledger lacks these arguments so far.
        self.key = call.key or ""
        if not self.key and "idempotency_key" not in call.rules.hooks:
            self.key = step.default_key(run.state.start.nonce, call.kind)
        can_lapse = run.state.deadline is not None or call.approval is not None or bool(call.history)
        self.until_approval, self.after_approval = _plan(step.rules, call.kind, run.settings.has_policy, can_lapse)

    def judge(self, checks: list[Check]) -> Procedure[None]:
        """Makes the checks in turn. One that is not met records why, and raises `PreconditionUnmet`."""
        for check in checks:
            yield from check(self) or ()

    def _fill_arguments(self) -> Procedure[None]:
        step, call = self.step, self.call
        if step.arguments is None or (step.option and not (call.attempts or call.approval)):
            self.arguments = self.new_arguments = (yield from self._ask("arguments", self._sources())).value

    def _take_custom_key(self) -> Procedure[None]:
        self.key = self.key or (yield from self._ask("idempotency_key")).value
        self._check_key_is_ours()

    def _estimate_cost(self) -> Procedure[None]:
        self.cost = (yield from self._ask("cost")).value

    def _seek_approval(self) -> Procedure[None]:
        """Requires an approval if the step, its cost, the policy or its hook asks for one."""
        rules, settings = self.call.rules, self.run.settings
        wanted = rules.approval or (self.cost is not None and Decimal(self.cost) > settings.auto_approve_cost)
        if settings.has_policy:
            verdict = (yield from self._ask("policy", (self._shown_arguments(), self.cost))).value
            if verdict == "deny":
                raise self._refuse("denied", "the policy denied it")
            wanted = wanted or verdict == "ask"
        if wanted or ("approval" in rules.hooks and (yield from self._ask("approval")).value):
            self._require_approval()

    def _take_snapshot(self) -> Procedure[None]:
        """Takes a new snapshot unless an attempt may have applied. An old one would undo what others did since."""
        if not self.call.in_doubt:
            self.snapshot = {"value": (yield from self._ask("snapshot")).value}

    def _ask_check(self) -> Procedure[None]:
        if "check" not in self.call.forced and not (yield from self._ask("check")).value:
            raise self._refuse("check", "its check said no")

    @property
    def _overwrites_anything(self) -> bool:
        """Whether a person chose `force` after a refused conditional write, which gave no reading to compare with."""
        return "conflict" in self.call.forced and self.call.conflict is None

    def release_target(self) -> None:
        self.run.targets_in_use.discard(self.target)
        self.run.touch()

    def _take_target(self) -> Procedure[None]:
        """Waits until no other call of the run can change the target, and reserves the target until the intent."""
        run, step, call = self.run, self.step, self.call
        if call.kind == "action" and (self.target is None or (step.option and not call.history)):
            self.target = (yield from self._ask("target")).value
        if self.target is None:
            return
        state = run.state
        others = [state.steps[name] for name, _ in state.in_flight] + list(state.unsettled.values())
        calls = [
            each for other in others if other is not step and other.target == self.target for each in other.calls()
        ]
        running = [each.running for each in calls if each.running is not None]
        if self.target in run.targets_in_use or any(attempt.state == "running" for attempt in running):
            yield from run.wait()
            raise Stale
        lands_by = max((each.lands_by for each in calls), default=0.0)
        if run.now < lands_by:
            in_flight_until = max(run.now, *(each.in_flight_until for each in calls))
            if lands_by > min(in_flight_until + PATIENCE, run.caller_leaves_at):
                raise self._postpone("an earlier call on its target may still land", lands_by)
            yield from run.wait(lands_by)
            raise Stale
        if running:
            raise self._refuse("unsettled", "an earlier call on its target is overdue, and still running")
        run.targets_in_use.add(self.target)
        self.holds_target = True

    def _check_without_hooks(self) -> None:
        """Checks the preconditions that need no user code, such as deadlines, which can lapse with time alone."""
        run, step, call = self.run, self.step, self.call
        rules, now = call.rules, run.now
        if call.approval is not None and now >= call.approval.expires_at:
            raise self._refuse("expired", "the approval expired before it was used")
        if rules.key_lifetime is not None and key_may_be_forgotten(call, now):
            raise self._refuse("key_forgotten", "the service may have forgotten its key, so a repeat is not safe")
        if call.kind == "action":
            if run.state.deadline is not None and (ending := past_deadline(run.scheduler, now)):
                run.emit(ending)
                raise PreconditionUnmet
            return
        action = step.action
        if rules.needs_result and action.unstored and step.name not in run.remembered:
            raise self._refuse("result_lost", f"it needs the step's result, which is not stored: {action.unstored}")
        if "snapshot" in action.rules.hooks and action.started_at is None:
            raise self._refuse("result_lost", "the step was done by hand, so no snapshot was taken to go back to")
        acted_at = action.finished_at or action.started_at or now
        if rules.window is not None and now > acted_at + rules.window and "window" not in call.forced:
            raise self._refuse("window", f"its window of {rules.window:g} s has closed")

    def _check_scope_can_pivot(self) -> Procedure[None]:
        """Makes a tool call that is a pivot wait for the calls in flight, and refuses it while anything is amiss."""
        state, step = self.run.state, self.step
        if not step.on_demand:
            return
        if any(name in self.run.busy for name, _ in state.in_flight):
            yield from self.run.wait()
            raise Stale
        for other in state.in_doubt.values():
            if other is not step:
                raise self._refuse("unsettled", f"it cannot be undone, and the outcome of {other.name} is unknown")
        for other in state.scope.open_failures() if state.start.atomic else ():
            if other.action.refusal != "unsettled" and not makes_good(step, other):
                raise self._refuse("unsettled", f"it cannot be undone, and {other.name} has failed; redo that first")

    def _check_key_is_ours(self) -> None:
        run, claim = self.run, (self.step.rules.tool, self.key)
        other = run.state.holder_of(claim)
        if claim in run.keys_taken:
            holder = f"run {run.keys_taken.pop(claim)!r}"
        elif other and other is not self.step:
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
        raise PreconditionUnmet

    def _reread(self) -> Procedure[None]:
        step = self.step
        if self._overwrites_anything:
            return
        known = conflicts.evidence(step)
        (found, version), versions = (yield from self._ask("reread", known)).value
        self._check_snapshot_is_current(found, found)
        if not conflicts.unchanged(step, (found, version), list(zip(known, versions, strict=True))):
            raise self._conflict(found, conflicts.diff(step.action.result, found))

    def _guard_with_snapshot(self) -> Procedure[None]:
        """Reads the target with the snapshot hook, and compares it with the reading that followed the action.

        Where that reading is missing, as after a person's word, any change since the snapshot may be someone else's.
        """
        effect = self.step.action.effect
        if effect is None or (effect.after is None and effect.evidence != "person") or self._overwrites_anything:
            return
        reply = yield from self._ask("guard")
        reading = reply.value
        if "error" in reading:  # This is no conflict, since a person cannot be shown what `force` would overwrite.
            message = f"its snapshot failed: {reading['error']}"
            if reply.delay is None:
                raise self._refuse("hook", message)
            raise self._postpone(message, self.run.now + reply.delay)
        self._check_snapshot_is_current(reading, reading.get("value"))
        if not conflicts.snapshot_is_safe_to_restore(self.step, reading, self.run.state.steps.values()):
            if effect.after is None or "error" in effect.after:
                message = "its target has changed since its snapshot, and nothing shows that the step alone changed it"
                changes = conflicts.diff(self.step.snapshot, reading.get("value"))
                raise self._record_unmet(ev.ConflictFound, message, seen=[reading], diff=changes)
            raise self._conflict(reading, conflicts.diff(effect.after.get("value"), reading.get("value")))

    def _check_snapshot_is_current(self, seen: Any, found: Any) -> None:
        if "conflict" not in self.call.forced and conflicts.snapshot_was_undone(self.run.state, self.step):
            message = "it landed late, and its snapshot may hold a change that the run has undone since"
            raise self._record_unmet(
                ev.ConflictFound, message, seen=[seen], diff=conflicts.diff(self.step.snapshot, found)
            )

    def _sources(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns what fills a step's parameters: the input's fields, and the results of the steps that it uses."""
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
        return self.step.compensation_arguments() if self.call.kind == "compensation" else self.arguments

    def _ask(self, hook: Hook, subject: Any = None) -> Procedure[Reply]:
        run, step, kind = self.run, self.step, self.call.kind
        request = request_for(run, step, self.call, hook, subject, self.key)
        request.arguments, request.attempt = self.arguments, request.attempt + 1
        if self.snapshot is not None:
            request.snapshot = self.snapshot["value"]
        reply = yield from ask(run, step, request)
        if reply.ending == "succeeded":
            return reply
        error = reply.error or ev.ErrorInfo(message="it did not answer")
        if kind == "action":
            run.replies[step.name] = reply
        if reply.ending == "paused" and kind == "action":
            raise self._record_unmet(ev.HookPaused, error.message)
        message = f"its {hook} failed: {error.message}"
        if reply.delay is not None and (reply.ending == "transient" or (hook in _READS and reply.ending != "failed")):
            raise self._postpone(message, run.now + reply.delay, error.traceback)
        reason: ev.Precondition = "check" if hook == "check" else "denied" if hook in ("policy", "approval") else "hook"
        raise self._record_unmet(ev.Refused, message, error.traceback, reason=reason)

    def _refuse(self, reason: ev.Precondition, message: str) -> PreconditionUnmet:
        return self._record_unmet(ev.Refused, message, reason=reason)

    def _postpone(self, message: str, until: float, traceback: str | None = None) -> PreconditionUnmet:
        return self._record_unmet(ev.Postponed, message, traceback, retry_at=until)

    def _conflict(self, found: Any, changes: tuple[ev.Change, ...]) -> PreconditionUnmet:
        if self.call.doubts:
            message = "its target has changed, perhaps by the attempt whose reply was lost"
            return self._record_unmet(ev.ConflictFound, message, seen=[found])
        return self._record_unmet(ev.ConflictFound, "someone else has changed its target", seen=[found], diff=changes)

    def _record_unmet(
        self, event: type[ev.NotAttempted], message: str, traceback: str | None = None, **more: Any
    ) -> PreconditionUnmet:
        """Records why the attempt is not made, and returns the exception to raise."""
        run, error = self.run, ev.ErrorInfo(message=message, traceback=traceback)
        run.emit(
            event(
                at=run.now, step=self.step.name, kind=self.call.kind, error=error, arguments=self.new_arguments, **more
            )
        )
        return PreconditionUnmet()
