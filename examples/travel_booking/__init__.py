"""A trip that is booked whole or not at all.

Read `saga.py` first, then `tools.py`. Run it with `python -m examples.travel_booking`.
"""
