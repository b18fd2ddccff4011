"""What to copy to a shard, and what to say of it. Pure: no database, network or clock."""
