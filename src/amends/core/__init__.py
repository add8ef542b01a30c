"""The rules, as pure functions of a run's events."""
