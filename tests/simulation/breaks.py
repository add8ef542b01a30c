"""Breaks a throw-away copy of the engine in one way at a time. Exits with 1 unless the suite notices each."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SUITES = {
    "simulation": "tests/simulation/test_simulation.py::test_every_schedule_keeps_the_promises_and_converges",
    "behaviour tests": "tests/behaviour",
}


class Break(NamedTuple):
    name: str
    file: str
    sound: str
    broken: str


# fmt: off
BREAKS = [
    Break("no fencing by the store", "ledger/protocol.py", " and mine.owner in (None, owner)", ""),
    Break("no lease check after a stall", "engine/attempt.py", "> run.settings.lease / 2:", "> float('inf'):"),
    Break("no settle before a lookup counts", "engine/attempt.py",
          "counts = run.now >= call.settles_at and call.running is None", "counts = call.running is None"),
    Break("no settle before compensating", "core/moves.py", "not_before=step.action.settles_at", "not_before=0.0"),
    Break("a fresh key per attempt", "engine/gates.py", "if not self.key:\n",
          "if call.attempts:\n            self.key = f'{self.key}+'\n        if not self.key:\n"),
    Break("unknown treated as failed", "definition/step_job.py",
          'self.call.fails_on) else "unknown"', 'self.call.fails_on) else "failed"'),
    Break("a crashed call treated as not made", "engine/attempt.py", 'outcome="unknown",', 'outcome="transient",'),
    Break("a refusal clears earlier doubt", "core/call.py",
          "self.doubts = tuple(doubt for doubt in self.doubts if doubt != outcome.attempt)", "self.doubts = ()"),
    Break("unknown calls repeated blindly", "core/moves.py",
          "not has_lookup and call.rules.idempotent and", "not has_lookup and"),
    Break("intent after the call", "engine/attempt.py", "    try:\n        yield from run.commit()\n", "    try:\n"),
    Break("approval reused by an alternative", "core/step.py", 'self.action = CallState("action", self.rules.action)',
          'old, self.action = self.action, CallState("action", self.rules.action)\n'
          "        self.action.approval, self.action.approver = old.approval, old.approver"),
    Break("approval reused at a higher fee", "engine/gates.py",
          " and Decimal(self.cost or 0) <= Decimal(granted.cost or 0):", ":"),
    Break("a grant never expires", "engine/gates.py", "and now >= call.approval.expires_at:", "and False:"),
    Break("no reread check", "engine/gates.py", "            yield from self._reread()", "            pass"),
    Break("oldest compensated first", "core/agenda.py",
          "-(step.succeeded_seq or step.revision)", "(step.succeeded_seq or step.revision)"),
    Break("priorities ignored", "core/agenda.py", "-self._priorities.get(name, 0)", "0"),
    Break("dependents hold nothing up", "core/moves.py", "    if not free:\n        return HELD\n", ""),
    Break("compensating while a pivot is unknown", "core/state.py",
          "self.pivot is None and not self.pivots_in_doubt", "self.pivot is None"),
    Break("a late outcome is dropped", "runtime/flight.py",
          "                request.late(reply)\n", "                request.late(Reply('failed'))\n"),
    Break("any success makes good a scope's failure", "core/state.py",
          "self._failures.pop(step.fingerprint, {})", "self._failures.pop(next(iter(self._failures), ''), {})"),
    Break("a second effect goes unreported", "core/moves.py", "and call.surplus:", "and False:"),
    Break("a dead owner's run is never due", "runtime/live.py",
          "0.0 if keeps_lease else due(agenda)", "None if keeps_lease else due(agenda)"),
]
# fmt: on


def stale(source):
    return [each.name for each in BREAKS if (source / each.file).read_text().count(each.sound) != 1]


def first_failure(copy, suite):
    """What the suite's first failure says, or None if it passes."""
    paths = os.pathsep.join([str(copy / "src"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", suite]
    environment = {**os.environ, "PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}
    ran = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if ran.returncode == 0:
        return None
    found = re.search(r"PROBLEM (.*)", ran.stdout) or re.search(r"^FAILED (\S+)", ran.stdout, re.MULTILINE)
    if ran.returncode != 1 or found is None:
        sys.exit(f"pytest did not get as far as a failing test:\n{ran.stdout}{ran.stderr}")
    return found[1]


def try_break(copy, each):
    path = copy / "src/amends" / each.file
    sound = path.read_text()
    path.write_text(sound.replace(each.sound, each.broken))
    try:
        for name, suite in SUITES.items():
            if failure := first_failure(copy, suite):
                if failure.startswith("error"):
                    return False, f"only made the engine raise, so it proves nothing: {failure}"
                return True, f"caught by the {name}: {failure}"
        return False, "SURVIVED"
    finally:
        path.write_text(sound)


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation.breaks", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the breaks whose name holds one of these")
    words = parser.parse_args().words
    chosen = [each for each in BREAKS if not words or any(word in each.name for word in words)]
    if not chosen:
        parser.error(f"no break has such a name; they are: {'; '.join(each.name for each in BREAKS)}")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("src", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if names := stale(copy / "src/amends"):
            sys.exit(f"These breaks no longer fit the source; mend them in {__file__}: {'; '.join(names)}")
        if failure := first_failure(copy, SUITES["simulation"]):
            sys.exit(f"The simulation fails with nothing broken: {failure}")
        caught = 0
        for each in chosen:
            is_caught, verdict = try_break(copy, each)
            caught += is_caught
            print(f"{each.name}: {verdict}", flush=True)
    print(f"{caught} of {len(chosen)} breaks caught")
    return int(caught < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
