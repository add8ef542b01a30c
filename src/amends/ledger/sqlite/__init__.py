"""The default ledger: one SQLite file, shared by any number of processes on one machine."""

from amends.ledger.sqlite.ledger import SQLiteLedger

__all__ = ["SQLiteLedger"]
