"""Our own routes: `/api/v1`, the probes and the console."""
