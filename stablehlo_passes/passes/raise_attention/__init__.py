"""The pass `raise-attention`. Start reading at `pass_.py`."""
