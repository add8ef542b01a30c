"""The ledgers, which store each run's events durably and give one worker at a time a lease on it."""
