"""One schedule: a storm of faults, then calm, in which the run must come to a true end."""

import traceback
from random import Random
from unittest.mock import patch

from amends import MemoryLedger, Orchestrator
from simulation import callers, weather
from simulation.callers import RUN
from simulation.checker import Checker
from simulation.people import People
from simulation.plans import APPROVAL_TTL, LEASE
from simulation.process import Process, events_of
from simulation.timeline import START, Endless, Timeline
from simulation.tools import application
from simulation.truth import FINAL
from simulation.world import World

MOST_STEPS, MOST_FAULTS = 4, 8
SEEDS_A_PLAN = 4  # declaring a saga costs about as much as running it
_STORM_ROUNDS, _CALM_ROUNDS = 14, 80


def simulate(seed, most_steps=MOST_STEPS, most_faults=MOST_FAULTS):
    """The finished schedule. The same arguments give the same story."""
    schedule = Schedule(seed, most_steps, most_faults)
    # Keys come from a run's random nonce, and the jitter of each back-off comes from its key.
    with patch("os.urandom", Random(seed).randbytes), patch("time.monotonic", schedule.now):
        schedule.play()
    return schedule


class Schedule:
    entries = 0
    hooks_down_until = 0.0
    was_undone = False

    def __init__(self, seed, most_steps, most_faults):
        self.random, self.timeline, self.world = Random(f"schedule {seed}"), Timeline(), World()
        self.notes = []
        self.application = application(seed // SEEDS_A_PLAN, most_steps)
        self.plan = self.application.plan
        self.weather = weather.Weather(self.random, most_faults, self.note)
        self.checker = Checker(self.plan, self.world, self.note)
        self.problems = self.checker.problems
        self.ledger = MemoryLedger()
        self.desk = Orchestrator(_Desk(self), clock=self)
        self.people = People(self, self.desk)
        self.processes = []
        self._report = None
        self._reported = set()  # the attempts whose end their own process has stored

    def pause(self, seconds):
        raise AssertionError("reading and deciding never wait")

    def now(self):
        return self.timeline.now

    def note(self, what):
        self.notes.append((self.timeline.now, what))

    def story(self):
        hidden = ("at", "type", "step", "kind", "rules", "steps", "worker", "error", "key", "nonce")
        hidden += ("leased", "fingerprint")
        lines = [repr(self.plan).replace("ToolPlan(", "\n  ToolPlan(")]
        for time, what in self.notes:
            if isinstance(what, tuple):
                who, event = what
                details = {name: value for name, value in event.items() if name not in hidden}
                details |= {name: round(at - START, 3) for name, at in details.items() if type(at) is float}
                subject = f" {event['step']} {event['kind']}" if "step" in event else ""
                what = f"  {who} stores {event['type']}{subject} {details}"
            lines.append(f"{time - START:9.3f}  {what}")
        return "\n".join(lines)

    def play(self):
        try:
            self._storm()
            self.weather.clear()
            self.note("the faults stop")
            self._calm()
        except Endless:
            self.checker.fail("stuck", "it never comes to rest")
        except Exception as error:
            self.engine_raised(error)
        for process in self.processes:
            for task in process.tasks:
                if not task.done() and not self.problems:
                    self.checker.fail("stuck", f"{process} waits for ever in {task.get_coro().__qualname__}")
                elif task.done() and not task.cancelled() and task in process.callers and task.exception():
                    self.engine_raised(task.exception())

    def _storm(self):
        random, timeline = self.random, self.timeline
        undoes = random.random() < 0.5
        self._start(callers.call)
        for _ in range(_STORM_ROUNDS):
            busy = all(timeline.step() for _ in range(random.choice((5, 15, 40, 200, 200, 200))))
            self.maybe_edit()
            if self.problems:
                return
            if undoes and self.checker.events and (self.checker.status == "completed" or random.random() < 0.05):
                undoes, self.was_undone = False, self.people.undo()
            elif busy:
                if random.random() < 0.3:
                    self._start(random.choice((callers.call, callers.recover)))
                elif self.checker.events:
                    timeline.after(random.choice((0, 0.1, 0.5)), lambda: self.people.attend(self.report()))
            elif self.checker.status in FINAL:
                return
            elif self.weather.strikes("absence"):
                timeline.run_for(APPROVAL_TTL * random.uniform(0.9, 1.1))
            else:
                self._help(eagerly=True)

    def _calm(self):
        for _ in range(_CALM_ROUNDS):
            self.timeline.run_until_quiet()
            if self.problems or (self.checker.status in FINAL and not self.ledger.due(float("inf"))):
                break
            self._help(eagerly=False)
        else:
            self.checker.fail("stuck", f"the faults have stopped, and the run does not end:\n{self.report()}")
        if not self.problems:
            self._judge_the_end()

    def _help(self, eagerly):
        """Does what the report asks for. In the calm that is all that anyone does, so it must be enough."""
        if not self.checker.events:
            self._start(callers.call)
            return
        report = self.report()
        reasons = {todo.reason for todo in report.todo}
        if not eagerly and self.ledger.read(RUN).summary.owner is None:
            self._expect_notice(report)
        if self.people.attend(report):
            return
        if self.ledger.read(RUN).summary.owner and not (eagerly and self.random.random() < 0.5):
            self.timeline.run_for(LEASE)
        if "caller" in reasons or (eagerly and self.random.random() < 0.4):
            self._start(callers.call)
            return
        if report.due_at:
            self.timeline.run_for(max(0.0, report.due_at.timestamp() - self.now()) + 0.001)
        self._start(callers.work if self.random.random() < 0.2 else callers.recover)

    def _expect_notice(self, report):
        untold = {todo.step for todo in report.todo if todo.step and todo.commands} - self.people.told_of
        if untold and not self.ledger.due(self.now(), notices=True):
            self.checker.fail("stuck", f"{untold} need a person, and on_attention will never be told")

    def _judge_the_end(self):
        report = self.report()
        # A straggler is known only from its own late outcome. If its process could not store that, nobody can know.
        troubled = [each for each in self.checker.stragglers if each.process.troubled_at >= each.intent["at"]]
        if all((each.process, each.step, each.intent["attempt"]) in self._reported for each in troubled):
            self.checker.audit(report, at_the_end=True)
        gave_up = self.plan.is_scope and self.plan.ending in ("raise", "abort")
        if (
            not (self.weather.struck or self.was_undone or gave_up or self.plan.deadline)
            and report.status != "completed"
        ):
            self.checker.fail("false report", f"nothing went wrong, and the run is {report.status}")

    def report(self):
        """Every report that is read is also audited."""
        if self._report is None or self._report[0] != (len(self.checker.events), self.now()):
            self._report = (len(self.checker.events), self.now()), self.desk.report(RUN)
            self.checker.audit(self._report[1])
        return self._report[1]

    def _start(self, work, avoid=None):
        able = [each for each in self.processes if not (each.dead or each.closed or each is avoid)]
        able = [each for each in able if max(each.frozen_until, each.cut_off_until) <= self.now()]
        if not able or (len(able) == 1 and self.random.random() < 0.2):
            able = [Process(self, f"p{len(self.processes)}")]
            self.processes += able
        process = self.random.choice(able)
        self.note(f"{process} starts to {work.__name__}")
        process.callers.append(process.create_task(work(process)))

    # What processes and services tell the schedule.

    def take_over_from(self, process):
        self._start(self.random.choice((callers.recover, callers.recover, callers.call)), avoid=process)

    def stored(self, who, write):
        events = events_of(write)
        was_final = self.checker.status in FINAL
        self.checker.stored(events, write.summary.status, write.lease and write.summary.owner)
        self.notes += [(self.now(), (who, event)) for event in events]
        for event in events if self.checker.stragglers else ():
            # Equal calls can share a custom key. A straggler's effect then belongs to whichever step finds it.
            for effect in self.world.effects if event["type"] == "looked_up" and event["kind"] == "action" else ():
                if effect.result == event.get("result"):
                    effect.step = event["step"]
        ended = (each for each in events if each["type"] == "outcome" and each["outcome"] != "overdue")
        self._reported.update((who, each["step"], each["attempt"]) for each in ended)
        if write.summary.status in FINAL and (events or not was_final):
            self.timeline.after(0, self.report)

    def send(self, request, delay):
        self.checker.sent(request, self.now() + delay)
        self.timeline.after(delay, self._land, request)

    def _land(self, request):
        request.may_land = False
        changed = self.world.land(request, self.now())
        self.note(f"lands{'' if changed else ' with no effect'}: {request}")
        self.checker.landed(request, changed)

    def maybe_edit(self):
        guarded = [effect for effect in self.world.standing() if effect.tool.guard]
        if guarded and self.weather.strikes("edit"):
            effect = self.random.choice(guarded)
            self.world.edit(effect)
            self.note(f"someone edits the target of {effect.step}")

    def engine_raised(self, error):
        self.checker.fail("error", "".join(traceback.format_exception(error)))


class _Desk:
    """The ledger as people reach it: at once, and without faults."""

    def __init__(self, schedule):
        self._schedule = schedule

    def __getattr__(self, name):
        return getattr(self._schedule.ledger, name)

    def write(self, writes, now):
        answers = self._schedule.ledger.write(writes, now)
        for write in writes:
            self._schedule.stored("a person", write)
        return answers
