"""What is recorded about all runs together: activity, usage and changes."""
