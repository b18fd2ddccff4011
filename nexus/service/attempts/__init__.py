"""What a running algorithm or a runner asks of Nexus, and tells it."""
