"""The tests' programs are small, so XLA:CPU would take longer to optimize them than they run.

These settings change how the code of a kernel is generated, and not which ops XLA fuses into it.
They are variables of the environment, so that they also reach the processes that tests start.
"""

from importlib import metadata


def variables():
    # XLA ends the process at a flag that it doesn't know.
    if metadata.version("jaxlib").startswith("0.10."):
        flag = "--xla_cpu_use_fusion_emitters=false"
    else:
        flag = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    return {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": flag}
