"""Breaks a throw-away copy of the engine in one way at a time. Exits with 1 unless the tests notice each."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
SIMULATION = "tests/simulation/test_simulation.py::test_every_schedule_keeps_the_promises_and_converges"
CORE, BEHAVIOUR = "tests/core/test_attempt_orders.py", "tests/behaviour"
LANDING = f"{BEHAVIOUR}/test_landing_time.py"


class Break(NamedTuple):
    """`sound` must match one place in the package, in whichever file. Its part «in these marks» becomes `broken`.

    So that it outlasts renames and reformatting, `$` in it stands for any dotted name, and a space for any white space.
    `suite` must catch it.
    """

    name: str
    sound: str
    broken: str
    suite: str = SIMULATION

    def places(self, sources):
        pattern = re.escape(self.sound).replace(r"\$", r"[\w.]+").replace(r"\ ", r"\s+")
        pattern = re.compile(pattern.replace("«", "(").replace("»", ")"))
        return [(path, match.span(1)) for path, text in sources.items() for match in pattern.finditer(text)]


# fmt: off
BREAKS = [
    Break("no fencing by the store", "> 0 and «$ in (None, $)»", "True"),
    Break("no lease check after a stall", "> «min($, $.lease / 2)»", "float('inf')"),
    Break("a dead owner's run is never due", "«0.0» if keeps_lease else", "None"),
    Break("intent after the call", "try: «yield from $.commit()» if $.now - $.at >", "pass"),
    Break("a fresh key per attempt", 'if «not $.key and» "idempotency_key" not in', ""),
    Break("unknown treated as failed", 'isinstance($, $.fails_on) else «"unknown"»', '"failed"'),
    Break("a crashed call treated as not made", '("running", "owner_lost"): «("unknown", None)»',
          '("not_applied", "presumed")'),
    Break("unknown calls repeated blindly", "may_repeat and «$.idempotent» and", "True"),
    Break("a late outcome is dropped", '("not_applied", "returned"): «("applied", "reply")»',
          '("not_applied", "reply")', CORE),
    Break("a second effect goes unreported", "«if not $.had_late_news:» return None", "if True:", CORE),
    Break("a person's undoing is credited to a lost attempt", 'if «$.kind == "compensation"» and ($.idempotent',
          "False", CORE),

    Break("no wait before a lookup counts", "elif «asked_at >= $»: $(", "True"),
    Break("no wait before compensating", "max($.at, «$.lands_by»)", "0.0", LANDING),
    Break("a request lands only until its attempt ends", "if «$.lands_until_deadline» else 0.0 def lands_by", "False"),
    Break("a raised settle is ignored", "settle=«max($.settle, $.settle)»", "self.settle", LANDING),
    Break("a gate added by a deploy is ignored", "approval=$.approval «or $.approval»,", ""),
    Break("a retry keeps a refused key", 'if $.history and «proven» and "idempotency_key"', "False"),
    Break("a hiccup is a refusal", '(«$.ending == "transient"» or ($ in', "False"),

    Break("approval reused by an alternative", '«self.action = CallState("action", self.rules.action)»',
          'old, self.action = self.action, CallState("action", self.rules.action); '
          "self.action.approval, self.action.approver = old.approval, old.approver"),
    Break("approval reused at a higher fee", "«Decimal($.cost or 0) <= Decimal($.cost or 0)»", "True"),
    Break("a grant never expires", "is not None and «now >= $.approval.expires_at»:", "False"),

    Break("no reread check", '($, «"reread" in $»),', "False"),
    Break("no guard by the snapshot", "($, «$.guarded_by_snapshot» and", "False"),
    Break("calls on one target overlap", "($, «$.orders_target»),", "False", f"{BEHAVIOUR}/test_targets.py"),
    Break("a target is undone in any order", 'is not None and «$.orders_target»: yield "target"', "False",
          f"{BEHAVIOUR}/test_targets.py"),
    Break("oldest compensated first", "«-»($.succeeded_seq or $.revision)", ""),
    Break("priorities ignored", "return 2, «-$.get($, 0)»", "0"),
    Break("dependents hold nothing up", "if «not free»: return", "False"),
    Break("compensating while a pivot is unknown", "$.pivot is None «and not $.pivots_in_doubt»", "",
          f"{BEHAVIOUR}/test_unknown_pivots.py"),

    Break("any success makes good a scope's failure", "closed = «[$ for $ in $.values() if $ is not $ and $($, $)]»",
          "list(self.open_failures())"),
    Break("a corrected call makes nothing good", "if $ is not $ and «makes_good(step, failure)»]",
          "step.fingerprint == failure.fingerprint"),
]
# fmt: on


def sources_of(package):
    return {path: path.read_text() for path in package.rglob("*.py")}


def stale():
    """The names of the breaks that match no place, or several."""
    sources = sources_of(ROOT / "src/amends")
    return [each.name for each in BREAKS if len(each.places(sources)) != 1]


def first_failure(source, suite):
    """What the suite's first failure says, or None if it passes."""
    paths = os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "pytest", "-x", "-q", "-p", "no:cacheprovider", suite]
    ran = subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": paths}, capture_output=True, text=True)
    if ran.returncode == 0:
        return None
    found = re.search(r"PROBLEM (.*)", ran.stdout) or re.search(r"^FAILED (\S+)", ran.stdout, re.MULTILINE)
    if ran.returncode != 1 or found is None:
        sys.exit(f"pytest did not get as far as a failing test:\n{ran.stdout}{ran.stderr}")
    return found[1]


def try_break(each):
    with tempfile.TemporaryDirectory() as folder:
        sources = sources_of(shutil.copytree(ROOT / "src/amends", Path(folder, "amends")))
        ((path, (start, end)),) = each.places(sources)
        path.write_text(sources[path][:start] + each.broken + sources[path][end:])
        failure = first_failure(folder, each.suite)
    if failure is None:
        return False, "SURVIVED"
    if failure.startswith("error"):
        return False, f"only made the engine raise, so it proves nothing: {failure}"
    return True, f"caught by {each.suite.partition('/test_')[0]}: {failure}"


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation.breaks", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the breaks whose name holds one of these")
    words = parser.parse_args().words
    chosen = [each for each in BREAKS if not words or any(word in each.name for word in words)]
    if not chosen:
        parser.error(f"no break has such a name; they are: {'; '.join(each.name for each in BREAKS)}")
    if names := stale():
        sys.exit(f"These breaks no longer fit the source; mend them in {__file__}: {'; '.join(names)}")
    caught = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for failure in pool.map(partial(first_failure, ROOT / "src"), {each.suite for each in chosen}):
            if failure:
                sys.exit(f"A test fails with nothing broken: {failure}")
        for each, (is_caught, verdict) in zip(chosen, pool.map(try_break, chosen), strict=True):
            caught += is_caught
            print(f"{each.name}: {verdict}", flush=True)
    print(f"{caught} of {len(chosen)} breaks caught")
    return int(caught < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
