"""The same sagas on Temporal: `AmendsPlugin` for workers, and `TemporalOrchestrator` for their callers."""

from amends.adapters import needs_extra

with needs_extra("temporal"):
    from amends.integrations.temporal.client import TemporalOrchestrator
    from amends.integrations.temporal.plugin import AmendsPlugin

__all__ = ["AmendsPlugin", "TemporalOrchestrator"]
