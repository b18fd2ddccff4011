"""Submitting runs: they are checked, their configuration is frozen, and they are stored."""
