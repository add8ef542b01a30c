"""Benchmarks. `python -m benchmarks` runs them all; each module also runs alone as `python -m benchmarks.NAME`."""
