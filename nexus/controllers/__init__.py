"""The controllers that run under a shard's lease, and create, watch and delete its Jobs."""
