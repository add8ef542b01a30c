"""Calling a user's function for any driver: its arguments, its timeout, and what its ending means."""
