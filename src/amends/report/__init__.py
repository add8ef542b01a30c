"""Describes runs for people and models: reports, histories, diagrams and advice."""
