"""Help for testing sagas and tools."""

from amends.testing.bare import bare
from amends.testing.clock import FakeClock

__all__ = ["FakeClock", "bare"]
