"""The time to import amends and to list runs from the shell, against importing what it depends on."""

import compileall
import subprocess
import sys
from functools import partial
from pathlib import Path

import amends
from benchmarks import measure, planting

BASE = "the dependencies"


def main() -> None:
    options = measure.options(__doc__)
    compileall.compile_dir(Path(amends.__file__).parent, quiet=1)  # as pip has done for the dependencies
    with options.folder() as folder:
        planting.plant_finished(folder / "ledger", options.size(1_000, 3))
        commands = {
            "Python alone": ["-c", "pass"],
            BASE: ["-c", "import msgspec, structlog, tenacity; from pydantic import BaseModel"],
            "`import amends`": ["-c", "import amends"],
            "`amends runs`": ["-m", "amends", "runs", "--ledger", str(folder / "ledger")],
        }
        turns = {
            name: partial(
                measure.seconds_each,
                partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True),
                options.size(3, 1),
            )
            for name, arguments in commands.items()
        }
        measure.warm_up(turns, options)
        found = measure.medians(turns, options.rounds)
    measure.table(
        "Starting up",
        ["a new process with", "time", "against the dependencies"],
        [[name, measure.duration(each), measure.ratio(each, found[BASE])] for name, each in found.items()],
        "These are msgspec, structlog, tenacity and pydantic's `BaseModel`;"
        " `import pydantic` alone loads next to nothing.",
    )


if __name__ == "__main__":
    main()
