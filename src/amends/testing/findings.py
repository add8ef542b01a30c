"""What an exploration found, and its text."""

from dataclasses import dataclass, field
from difflib import unified_diff
from pprint import pformat
from textwrap import indent
from typing import Any

from amends import Entry, Report
from amends.adapters import printable

_MOST_LISTED = 10


@dataclass(frozen=True)
class Finding:
    """The outcome of one schedule. `faults` is what `explore(replay=)` takes."""

    faults: tuple[str, ...]
    summary: str
    detail: str = field(repr=False)  # It is a diff of the state, or a traceback.
    report: Report = field(repr=False)
    history: list[Entry] = field(repr=False)

    def __str__(self) -> str:
        return printable(f"{', then '.join(self.faults) or 'no fault'}: {self.summary}")


@dataclass(frozen=True)
class Exploration:
    """What `explore` found. Each list has the shortest schedule first. A run that needs a person is not a problem."""

    schedules: int
    problems: list[Finding]
    needs_person: list[Finding]

    def __str__(self) -> str:
        lines = [
            f"Schedules: {self.schedules}. Problems: {len(self.problems)}. Need a person: {len(self.needs_person)}."
        ]
        for heading, findings in (("Problems:", self.problems), ("Need a person:", self.needs_person)):
            lines += [heading, *(f"  {finding}" for finding in findings)] if findings else []
        return "\n".join(lines)

    def assert_clean(self) -> None:
        """Raises `AssertionError` with the shortest failing schedule, a diff, and how to replay it."""
        __tracebackhide__ = True
        if not self.problems:
            return
        first, *others = self.problems
        parts = [
            f"{len(self.problems)} of {self.schedules} schedules failed. The shortest:\n  {first}",
            "\n".join(map(printable, first.detail.rstrip().split("\n"))),
            "What happened:\n" + indent("\n".join(entry.text for entry in first.history), "  "),
            f"To replay it:\n  explore(make_case, replay={list(first.faults)!r}).assert_clean()",
        ]
        if others:
            more = [f"  and {len(others) - _MOST_LISTED} more"] if len(others) > _MOST_LISTED else []
            parts.append("\n".join(["Also:", *(f"  {each}" for each in others[:_MOST_LISTED]), *more]))
        raise AssertionError("\n\n".join(filter(None, parts)))


def diff(expected: Any, found: Any, names: tuple[str, str] = ("expected", "found")) -> str:
    before, after = (pformat(state, width=80).splitlines() for state in (expected, found))
    return "\n".join(line for line in unified_diff(before, after, *names, lineterm="") if not line.startswith("@@"))
