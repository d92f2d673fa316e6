"""The parts of the cost model, `analysis/cost.py`.

`rates` has each device's speeds, `fusion` groups ops into the kernels that XLA would launch, and
`libraries` times the arithmetic of those that are matmuls, convolutions, attention or sorts.
"""
