"""A clock for tests."""

import threading
from datetime import timedelta


class FakeClock:
    """Makes back-off and settle waits pass at once. Timeouts and the renewal of leases still go by real time."""

    def __init__(self, start: float = 1_800_000_000.0) -> None:
        self._now = start
        self._lock = threading.Lock()

    def now(self) -> float:
        return self._now

    def advance(self, by: float | timedelta) -> None:
        with self._lock:
            self._now += by.total_seconds() if isinstance(by, timedelta) else by

    def pause(self, seconds: float) -> float:
        self.advance(seconds)
        return 0.0
