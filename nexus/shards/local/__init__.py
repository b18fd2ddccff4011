"""The shard that runs Jobs as processes of this machine."""
