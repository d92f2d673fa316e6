"""`freeze`: the work on a model's weights is done once. Start reading at `frozen.py`."""
