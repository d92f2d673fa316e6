"""The pass `raise-batch-norm`. Start reading at `pass_.py`."""
