"""What the command line imports to copy a ledger. It stands apart because it needs the postgres extra."""

from amends.ledger.postgres.copying import copy_ledger

__all__ = ["copy_ledger"]
