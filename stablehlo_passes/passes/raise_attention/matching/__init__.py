"""Checks that the composite can express a traced attention. Start reading at `matcher.py`."""
