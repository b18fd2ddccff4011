"""What callers read about runs: why they wait, their output and results, and news of their end."""
