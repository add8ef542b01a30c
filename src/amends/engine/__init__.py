"""The procedures that carry out a run. Each is a generator that yields requests for a driver to serve."""
