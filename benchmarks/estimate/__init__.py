"""Estimates a program's time on a GPU, on a machine that has none.

`hlo` reads what XLA:GPU compiled, `costs` gives each kernel a time, `rows` does that for the
benchmark's rows, `accuracy` compares the result with measurements, and `guard` keeps it from
falling.
"""
