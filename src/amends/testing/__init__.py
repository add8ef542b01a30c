"""Help for testing sagas and tools."""

from amends.testing.bare import bare
from amends.testing.case import Case
from amends.testing.clock import FakeClock
from amends.testing.explorer import explore
from amends.testing.findings import Exploration, Finding

__all__ = ["Case", "Exploration", "FakeClock", "Finding", "bare", "explore"]
