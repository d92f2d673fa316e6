"""Builds the composites and their guards for a match. Start reading at `emitter.py`."""
