"""Brings sinks, loops and `shard_map`s into forms that can be traced. Start at `rewriting.py`."""
