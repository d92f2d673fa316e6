"""The parts of the cost model, `analysis/cost.py`.

`rates` has each device's speeds, and `fusion` groups ops into the kernels that XLA would launch.
`schedule` times those, and asks `libraries` about matmuls, convolutions, attention and sorts.
"""
