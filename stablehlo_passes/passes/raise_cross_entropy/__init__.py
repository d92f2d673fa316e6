"""The pass `raise-cross-entropy`. Start reading at `pass_.py`."""
