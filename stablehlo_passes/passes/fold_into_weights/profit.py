"""Where folding saves work on each call."""

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.ops import Product
from stablehlo_passes.ir.types import is_float
from stablehlo_passes.passes.fold_into_weights.chain import Link
from stablehlo_passes.passes.fold_into_weights.weights import Weights

_MAX_OPS = 24


def require_gain(
    product: Value, weights: Weights, chain: list[Link], values: ConstantValues
) -> None:
    if not is_float(weights.stored.dtype) or weights.stored.dtype.itemsize == 1:
        raise Declined("the weights are quantized, and would no longer be when scaled")
    if weights.value.type.size < product.type.size:
        return
    sources = (c.source for link in chain if link.scales for c in link.coefficients)
    scales = [source for source in sources if isinstance(source, Value)]
    if values.is_from_constants(weights.value):
        is_free = all(map(values.is_from_constants, scales))
    else:
        # Weights that are narrowed on each call are scaled in that same kernel, for free. But not
        # if the scale comes from a product, for which the kernel would have to wait.
        is_free = weights.is_narrowed and not any(map(_follows_a_product, scales))
    if not is_free:
        raise Declined("scaling the weights on each call costs more than scaling the result")


def _follows_a_product(scale: Value) -> bool:
    """With a batch of one, any activation, such as a gate, varies along the channels alone."""
    pending = [scale]
    for _ in range(_MAX_OPS):
        op = pending.pop(0).producer if pending else None
        if isinstance(op, Product):
            return True
        pending += op.operands if op else []
    return False
