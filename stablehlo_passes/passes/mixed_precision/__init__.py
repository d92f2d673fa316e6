"""The pass `mixed-precision`. Start reading at `pass_.py`."""
