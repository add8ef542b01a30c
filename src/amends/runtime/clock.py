"""The time that runs go by."""

import time
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float:
        """Seconds since the epoch."""

    def pause(self, seconds: float) -> float:
        """How long to really wait for that much of this clock's time to pass. A fake clock jumps, and returns 0."""


class SystemClock:
    now = staticmethod(time.time)

    def pause(self, seconds: float) -> float:
        return seconds
