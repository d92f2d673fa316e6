"""Rules a per-channel scale out in a module that has not been simplified."""

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.ir import Op, traits


def has_scaled_product(survey: Dataflow) -> bool:
    """Whether a chain may lead from a product to a factor that is repeated along some axis."""

    def is_link(op: Op) -> bool:
        if op.short_name in ("add", "subtract", "multiply", "divide"):
            return any(survey.may_be_repeated(x) or survey.may_be_constant(x) for x in op.operands)
        return op.short_name in traits.REORDERING | {"convert", "negate"}

    if not survey.products:
        return False
    chained = survey.downstream(survey.products, is_link)
    pairs = [op.operands for op in survey.named("multiply", "divide")]
    return bool(survey.named("batch_norm_inference")) or any(
        x in chained and x.sole_user is not None and survey.may_be_repeated(factor)
        for a, b in pairs
        for x, factor in ((a, b), (b, a))
    )
