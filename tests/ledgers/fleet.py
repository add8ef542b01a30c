"""A worker process, and its saga: `python -m ledgers.fleet URL JOURNAL`.

The services ignore idempotency keys. Each appends what it did to one file, which is the outside world.
"""

import sys
import time
from collections import defaultdict
from pathlib import Path

from amends import Compensation, Failed, Orchestrator, Saga, current

LEASE = 1.0
# A frozen worker's call must land within timeout + settle of its intent, or no lookup could be trusted.
CALL = {"timeout": 7, "settle": 3, "retry": 10}


def is_sold_out(run_id: str) -> bool:
    return int(run_id) % 4 == 0


def story_of(run_id: str) -> tuple[str, list[str]]:
    """The only right ending of that run: its status and its effects."""
    if is_sold_out(run_id):
        return "compensated", ["+flight", "+hotel", "-hotel", "-flight"]
    return "completed", ["+flight", "+hotel", "+car"]


def read(journal: Path) -> dict[str, list[str]]:
    """Effects by run id. Lookups are listed under "?"."""
    effects = defaultdict(list)
    for line in journal.read_text().split("\n")[:-1]:
        run_id, effect = line.split()
        effects[run_id].append(effect)
    return effects


def saga_for(journal: Path) -> Saga:
    def note(line: str) -> None:
        with journal.open("a") as file:
            file.write(f"{line}\n")

    def service(effect: str) -> dict:
        def call() -> None:
            run_id = current().run_id
            if effect == "+car" and is_sold_out(run_id):
                raise Failed("sold out")
            time.sleep(0.01)  # so that kills come both before and after the effect
            note(f"{run_id} {effect}")
            time.sleep(0.01)

        def lookup() -> bool | None:
            note(f"? {effect}")
            return f"{current().run_id} {effect}\n" in journal.read_text() or None

        return {"call": call, "lookup": lookup}

    saga = Saga("trip")
    for name in ("flight", "hotel", "car"):
        do, undo = service(f"+{name}"), service(f"-{name}")
        compensation = Compensation(undo["call"], lookup=undo["lookup"], **CALL)
        saga = saga.step(name, do["call"], lookup=do["lookup"], compensate=compensation, **CALL)
    return saga


if __name__ == "__main__":
    Orchestrator(sys.argv[1], sagas=[saga_for(Path(sys.argv[2]))], lease=LEASE).work(concurrency=32)
