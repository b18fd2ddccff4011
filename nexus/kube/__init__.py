"""The one place that talks to Kubernetes. The catalog and the shards are built on it."""
