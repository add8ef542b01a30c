"""The events of a format 1 run, worked out again from what its Temporal history shows.

That history holds each call, answer and decision, but not the events. Attempts and their outcomes are taken from it as
they stand. What it leaves unsaid, such as a request for approval or a refusal, is found by giving today's engine the
answers that the hooks gave then. If the two disagree, nothing is guessed: `UnreadableRun` is raised.
"""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from amends import DecisionError, LedgerError
from amends.adapters import driver as engine
from amends.adapters.driver import Answer, Decision, Invoke, Journal, Kind, Procedure, Reply, Step, ev

_INTERRUPTED = Reply("overdue", error=ev.ErrorInfo(message="it was interrupted"))
_WITHDRAWN = Reply("withdrawn", delay=0.0)
_RETRIED_HOOKS = ("snapshot", "reread", "cost")  # Format 1 asked no other precondition again.


class UnreadableRun(LedgerError):
    def __init__(self, run_id: str, why: str) -> None:
        super().__init__(
            f"run {run_id!r} was begun by an earlier release, and its history cannot be read by this one ({why})."
            " It is left as it is: finish it with a worker and a caller of that release."
        )


@dataclass
class _Activity:
    step: str
    hook: str
    request: dict[str, Any]  # It is empty for a local activity, and for work that was too large to send.
    asked: tuple[object, ...] = ()  # A hook's answer counts only while the run is as it was when the hook was asked.
    began: float = 0.0
    intent: ev.Intent | None = None
    signalled: Reply | None = None
    needs: tuple[str, ...] = ()
    ended: bool = False
    lost: bool = False


def upgraded(run_id: str, events: list[dict[str, Any]]) -> Journal:
    journal = Journal(run_id)
    for fields in events:
        journal.extend([engine.upgrade_event(fields, journal.events)])
    return journal


