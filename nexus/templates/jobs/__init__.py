"""Renders the Job of an attempt, and checks that it uses nothing of Nexus's own."""
