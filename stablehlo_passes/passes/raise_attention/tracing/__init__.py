"""Proves which values are attention's output and gradients. Start reading at `tracer.py`."""
