"""The controllers that run under the dispatcher's lease, and decide which run starts where."""
