"""Puts the parts together into the two long-running processes: `nexus serve` and `nexus worker`."""
