"""The orchestrator, scopes, and the drivers that serve the engine."""
