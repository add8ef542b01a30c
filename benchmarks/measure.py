"""What every benchmark shares: its options, interleaved rounds, the disk's own limit, and the tables it prints."""

import argparse
import gc
import resource
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar

Name = TypeVar("Name", bound=Hashable)
Figure = TypeVar("Figure")

ROUNDS = 5
MOST_WARMING_ROUNDS = 100
UNAVAILABLE = 77  # the exit status of a benchmark that lacks a program or package


@dataclass(frozen=True)
class Options:
    quick: bool
    dir: Path

    @property
    def rounds(self) -> int:
        return 1 if self.quick else ROUNDS

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """Make an empty folder on the disk under test, and remove it afterwards."""
        with tempfile.TemporaryDirectory(prefix="amends-bench-", dir=self.dir) as name:
            yield Path(name).resolve()


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--quick", action="store_true", help="one tiny round: shows that it runs, measures nothing")
    # Not the system's temporary folder, which is often in memory, where a sync costs nothing.
    result.add_argument("--dir", type=_folder, default=".", help="a folder on the disk to measure (default: here)")
    return result


def options(description: str | None, argv: Sequence[str] | None = None) -> Options:
    parsed = parser(description).parse_args(argv)
    return Options(parsed.quick, parsed.dir)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text).resolve()


def unavailable(what: str) -> NoReturn:
    """Say what this benchmark lacks, and end with the status that tells that from a failure."""
    print(f"Not measured: this needs {what}.\n", flush=True)
    raise SystemExit(UNAVAILABLE)


def seconds_each(work: Callable[[], object], times: int = 1) -> float:
    """Call `work` that many times, and return the mean seconds of a call."""
    start = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - start) / times


def interleaved(contenders: Mapping[Name, Callable[[], Figure]], rounds: int) -> dict[Name, list[Figure]]:
    """Return what each contender returns in each round, so that its set-up can stay out of its timing.

    They take turns, each round in another order, so that a machine that speeds up or slows down favours none.
    """
    names = list(contenders)
    figures: dict[Name, list[Figure]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()
            figures[name].append(contenders[name]())
    return figures


def medians(contenders: Mapping[Name, Callable[[], float]], rounds: int) -> dict[Name, float]:
    return {name: statistics.median(figures) for name, figures in interleaved(contenders, rounds).items()}


def warm_up(contenders: Mapping[Name, Callable[[], object]], options: Options, folder: Path | None = None) -> None:
    """Run a round that does not count, and more until each SQLite file in `folder` is past its first checkpoint.

    Until then every sync also grows the file's WAL, and takes about twice as long.
    """
    if options.quick:
        return
    for _ in range(MOST_WARMING_ROUNDS):
        interleaved(contenders, 1)
        if folder is None or all(map(is_reused, folder.glob("*-wal"))):
            return
    raise RuntimeError(f"a SQLite file in {folder} had no checkpoint in {MOST_WARMING_ROUNDS} rounds")


def is_reused(wal: Path) -> bool:
    """Whether commits have gone back to the start of that WAL, as the count of checkpoints in its header shows."""
    with wal.open("rb") as file:
        return any(file.read(16)[12:])


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


@contextmanager
def bare_commits(path: Path, size: int = 300) -> Iterator[Callable[[], None]]:
    """Yield a function that durably appends one row of `size` bytes: the least that any SQLite ledger must do.

    The file is past its first checkpoint already.
    """
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("PRAGMA synchronous=OFF")
        database.execute("CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY, body TEXT)")
        row = ("x" * size,)

        def commit() -> None:
            database.execute("INSERT INTO events (body) VALUES (?)", row)

        while not is_reused(Path(f"{path}-wal")):
            commit()
        database.execute("PRAGMA synchronous=FULL")
        commit()  # It syncs what the warming left unsynced.
        yield commit


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{number(seconds / scale)} {unit}"
    return f"{number(seconds / 1e-6)} µs"


def ratio(value: float, base: float) -> str:
    return f"{value / base:.2f}x"


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], note: str = "") -> None:
    """Print a Markdown table under a heading, padded so that it reads well on a terminal too."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
    print(f"### {title}\n", *lines, f"\n{note}\n" if note else "", sep="\n", flush=True)
