"""The pass `fold-bf16-conversions`. Start reading at `pass_.py`."""
