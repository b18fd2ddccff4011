"""What operators and teams ask about the fleet: its queues, shards, pools, usage and changes."""
