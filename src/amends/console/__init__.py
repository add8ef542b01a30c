"""A web console for the people who approve calls and settle what a run is stuck on."""

from amends.adapters import needs_extra

with needs_extra("console"):
    from amends.console.app import console

__all__ = ["console"]
