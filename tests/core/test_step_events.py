"""Events can add a step to a saga, and can turn one step back while the rest of the run keeps its direction."""

import pytest

from amends.core import events as ev
from amends.core.scheduler import Scheduler
from amends.core.spec import CallSpec, StepSpec
from amends.core.state import fold
from amends.core.status import follow_up, status


def rules(tool, **options):
    return StepSpec(tool=tool, action=CallSpec(), compensation=CallSpec(), **options)


class Run:
    """A saga in the core alone, all of whose calls succeed."""

    def __init__(self, *tools):
        self.events = [ev.Started(at=0, nonce="n", saga="trip", version=1, steps={each.tool: each for each in tools})]
        self.scheduler = Scheduler(fold("r", self.events))
        self.attempts = {}

    def apply(self, event):
        self.events.append(event)
        self.scheduler.state.apply(event)

    def play(self, most=10):
        """Makes the calls that are due, and returns them, such as "+flight -flight"."""
        made = []
        while len(made) < most and (step := self.scheduler.current().first()):
            move = self.scheduler.ready[step.name]
            assert move.what == "attempt"
            self.attempts[step.name] = self.attempts.get(step.name, 0) + 1
            call = {"at": 0, "step": step.name, "kind": move.kind, "attempt": self.attempts[step.name]}
            self.apply(ev.Intent(**call, key=f"{step.name} {move.kind}", worker="w"))
            self.apply(ev.Outcome(**call, outcome="succeeded"))
            made.append(("+" if move.kind == "action" else "-") + step.name)
        while event := follow_up(self.scheduler, 0):
            self.apply(event)
        assert status(self.scheduler) == status(Scheduler(fold("r", self.events))), "a reader sees another status"
        return " ".join(made)

    def turn_back(self, step):
        self.apply(ev.StepTurnedBack(at=0, step=step, by="ops"))

    def add(self, step):
        self.apply(ev.StepAdded(at=0, step=step, tool=step, rules=rules(step), deferred=True))

    @property
    def finished(self):
        return self.scheduler.state.finished


@pytest.fixture
def trip():
    return Run(rules("flight"), rules("hotel"), rules("car"))


def test_a_step_that_is_turned_back_is_compensated_alone(trip):
    assert (trip.play(), trip.finished) == ("+flight +hotel +car", "completed")
    trip.turn_back("hotel")
    assert trip.finished is None
    assert (trip.play(), trip.finished) == ("-hotel", "completed")


def test_the_rest_of_a_run_goes_on_past_a_step_that_is_turned_back(trip):
    assert trip.play(most=1) == "+flight"
    trip.turn_back("flight")
    assert (sorted(trip.play().split()), trip.finished) == (["+car", "+hotel", "-flight"], "completed")


def test_a_step_that_is_turned_back_before_it_began_is_never_made(trip):
    trip.turn_back("hotel")
    assert (trip.play(), trip.finished) == ("+flight +car", "completed")


def test_a_run_that_turns_back_later_compensates_only_the_rest(trip):
    trip.play()
    trip.turn_back("hotel")
    trip.play()
    trip.apply(ev.TurnedBack(at=0, by="ops"))
    assert (trip.play(), trip.finished) == ("-car -flight", "compensated")


def test_steps_that_are_turned_back_together_keep_their_dependencies():
    run = Run(rules("flight", priority=9), rules("seat", depends_on=("flight",)), rules("car"))
    run.play()
    run.turn_back("flight")
    run.turn_back("seat")
    assert run.play() == "-seat -flight"


def test_an_added_step_is_made_in_its_turn(trip):
    assert trip.play(most=1) == "+flight"
    trip.add("visa")
    assert (trip.play(), trip.finished) == ("+hotel +car +visa", "completed")


def test_an_added_step_reopens_a_completed_saga_and_is_compensated_with_it(trip):
    trip.play()
    trip.add("visa")
    assert trip.finished is None
    assert (trip.play(), trip.finished) == ("+visa", "completed")
    trip.apply(ev.TurnedBack(at=0, by="ops"))
    assert (trip.play(), trip.finished) == ("-visa -car -hotel -flight", "compensated")


def test_a_step_that_is_added_to_a_run_going_back_is_never_made(trip):
    trip.play(most=1)
    trip.apply(ev.TurnedBack(at=0, by="ops"))
    trip.add("visa")
    assert (trip.play(), trip.finished) == ("-flight", "compensated")