class OldRun:
    def __init__(self, journal: Journal, announced: int) -> None:
        self._journal, self._run_id, self.announced, self.has_on_event = journal, journal.run_id, announced, False
        self._activities: dict[str, _Activity] = {}
        self._unscheduled: dict[str, ev.Intent] = {}  # No activity has been seen yet for these, by step.
        self._answers: dict[tuple[object, ...], Answer] = {}
        self._admitted, self._interruptions = False, 0
        self.run = engine.Run(journal.state(), engine.NO_SETTINGS, 0.0, "the upgrade")
        self._forgotten: set[str] = set()

    @property
    def journal(self) -> Journal:
        self._journal.extend(self.run.pending)
        self.run.stored(len(self.run.pending))
        return self._journal

    def take_exact(self, events: list[dict[str, Any]]) -> None:
        """Takes the events that the workflow itself gave a caller, if no outcome can be missing from them."""
        exact = upgraded(self._run_id, events)
        if not (self._is_calling() or exact.state().in_flight):
            self._journal = exact
            self.run.rebase(exact.events)

    def admit(self, terms: dict[str, Any]) -> None:
        self.run.settings = msgspec.convert(terms["settings"], engine.Settings)
        self._admitted, self.has_on_event = not terms.get("obstacle"), terms.get("has_on_event", False)
        self._interruptions += 1
        self.withdraw_unscheduled()
        for gate in terms.get("gates", ()):
            self.run.emit(engine.upgrade_event(gate | {"at": self.run.now}, ()))

    def resume(self) -> None:
        if self.run.scheduler.current().paused and not (self._is_calling() or self.run.scheduler.ready):
            self.run.emit(ev.Entered(at=self.run.now))

    def decide(self, decision: Decision) -> None:
        try:
            self._adopt(msgspec.structs.replace(decision, revision=None).events(self.journal, self.run.now))
        except DecisionError as error:
            raise UnreadableRun(self._run_id, str(error)) from None

    def cancel(self) -> None:
        self._adopt(self.journal.stage(self.run.now, lambda run: engine.cut_off(run, "it was cancelled")))

    def _adopt(self, events: list[ev.Event]) -> None:
        self._interruptions += bool(events)
        for event in events:
            self.run.emit(event)

    def schedule(self, number: str, summary: str, request: dict[str, Any]) -> None:
        """Takes in an activity that was scheduled. Its summary is its step's first characters, and its hook or kind."""
        run, (prefix, _, what) = self.run, summary.rpartition(" ")
        self.catch_up()
        hook = "attempt" if what in ("action", "compensation") else what
        name = request.get("step") or (self._step_named(prefix) if prefix else "")
        activity = _Activity(name, hook, request, self._asked(name, hook), run.now)
        if hook == "attempt":
            activity.intent = intent = self._unscheduled.pop(name, None)
            if intent is None or (intent.kind, intent.key) != (what, request.get("key", intent.key)):
                raise UnreadableRun(self._run_id, f"today's rules would not have made the {what} of {name!r}")
        elif hook == "on_attention":
            activity.needs = tuple(engine.unnoticed(run.scheduler))
        self._activities[number] = activity

    def _step_named(self, prefix: str) -> str:
        run = self.run
        names = [name for name in run.state.steps if name[:24].lstrip() == prefix]
        if len(names) > 1:
            first = None if run.state.start.parallel else run.scheduler.advance_to(run.now).first()
            names = [name for name in names if (name == first.name if first else name in run.scheduler.current().ready)]
        if len(names) != 1:
            raise UnreadableRun(self._run_id, f"it does not say which step {prefix!r} stands for")
        return names[0]

    def withdraw_unscheduled(self) -> None:
        """Records that the attempts for which no activity was scheduled were never made."""
        while self._unscheduled:
            self._record(self._unscheduled.popitem()[1], _WITHDRAWN)

    def end(self, number: str, answer: Answer | None) -> None:
        """Takes in how an activity ended. There is no answer if nobody can say whether it ran."""
        run, activity = self.run, self._activities[number]
        activity.ended, reply = True, answer.reply if answer else activity.signalled
        activity.lost = answer is None and reply is None
        if answer is not None and answer.note == "forgotten":
            self._forgotten.add(activity.step)
        intent = activity.intent
        was_overdue = intent and run.detached.pop((intent.step, intent.kind), None)
        if reply is None and (answer or not was_overdue):
            self._admitted = False  # The workflow let go of the run, and asked a worker to admit it again.
        if intent is not None:
            if reply or answer:
                self._record(intent, reply or _WITHDRAWN)
            elif intent.kind == "action" and not (was_overdue or run.state.steps[intent.step].rules.read_only):
                self._record(intent, _INTERRUPTED)
        elif answer is not None and reply is not None:
            self._answered(activity, answer, reply)

    def hear(self, number: str, reply: Reply) -> None:
        """Takes in a worker's signal that an attempt is overdue, or of how a slow one ended."""
        activity = self._activities.get(number)
        if activity is None or (intent := activity.intent) is None or activity.signalled is not None:
            return
        if reply.ending != "overdue":
            activity.signalled = reply
            if activity.lost:
                self._record(intent, reply)
        elif not activity.ended and (intent.step, intent.kind) not in self.run.detached:
            self.run.detach(Invoke("attempt", intent.step, kind=intent.kind))
            self._record(intent, reply)

    def _record(self, intent: ev.Intent, reply: Reply) -> None:
        engine.record_outcome(self.run, intent, self.run.state.steps[intent.step].rules.read_only, reply)

    def _answered(self, activity: _Activity, answer: Answer, reply: Reply) -> None:
        run, name, hook = self.run, activity.step, activity.hook
        if hook == "on_event":
            self.announced = max(self.announced, max(activity.request.get("subject", [-1])) + 1)
        elif hook == "on_attention" and reply.ending == "succeeded":
            run.emit(ev.Noticed(at=run.now, needs=activity.needs))
        elif hook == "approver" and reply.value is not None:
            for asked in (each for each in engine.pending_approvals(run.scheduler) if each.step == name):
                with suppress(DecisionError):  # It expired while the approver was being asked.
                    decision = Decision(decision="approve" if reply.value else "reject", id=asked.id, by="approver")
                    run.emit(decision.events(self.journal, run.now)[0])
        elif hook == "lookup" and activity.asked == self._asked(name, hook):
            self._looked_up(run.state.steps[name], activity.began, reply)
        else:
            keeps_delay = hook in (*_RETRIED_HOOKS, "backoff")
            answer.reply = reply if keeps_delay else replace(reply, delay=None)
            self._answers[activity.asked] = answer
            if run.state.start.parallel:  # Steps went on in the order of their answers, and approval ids show that.
                self.catch_up()

    def _looked_up(self, step: Step, asked_at: float, reply: Reply) -> None:
        """In format 1, "no trace" counted once `settle` had passed since the attempt ended."""
        run = self.run
        call = step.call(engine.next_action(run.state, step).kind)
        settles_at = max((attempt.ended + call.rules.settle for attempt in call.doubts), default=0.0)
        found: dict[str, Any]
        if reply.ending == "succeeded":
            found = {
                "answer": "found",
                "result": reply.value,
                "unstored": reply.unstored,
                "external_id": reply.external_id,
            }
        elif reply.ending != "absent":
            again_at = None if reply.delay is None or call.unanswered else run.now + reply.delay
            found = {"answer": "none", "error": reply.error, "again_at": again_at}
        elif asked_at >= settles_at:
            found = {"answer": "absent" if call.running is None else "early"}
        else:
            found = {"answer": "early", "again_at": settles_at}
        run.emit(ev.LookedUp(at=run.now, step=step.name, kind=call.kind, **found))

    def catch_up(self) -> None:
        """Makes the moves that left no trace in the history, as far as the answers so far allow."""
        run, parallel = self.run, self.run.state.start.parallel
        waiting = {each.step for each in self._open_activities()} | self._unscheduled.keys()
        for name, kind in list(run.state.in_flight) if self._admitted else ():
            is_lost = name not in waiting and (name, kind) not in run.detached
            if is_lost and not self._serve(engine.give_up_for_lost(run, name, kind)):
                return
        while self._admitted and (parallel or not waiting):
            run.emit_follow_ups()
            step, changes = run.scheduler.advance_to(run.now).first(waiting), run.changes
            if step is None:
                break
            planned = run.scheduler.ready[step.name]
            if any(
                run.scheduler.level(name) < run.scheduler.level(step.name)
                for name in waiting & run.scheduler.ready.keys()
            ):
                break
            if planned.what == "attempt":
                if planned.at <= run.now:
                    self._begin_attempt(step, planned.kind)
            elif planned.what != "lookup":
                self._serve(engine.carry_out(run, step, planned))
            if run.changes == changes or step.name in self._unscheduled:
                waiting.add(step.name)
        for name in waiting:
            run.scheduler.current().offer(name)

    def _begin_attempt(self, step: Step, kind: Kind) -> None:
        """Emits an intent if the recorded answers meet the call's preconditions, or else what they led to."""
        run, call = self.run, step.call(kind)
        preconditions, timeout = engine.Preconditions(run, step, call), call.rules.timeout
        with suppress(engine.PreconditionUnmet):
            if self._serve(preconditions.judge(preconditions.until_approval + preconditions.after_approval)):
                intent = self._unscheduled[step.name] = ev.Intent(
                    at=run.now,
                    step=step.name,
                    kind=kind,
                    attempt=step.serial + 1,
                    key=call.history[-1].key if call.history else preconditions.key,  # A person's retry kept the key.
                    worker="temporal:0",
                    deadline=None if timeout is None else run.now + run.settings.queueing + timeout,
                    arguments=preconditions.new_arguments,
                    snapshot=preconditions.snapshot,
                    cost=preconditions.cost,
                )
                run.emit(intent)

    def _serve(self, procedure: Procedure[None]) -> bool:
        """Runs a procedure on the recorded answers. Returns False if it needs another, or needs time to pass."""
        run, reply = self.run, None
        run.remembered = run.state.steps.keys() - self._forgotten
        with closing(procedure):
            while True:
                try:
                    request = procedure.send(reply)
                except StopIteration:
                    return True
                if isinstance(request, Invoke) and (
                    answer := self._answers.get(self._asked(request.step, request.hook))
                ):
                    reply = answer.reply
                    if reply and answer.holder is not None:
                        run.refuse_key((run.state.steps[request.step].rules.tool, reply.value), answer.holder)
                elif not isinstance(request, engine.Commit):
                    return False

    def _asked(self, name: str, hook: str) -> tuple[object, ...]:
        step = self.run.state.steps.get(name)
        return name, hook, step and step.revision, self.run.state.stopped is None, self._interruptions

    def _open_activities(self) -> list[_Activity]:
        """Returns the activities that the workflow was waiting for, which an overdue attempt is not among."""
        running = (each for each in self._activities.values() if not each.ended)
        return [each for each in running if not (each.intent and (each.step, each.intent.kind) in self.run.detached)]

    def _is_calling(self) -> bool:
        return bool(self._open_activities() or self._unscheduled)
