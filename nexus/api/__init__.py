"""The HTTP API: the v1 protocol under `/algorithm/v1` and `/data/v1`, and our own under `/api/v1`."""
