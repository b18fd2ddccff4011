"""Where Jobs run: Kubernetes clusters, and local processes. One test suite covers both."""
