"""The commands with which an operator runs the servers and the fleet."""
