"""Which sums XLA will spread over devices. Their terms must not be rounded."""

from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.ops import Product
from stablehlo_passes.ir.sharding import ShardMap


def is_summed_across_devices(product: Product, shardings: Shardings) -> bool:
    """Whether the devices will add up partial results. True if the module does not tell."""
    try:
        if shardings.automatic_axes(product) is None:
            return False
    except Declined:
        return True
    if any(map(_enters_shard_map, product.operands)):
        return True
    summed, kept = shardings.summed_and_kept_axes(product)
    # A weight that is sharded along the batch's own axis, as in FSDP, is gathered instead.
    of_result = shardings.axes(product.result, range(product.result.rank))
    return bool(summed[0] - (kept[1] & of_result) or summed[1] - (kept[0] & of_result))


def may_be_split(value: Value, shardings: Shardings) -> bool:
    try:
        return shardings.splits(value, range(value.rank))
    except Declined:
        return True


def _enters_shard_map(value: Value) -> bool:
    """Such a value's sharding along the automatic axes is not inferred."""
    return value.producer is None and value.block.owner.name == ShardMap.NAME
