"""Durability, counted: the sync calls that the kernel sees for each saga."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import measure, rivals
from benchmarks.peers import BARE, CONTENDERS, ROWS
from benchmarks.workload import World

SYNCS = ("fsync", "fdatasync", "msync")
LABELS = ("sync", "sync, failing", "sync with timeouts", "async", "async, 64 at once")
_CHILD = "import sys; from benchmarks.syncs import traced; traced(*sys.argv[1:])"
_MARK = "getppid"  # a call that nothing else here makes, to set the sagas apart from opening and closing


def traced(name: str, label: str, sagas: str, folder: str) -> None:
    world, left = World(ROWS[label]), iter(range(int(sagas)))
    with CONTENDERS[name](Path(folder, "store"), world) as contender:
        os.getppid()
        contender(lambda: next(left, None) is not None)
        os.getppid()
    world.check(int(sagas))


def syncs_each(options: measure.Options, name: str, label: str) -> float:
    sagas = max(options.size(100, 4), ROWS[label].at_once * options.size(4, 1))
    with options.folder() as folder:
        trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", folder / "trace"]
        calls = f"trace={','.join(SYNCS)},connect,{_MARK}"
        subprocess.run([*trace, "-e", calls, sys.executable, "-c", _CHILD, name, label, str(sagas), folder], check=True)
        text = (folder / "trace").read_text()
    if "AF_INET" in text:
        raise AssertionError(f"{name} opened a network connection")
    _, during, _ = text.split(f" {_MARK}(")
    return sum(during.count(f" {call}(") for call in SYNCS) / sagas


def main() -> None:
    options = measure.options(__doc__)
    if not shutil.which("strace"):
        measure.unavailable("the program `strace` on PATH")
    rivals.require()
    names = [name for name in CONTENDERS if name != BARE]
    found = {(name, label): syncs_each(options, name, label) for label in LABELS for name in names}
    measure.table(
        "Sync calls for each saga",
        ["work", "calls + 1", *names],
        [[label, ROWS[label].commits, *(f"{found[name, label]:.2f}" for name in names)] for label in LABELS],
        f"Calls of {', '.join(SYNCS)}, counted by strace. A sync before each call and one after the last make"
        " calls + 1. Checkpoints add a fraction, and sagas that run at once share syncs. safeact opens a connection"
        " for each commit, and SQLite then syncs the folder too.",
    )
    for label in LABELS:
        if found["amends", label] < ROWS[label].commits / ROWS[label].at_once:
            raise AssertionError(f"amends made too few syncs to be durable: {label}")


if __name__ == "__main__":
    main()
