"""Upstream's protocol: the routes under `/algorithm/v1` and `/data/v1`, and those that attempts call."""
