"""Tests of the core alone, with no runtime and no ledger."""
