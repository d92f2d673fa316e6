"""Rewrites attention sinks and `shard_map` gradients into forms that can be traced."""
