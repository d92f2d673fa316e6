"""The XLA FFI handler that runs this package's own calls on cuDNN.

The native part caches plans and launches them. Python makes each plan, once.
"""
