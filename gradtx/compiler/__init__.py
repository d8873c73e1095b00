"""From a chain to a program: trace, shard, schedule."""
