"""The ledger for several machines: one schema of a PostgreSQL database."""

from amends.extras import needs_extra

with needs_extra("postgres"):
    from amends.ledger.postgres.ledger import PostgresLedger

__all__ = ["PostgresLedger"]
