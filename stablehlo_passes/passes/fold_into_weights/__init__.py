"""The pass `fold-into-weights`. Start reading at `pass_.py`."""
