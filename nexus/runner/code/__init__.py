"""Fetches, installs and imports the code that comes with a run."""
