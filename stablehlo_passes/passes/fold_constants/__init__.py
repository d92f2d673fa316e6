"""The pass `fold-constants`. Start reading at `pass_.py`."""
