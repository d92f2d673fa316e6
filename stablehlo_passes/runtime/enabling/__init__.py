"""`enable`: the passes on every program that JAX compiles.

`switch` knows which `enable` is in force, and `programs` rewrites one program for it.
"""
