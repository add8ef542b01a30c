"""Runs the benchmarks, each in a process of its own, and prints their tables as Markdown."""

import subprocess
import sys
import time

from benchmarks import measure

NAMES = (
    "machine", "peers", "syncs", "overhead", "framework_calls", "contention", "long_runs", "growth", "crowds",
    "large_ledger", "audit", "worker", "startup", "postgres", "temporal", "console_pages",
)  # fmt: skip


def main() -> int:
    parser = measure.parser(__doc__)
    parser.prog = "python -m benchmarks"
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)} (default: all)")
    given = parser.parse_intermixed_args()
    if unknown := [name for name in given.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from: {', '.join(NAMES)}")
    flags = ["--dir", str(given.dir), *(["--quick"] if given.quick else [])]
    if given.quick:
        print("A quick run shows that the benchmarks work. Its figures mean nothing.\n", flush=True)
    statuses = {}
    for name in given.names or NAMES:
        start = time.monotonic()
        statuses[name] = subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *flags]).returncode
        print(f"({name}: {time.monotonic() - start:.0f} s)\n", file=sys.stderr)
    if lacking := [name for name, status in statuses.items() if status == measure.UNAVAILABLE]:
        print(f"Not measured, for want of a program or package named above: {', '.join(lacking)}.")
    if failed := [name for name, status in statuses.items() if status not in (0, measure.UNAVAILABLE)]:
        print(f"Failed: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
