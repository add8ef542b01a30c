"""A worker and a caller of the release that wrote format 1: `python -m` it with ADDRESS QUEUE CASE BOOKS.

It is run with that release's wheel on its path. Each line that it reads names a method of its orchestrator and the
arguments, and it answers with the report. The tests import `CASES`, so that both releases serve the same sagas.
"""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path

from amends import Compensation, Failed, Saga, Transient
from support.world import BUSY, LOST_REPLY, PAUSED, REFUSED, Fault, World, raising

LONG = [f"step{number}" for number in range(8)]
LARGE = 900_000
KILLED_AFTER = Fault(then=lambda: os.kill(os.getpid(), signal.SIGKILL))


def _large(world):
    def write(letter):
        def erase(result):
            assert result == letter * LARGE
            world.remove(f"{letter}-1", letter)

        return {"run": lambda: world.create(letter, letter) and letter * LARGE, "compensate": erase}

    saga = Saga("trip").step("a", **write("a")).step("b", **write("b"))
    return world.saga("hotel", saga, hotel={"approval": True})


def _snapshot(world):
    def restore(snapshot):
        world.remove(f"{snapshot}-1", "restore")

    def refuse():
        raise Failed("no")

    undo = Compensation(restore, cost=5)
    saga = Saga("trip").step("edit", world.action("edit"), snapshot=lambda: "edit", compensate=undo)
    return world.saga("hotel", saga, hotel={"check": refuse})


def _until_told(world):
    while not world._file.with_name("go").exists():
        time.sleep(0.02)


# Each case is a saga, and the faults that its calls meet under the earlier release.
CASES = {
    "plain": (lambda world: world.saga("flight hotel"), {}),
    "approval": (lambda world: world.saga("flight hotel car", hotel={"approval": True}), {}),
    "parallel": (
        lambda world: world.saga("a b c", Saga("trip", parallel=True), a={"approval": True}, c={"approval": True}),
        {"b": [BUSY]},
    ),
    "timer": (lambda world: world.saga("flight hotel"), {"hotel": [raising(lambda: Transient("no", retry_after=4))]}),
    "paused": (lambda world: world.saga("flight hotel"), {"hotel": [PAUSED]}),
    "unknown": (lambda world: world.saga("flight hotel"), {"hotel": [LOST_REPLY]}),
    "killed": (lambda world: world.saga("flight hotel car", hotel={"lookup": world.lookup}), {"hotel": [KILLED_AFTER]}),
    "killed undoing": (
        lambda world: world.saga("flight hotel car", hotel={"undo": {"lookup": world.lookup}}),
        {"car": [REFUSED], "undo hotel": [KILLED_AFTER]},
    ),
    "slow": (lambda world: world.saga("flight hotel car", car={"approval": True}), {"hotel": _until_told}),
    "snapshot": (_snapshot, {}),
    "long": (lambda world: world.saga(" ".join([*LONG, "last"]), last={"approval": True}), {"step5": [BUSY]}),
    "large": (_large, {}),
    "key": (
        lambda world: world.saga(
            "flight hotel", flight={"idempotency_key": lambda item: item}, hotel={"approval": True}
        ),
        {},
    ),
}


async def main(address, queue, case, books, flags=""):
    from temporalio.client import Client
    from temporalio.worker import Worker

    import amends
    from amends.integrations.temporal import AmendsPlugin, TemporalOrchestrator

    from .cluster import with_scrambling_codec

    assert ".whl" in amends.__file__
    (world := World()).keep_on_disk(Path(books))
    build, faults = CASES[case]
    for service, script in faults.items():
        world.script(service, *([Fault(then=lambda wait=script: wait(world))] if callable(script) else script))
    saga, client = build(world), await Client.connect(address)
    client = with_scrambling_codec(client) if flags == "codec" else client
    orchestrator = TemporalOrchestrator(client, queue)
    plugin = AmendsPlugin([saga], lease=3, on_attention=lambda report: None)
    served = f"{queue}-unused" if flags == "no worker" else queue
    async with Worker(client, task_queue=served, plugins=[plugin], no_remote_activities=flags == "no activities"):
        print(flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            method, args, options = json.loads(line)
            args = [saga, *args] if method in ("run", "start") else args
            answer = await getattr(orchestrator, f"a{method}")(*args, **options)
            print(json.dumps(answer) if method == "start" else answer.model_dump_json(), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
