"""The pass `space-to-depth`. Start reading at `pass_.py`."""
