"""Loads the placement plugins that an operator names, and keeps their faults from the dispatcher."""
