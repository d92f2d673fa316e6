"""The tests' programs are small, so XLA:CPU would take longer to optimize them than they run.

These settings change how the code of a kernel is generated, and not which ops XLA fuses into it.
They are variables of the environment, so that they also reach the processes that tests start.
"""

from importlib import metadata


def variables():
    found = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    # The faster emitters of jax 0.10 get a scatter with 8-bit indices wrong.
    if not metadata.version("jaxlib").startswith("0.10."):
        found["XLA_FLAGS"] = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    return found
