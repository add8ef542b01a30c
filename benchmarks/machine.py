"""What the other figures were measured on."""

import os
import platform
import sqlite3
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks import measure

PAGE = bytes(4096)


def processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def versions() -> str:
    found = [f"Python {platform.python_version()}", f"SQLite {sqlite3.sqlite_version}"]
    for name in ("amends", "pydantic", "safeact", "agent-saga", "dbos"):
        with suppress(PackageNotFoundError):
            found.append(f"{name} {version(name)}")
    return ", ".join(found)


def main() -> None:
    options = measure.options(__doc__)
    times = options.size(1_000, 5)

    def sync(offset: int) -> None:
        os.pwrite(file.fileno(), PAGE, offset)
        os.fsync(file.fileno())

    with (
        options.folder() as folder,
        open(folder / "pages", "wb", buffering=0) as file,
        measure.bare_commits(folder / "bare") as commit,
    ):
        turns = {
            "one sync, of a page written over": lambda: measure.seconds_each(lambda: sync(0), times),
            "one sync, of a page appended": lambda: measure.seconds_each(
                lambda: sync(file.seek(0, os.SEEK_END)), times
            ),
            "one bare SQLite commit": lambda: measure.seconds_each(commit, times),
        }
        measure.warm_up(turns, options)
        found = measure.medians(turns, options.rounds)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    measure.table(
        "The machine",
        ["what", "found"],
        [
            ["processor", f"{processor()}, {os.cpu_count()} cores"],
            ["memory", f"{memory / 2**30:.0f} GiB"],
            ["system", f"{platform.system()} {platform.machine()}"],
            ["versions", versions()],
            *([name, measure.duration(each)] for name, each in found.items()),
        ],
        "The slower a sync, the closer each contender comes to its count of syncs, and the less its own code matters.",
    )


if __name__ == "__main__":
    main()
