"""Submits Python functions, with their folder and their requirements."""
