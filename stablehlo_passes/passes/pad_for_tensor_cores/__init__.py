"""The pass `pad-for-tensor-cores`. Start reading at `pass_.py`."""
