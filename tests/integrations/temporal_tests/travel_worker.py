"""A worker process to kill: `python travel_worker.py ADDRESS QUEUE FAULT FOLDER TIMEOUT`."""

import asyncio
import os
import signal
import sys
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker

from amends.define import call
from amends.integrations.temporal import AmendsPlugin
from examples.travel_booking.faults import FAULTS, CardDeclined, Fault
from examples.travel_booking.saga import trip_saga
from examples.travel_booking.services import Hotel, Payments


class KilledAfterCancelling(Hotel):
    def cancel(self, room_id):
        super().cancel(room_id)
        os.kill(os.getpid(), signal.SIGKILL)


class FrozenBeforeCharging(Payments):
    def charge(self, amount, *, key):
        (self.path.parent / "frozen").touch()
        os.kill(os.getpid(), signal.SIGSTOP)
        while not (self.path.parent / "thawed").exists():  # the signal may reach this thread last
            pass
        return super().charge(amount, key=key)


MORE_FAULTS = {
    "crash-undoing": Fault("", {"payments": CardDeclined, "hotel": KilledAfterCancelling}),
    "frozen": Fault("", {"payments": FrozenBeforeCharging}),
}


async def work(address, queue, fault, folder, timeout):
    call.DEFAULT_TIMEOUT = float(timeout)  # A longer one than its caller's would apply to the run.
    saga = trip_saga((FAULTS | MORE_FAULTS)[fault].services(folder))
    await Worker(
        await Client.connect(address),
        task_queue=queue,
        plugins=[AmendsPlugin([saga], lease=3)],
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        # Each open poll of a frozen worker swallows a task, until that times out.
        workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
    ).run()


if __name__ == "__main__":
    asyncio.run(work(*sys.argv[1:]))
