"""One of two processes whose trials disagree on both of two forms. The first one asks first."""

import json
import sys

import jax
from jax._src.distributed import global_state

import stablehlo_passes as shp
from stablehlo_passes.runtime.first_use import guard
from stablehlo_passes.runtime.first_use.verdicts import Outcome, TrialResult
from tests.cudnn.layers import attend, calls_in, tokens


def main(address, index):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    jax.devices()  # Starting the back end waits for every process, so none may block before it.
    depths = (16, 32)
    guard.device_for = lambda *_: "a GPU"
    guard.verdict_on = lambda sample, *_: TrialResult(
        Outcome.WRONG if sample.sizes.depth == depths[index] else Outcome.PASSED
    )
    if index == 1:
        global_state.client.blocking_key_value_get("lowered/0", 120_000)
    fast = shp.optimize(attend, target="cuda:sm_90")

    def is_fused(depth):
        try:
            return bool(calls_in(fast.lower(tokens(depth=depth)).as_text()))
        except shp.Error as error:
            return str(error)

    fused = [is_fused(depth) for depth in depths]
    global_state.client.key_value_set(f"lowered/{index}", "yes")
    print(json.dumps(fused))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
