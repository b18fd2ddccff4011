"""The rules for what to copy to a shard, and what to report of it. They use no database, network or clock."""
