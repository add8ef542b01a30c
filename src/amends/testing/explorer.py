"""Choosing schedules, and judging what each leaves in the world."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from amends import DefinitionError, InvalidInput
from amends.testing.case import Case, Check
from amends.testing.findings import Exploration, Finding, diff
from amends.testing.play import Play
from amends.testing.process import MOST_TRIES
from amends.testing.schedule import REFUSAL, UNDO, Faults
from amends.testing.timeline import Loops

MakeCase = Callable[[], Case | Awaitable[Case]]


def explore(make_case: MakeCase, *, pairs: bool = False, replay: Sequence[str] | None = None) -> Exploration:
    """Runs a fresh `make_case()` under each fault at each action, compensation and approval.

    `pairs` follows each fault with every other. `replay` runs only that schedule, as a finding names it.
    """
    if not callable(make_case):
        raise DefinitionError("explore takes a function that returns a new Case each time, as in explore(make_case)")
    if pairs and replay is not None:
        raise InvalidInput("explore: replay runs one schedule, so it cannot go with pairs")
    with closing(Loops()) as loops:
        explorer = _Explorer(make_case, loops)
        if explorer.plain.report.status != "completed":
            explorer.judge(explorer.plain)
        elif replay is not None:
            explorer.replay((replay,) if isinstance(replay, str) else tuple(replay))
        else:
            explorer.search(pairs)
    return Exploration(explorer.judged, _shortest_first(explorer.problems), _shortest_first(explorer.needs_person))


def _shortest_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (len(finding.faults), len(finding.history)))


class _Explorer:
    def __init__(self, make_case: MakeCase, loops: Loops) -> None:
        self._make_case, self._loops = make_case, loops
        self.judged = 0
        self.problems: list[Finding] = []
        self.needs_person: list[Finding] = []
        self.plain = self._play(())
        self._completed_states = {frozenset(self.plain.detours): self.plain.end}

    def _play(self, faults: Faults) -> Play:
        case = self._loops.call(self._make_case)
        if not isinstance(case, Case):
            raise DefinitionError(f"make_case must return a Case, not {case!r}")
        return Play(case, faults, self._loops)

    def replay(self, faults: Faults) -> None:
        play = self._play(faults)
        if missed := [fault for fault in faults if fault not in play.struck]:
            points = "; ".join(point.name for point in play.points)
            raise InvalidInput(f"replay: the run met no {missed[0]!r}. It passed: {points}")
        self.judge(play)

    def search(self, pairs: bool) -> None:
        """Tries each point's faults on top of the first schedule to reach it: a compensation needs an earlier fault."""
        self._check_repeatable()
        queue: deque[tuple[Faults, bool]] = deque([((), False)])  # Each schedule comes with whether it is a pair.
        tried: set[frozenset[str]] = set()
        reached: set[str] = set()
        later_pairs: list[Faults] = []
        changed = False
        while queue:
            faults, is_pair = queue.popleft()
            if frozenset(faults) not in tried:
                tried.add(frozenset(faults))
                play = self._play(faults) if faults else self.plain
                changed |= play.changed
                self.judge(play)
                queue += (((*faults, fault), is_pair) for fault in _last_moment_to_turn_back(play))
                for point in () if is_pair or play.endless else play.later_points:
                    if not point.is_repeat and point.name not in reached:
                        reached.add(point.name)
                        queue += (((*faults, fault), False) for fault in point.faults)
                    elif pairs:
                        later_pairs += ((*faults, fault) for fault in point.faults)
            if not queue:
                queue, later_pairs = deque((pair, True) for pair in later_pairs), []
        if not (changed or self.plain.case.completed or self.plain.case.compensated):
            raise DefinitionError(
                f"observe() returned {self.plain.start!r} whatever was done, so it can show no problem;"
                " return the state that the steps change"
            )

    def _check_repeatable(self) -> None:
        first, again = self.plain, self._play(())
        states = (first.start, first.end), (again.start, again.end)
        if first.case.completed is None and states[0] != states[1]:
            before_or_after = 0 if first.start != again.start else 1
            raise DefinitionError(
                "two runs without a fault gave different states. make_case() must make a new world each time, and"
                " observe() must return plain values, without random ids or times.\n"
                + diff(states[0][before_or_after], states[1][before_or_after], ("first run", "second run"))
            )

    def judge(self, play: Play) -> None:
        self.judged += 1
        report = play.report
        if problem := self._problem(play):
            self.problems.append(Finding(play.faults, *problem, report, play.history))
        elif report.status == "needs_attention":
            asked = " ".join(todo.text for todo in report.todo)
            self.needs_person.append(Finding(play.faults, asked, "", report, play.history))

    def _problem(self, play: Play) -> tuple[str, str] | None:
        report, case = play.report, play.case
        if play.endless:
            return f"{play.endless} was tried {MOST_TRIES} times, with no end in sight", "\n".join(play.errors.values())
        if not play.faults and report.status != "completed":
            return f"the run must complete, but is {report.status}", "\n\n".join([str(report), *play.errors.values()])
        if report.status == "completed":
            return self._compare(play, case.completed, self._completed_state(play), "a run without faults leaves")
        if report.status == "compensated":
            return self._compare(play, case.compensated, play.start, "it started from")
        if report.status != "needs_attention" or any(todo.reason == "definition" for todo in report.todo):
            return f"the run stays {report.status}. {' '.join(todo.text for todo in report.todo)}", str(report)
        stuck = {todo.step for todo in report.todo}
        for (step, kind, hook), error in play.errors.items():
            refused = kind == "action" and step in report.failed
            if step in stuck and not refused:
                call = step if kind == "action" else f"undoing {step}"
                return f"{call if hook == 'attempt' else f'the {hook} for {call}'} failed, though not by a fault", error
        return None

    def _completed_state(self, play: Play) -> Any:
        """Returns the state to expect. A run that did without an action is compared with one where it was refused."""
        route = frozenset(play.detours)
        if route not in self._completed_states:
            model = play if route == set(play.faults) else self._play(play.detours)
            self._completed_states[route] = (model if model.report.status == "completed" else self.plain).end
        return self._completed_states[route]

    def _compare(self, play: Play, check: Check | None, expected: Any, what: str) -> tuple[str, str] | None:
        try:
            answer = play.end == expected if check is None else self._loops.call(partial(check, play.end, expected))
            if answer is None or answer:
                return None
            wrong = f"the state is not what {what}" if check is None else f"its check returned {answer!r}"
        except AssertionError as error:
            wrong = ": ".join(["its check failed", *str(error).splitlines()[:1]])
        return f"the run is {play.report.status}, but {wrong}", diff(expected, play.end)


def _last_moment_to_turn_back(play: Play) -> Iterator[str]:
    """Yields the latest fault that turns the run back, so that every step is compensated in some schedule.

    That includes the last step, and whatever a lookup found or an alternative made.
    """
    if play.report.status != "completed" or UNDO in play.faults:
        return
    steps = play.report.steps
    made = (point for point in play.points if point.is_pivot and steps[point.step].tool == point.tool)
    pivot = next((point for point in made if steps[point.step].status == "succeeded"), None)
    if pivot is None:
        yield UNDO
    elif pivot in play.later_points and not pivot.is_repeat:
        yield pivot.fault(REFUSAL)
