"""The tables about the installation itself: shards, queues, leases, processes and tokens."""
