"""The clock that runs go by, and the real time that timeouts and polls go by."""

import time
from functools import partial
from typing import Protocol

# freezegun replaces `time.monotonic` wherever a module names it, but it does not look inside a partial.
monotonic = partial(time.monotonic)


class Clock(Protocol):
    def now(self) -> float:
        """Returns the seconds since the epoch."""

    def pause(self, seconds: float) -> float:
        """Returns how long to really wait for that much time to pass. A fake clock jumps, and returns 0."""


class SystemClock:
    """The wall clock. If an application's tests freeze it, only the waits that really passed advance it."""

    _wall = staticmethod(time.time)
    _waited = (-1.0, 0.0)  # The wall clock's reading after the last wait, and the time that the wait reached.

    def now(self) -> float:
        wall, (frozen_at, reached) = self._wall(), self._waited
        return reached if wall == frozen_at else wall

    def pause(self, seconds: float) -> float:
        return seconds

    def waited_until(self, until: float) -> None:
        """Notes that a wait has run its whole length, so that it is not begun again while the clock stands still."""
        self._waited = self._wall(), max(self.now(), until)


def keeps_real_time(clock: Clock) -> bool:
    """Tells a clock that must be waited for from a fake one. The pause is too short to move either."""
    return clock.pause(1e-9) > 0
