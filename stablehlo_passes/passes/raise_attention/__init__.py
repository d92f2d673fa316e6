"""The pass `raise-attention`. Start reading at `pass_.py`.

Its stages, in order: `preparing/`, `paths.py`, `tracing/`, `matching/` and `emitting/`.
"""
