"""One schedule: a storm of faults, then calm, in which the run must come to a true end."""

import traceback
from collections import Counter
from random import Random

from amends import MemoryLedger, Orchestrator
from simulation import weather
from simulation.callers import RUN, Caller
from simulation.checker import Checker
from simulation.deploys import deploy
from simulation.people import People
from simulation.plans import APPROVAL_TTL, LEASE, draw_plan
from simulation.process import Process
from simulation.stored import events_of
from simulation.system import simulated_system
from simulation.timeline import START, Endless, Timeline
from simulation.tools import application
from simulation.truth import FINAL
from simulation.world import World

MOST_STEPS, MOST_FAULTS = 4, 8
SEEDS_A_PLAN = 10  # declaring a saga costs about as much as running it
_STORM_ROUNDS, _CALM_ROUNDS = 14, 80


def simulate(seed, most_steps=MOST_STEPS, most_faults=MOST_FAULTS):
    """The finished schedule. The same arguments give the same story."""
    schedule = Schedule(seed, most_steps, most_faults)
    with simulated_system(seed, schedule.engine_raised):
        try:
            schedule.play()
        finally:
            schedule.checker.is_closed = True
            schedule.weather.left = 0
            schedule.timeline.unwind()
    return schedule


class Schedule:
    """It is also the orchestrators' clock."""

    entries = 0
    hooks_down_until = 0.0
    was_undone = False

    def __init__(self, seed, most_steps, most_faults):
        self.random, self.world = Random(f"schedule {seed}"), World()
        self.timeline = Timeline.current = Timeline(self.random)
        self.notes = []
        self.plan = draw_plan(seed // SEEDS_A_PLAN, most_steps)
        self.application = application(self.plan, None)
        self.weather = weather.Weather(self.random, most_faults, self.note)
        self.checker = Checker(self.plan, self.world, self.note)
        self.problems = self.checker.problems
        self.processes, self.callers = [], []
        self._report, self._stale_at = None, 0.0
        self._reported = set()  # the attempts whose end their own process has stored
        self._hiccups = Counter()
        self.failures = Counter()  # how often each of the agent's calls has failed
        self.corrected = set()  # the calls that the agent has made in place of mistaken ones

    def now(self):
        return self.timeline.now

    def pause(self, seconds):
        return seconds

    def note(self, text, *values):
        """The values are put into the text only if the story is told."""
        if not self.timeline.over:
            self.notes.append((self.timeline.now, text, values))

    def story(self):
        lines = [repr(self.plan).replace("ToolPlan(", "\n  ToolPlan(")]
        for time, text, values in self.notes:
            lines.append(f"{time - START:9.3f}  {text.format(*values) if text else _stored_text(*values)}")
        return "\n".join(lines)

    def play(self):
        self.ledger = MemoryLedger()
        self.reader = Orchestrator(_DirectConnection(self), clock=self)
        self.people = People(self, self.reader)
        try:
            self._storm()
            self.weather.left = 0
            self.note("the faults stop")
            self._calm()
        except Endless:
            self.checker.fail("stuck", "it never comes to rest")
        except Exception as error:
            self.engine_raised(error)
        for caller in () if self.problems else self.callers:
            self.checker.fail("stuck", f"{caller} waits for ever")

    def _storm(self):
        random, timeline = self.random, self.timeline
        undoes, may_deploy = random.random() < 0.5, True
        self.start("call")
        for _ in range(_STORM_ROUNDS):
            steps = random.choice((5, 15, 40, 200, 200, 200))
            while steps and self.callers and timeline.step():
                steps -= 1
            self.maybe_edit()
            if self.problems:
                return
            if undoes and self.checker.events and (self.checker.status == "completed" or random.random() < 0.05):
                undoes, self.was_undone = False, self.people.undo()
            elif may_deploy and self.checker.status not in FINAL and self.weather.strikes("deploy"):
                may_deploy = False
                deploy(self)
            elif self.callers:
                if random.random() < 0.3:
                    self.start(random.choice(("call", "recover")))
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
            self.start("call")
            return
        report, owner = self.report(), self.ledger.read(RUN).summary.owner
        if not eagerly and owner is None:
            self._expect_notice(report)
        if self.people.attend(report):
            return
        if owner and not (eagerly and self.random.random() < 0.5):
            self.timeline.run_for(LEASE)
        if any(todo.reason == "caller" for todo in report.todo) or (eagerly and self.random.random() < 0.4):
            self.start("call")
            return
        if report.due_at:
            self.timeline.run_for(max(0.0, report.due_at.timestamp() - self.now()) + 0.001)
        self.start("work" if self.random.random() < 0.2 else "recover")

    def _expect_notice(self, report):
        untold = {todo.step for todo in report.todo if todo.step and todo.commands} - self.people.told_of
        if untold and not self.ledger.due(self.now(), notices=True):
            self.checker.fail("stuck", f"{untold} need a person, and on_attention will never be told")

    def _judge_the_end(self):
        report = self.reader.report(RUN)
        # A straggler is known only from its own late outcome. If its process could not store that, nobody can know.
        troubled = [each for each in self.checker.stragglers if each.process.troubled_at >= each.intent["at"]]
        if all((each.process, each.step, each.intent["attempt"]) in self._reported for each in troubled):
            self.checker.audit(report, at_the_end=True)
        gave_up = self.plan.is_scope and self.plan.ending in ("raise", "abort")
        harm = {*self.weather.struck} - {*weather.MILD}
        # A pivot is refused while the failure of a call beside it is open.
        beside_a_pivot = self.world.mistakes and any(tool.pivot for tool in self.plan.tools.values())
        has_cause = harm or self.was_undone or gave_up or self.plan.deadline or (beside_a_pivot and self.plan.parallel)
        # Past a pivot, a person may leave a mistaken call before its correction has been made.
        left = {(step.tool, (step.arguments or {}).get("order")) for step in map(report.steps.get, self.checker.left)}
        left_mistakes = report.status == "closed" and left <= self.world.mistakes
        if report.status != "completed" and not (has_cause or left_mistakes):
            self.checker.fail("needless undoing", f"nothing went wrong for good, and the run is {report.status}")

    def report(self):
        """Every report that is read is also audited. It is read again only if it may have changed."""
        if self._report is None or self._report.revision != len(self.checker.events) or self.now() >= self._stale_at:
            self._audit(self.reader.report(RUN))
        return self._report

    def _audit(self, report):
        self._report = report
        self._stale_at = report.due_at.timestamp() if report.due_at else float("inf")
        if report.status in ("running", "compensating"):
            self._stale_at = 0.0
        self.checker.audit(report)

    def start(self, role, avoid=None):
        able = [each for each in self.processes if each.is_able and each is not avoid]
        if not able or (len(able) == 1 and self.random.random() < 0.2):
            able = [Process(self, len(self.processes))]
            self.processes += able
        self.note("{} starts", Caller(self.random.choice(able), role))

    # What processes and services tell the schedule.

    def returned(self, report):
        self.checker.returned(report)
        is_current = report.revision == len(self.checker.events) and report.status == self.checker.status
        if is_current and self.application.change != "definition missing":  # such a worker adds advice of its own
            self._audit(report)

    def take_over_from(self, process):
        role = self.random.choice(("recover", "recover", "call"))
        self.start("recover" if self.application.change == "definition missing" else role, avoid=process)

    def hiccups(self, step, call):
        """Whether a read fails for a passing reason. A step has fewer hiccups than it has tries."""
        if self._hiccups[step] + 1 >= call.retry or not self.weather.strikes("hiccup"):
            return False
        self._hiccups[step] += 1
        return True

    def stored(self, who, write):
        events = events_of(write)
        was_final = self.checker.status in FINAL
        self.checker.stored(events, write.summary.status, write.lease and write.summary.owner)
        self.notes += [(self.timeline.now, None, (who, event)) for event in events]
        for event in events if self.checker.stragglers else ():
            # Equal calls can share a custom key. A straggler's effect then belongs to whichever step finds it.
            for effect in self.world.effects if event["type"] == "looked_up" and event["kind"] == "action" else ():
                if effect.result == event.get("result"):
                    effect.step = event["step"]
        ended = (each for each in events if each["type"] == "outcome" and each["outcome"] != "overdue")
        self._reported.update((who, each["step"], each["attempt"]) for each in ended)
        if write.summary.status in FINAL and (events or not was_final):
            self.timeline.after(0.02, self.report)
        return events

    def send(self, request, delay):
        request.sent_at = self.now()
        self.checker.sent(request, self.now() + delay)
        request.landing = self.timeline.after(delay, self.land, request)

    def land(self, request):
        request.landing = None
        changed = self.world.land(request, self.now())
        self.note("lands{}: {}", "" if changed else " with no effect", request)
        self.checker.landed(request, changed)

    def maybe_edit(self):
        guarded = [effect for effect in self.world.standing() if effect.tool.guard]
        if guarded and self.weather.strikes("edit"):
            effect = self.random.choice(guarded)
            effect.edit()
            self.note("someone edits the target of {}", effect.step)

    def engine_raised(self, error):
        self.checker.fail("error", "".join(traceback.format_exception(error)))


def _stored_text(who, event):
    hidden = ("at", "type", "step", "kind", "rules", "steps", "worker", "error", "nonce", "leased", "fingerprint")
    hidden += ("confirmed_late", "values", "target", "code", "captured", "note")
    details = {name: value for name, value in event.items() if name not in hidden}
    details |= {name: round(at - START, 3) for name, at in details.items() if type(at) is float and at >= START}
    details |= {"key": event["key"][:8]} if event.get("key") else {}
    subject = f" {event['step']} {event['kind']}" if "step" in event else ""
    return f"  {who} stores {event['type']}{subject} {details}"


class _DirectConnection:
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
