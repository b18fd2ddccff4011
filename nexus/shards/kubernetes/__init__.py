"""A Kubernetes cluster as a shard."""
