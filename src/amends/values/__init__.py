"""Converts values to their stored form and back, with their meaning kept."""
