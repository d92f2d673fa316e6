"""A portable artifact, and so an `Exported`, holds some CHLO ops as composites.

XLA turns them back into the ops before it compiles, so their decompositions never run.
"""

from jaxlib.mlir import ir as mlir

from stablehlo_passes.ir.ops import Composite
from stablehlo_passes.ir.rewriter import Rewriter

_SHORT_NAMES = "acos acosh asin asinh atanh cosh erf scan sinh top_k"
_NAMES = {f"chlo.{name}" for name in _SHORT_NAMES.split()}


def restore_chlo_ops(rewriter: Rewriter) -> int:
    """Gives the number of composites replaced."""
    return sum(
        _restore(op, rewriter)
        for op in reversed(rewriter.module.find(Composite))
        if op.composite_name in _NAMES and op.version == 1 and op.is_static and not op.wall
    )


def _restore(composite: Composite, rewriter: Rewriter) -> bool:
    name, results = composite.composite_name, [result.type for result in composite.results]
    if not rewriter.module.context.is_registered_operation(name):
        return False
    given = composite.opaque_attributes().get("composite_attributes", ())
    attrs = {given[index].name: given[index].attr for index in range(len(given))}
    rewriter.insert_before(composite)
    op = rewriter.create(name, composite.operands, results, attrs, regions=len(composite.regions))
    holder = rewriter.clone(composite, composite.operands)
    for block, region in zip(holder.regions, op.raw.regions, strict=True):
        block.raw.append_to(region)
    rewriter.erase(holder)
    try:
        op.raw.verify()
    except mlir.MLIRError:
        rewriter.erase(op)
        return False
    rewriter.replace(composite, *op.results)
    rewriter.commit()
    return True
