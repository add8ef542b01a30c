"""The rules of sagas and scopes, as pure functions of a run's events."""
