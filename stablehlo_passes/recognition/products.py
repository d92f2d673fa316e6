"""Labels the axes of a `dot_general`. Those that nothing determines get names from a pool."""

from stablehlo_passes.analysis.axes import Axes, AxisPool, Labelled, Layout, flatten
from stablehlo_passes.analysis.labels import labels_of_dot
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir.ops import Dot

RESULT = 2
"""The position of a product's result, after those of its operands."""


def label_others(
    dot: Dot, position: int, known: Layout, pool: AxisPool, name: str
) -> tuple[Labelled, Labelled, Axes]:
    """From the layout of one of its three tensors, gives the other two and the contracted axes.

    The axes that the known one lacks are named by their order, so that the products of one
    attention agree on them.
    """
    operands, results = labels_of_dot(dot)
    tensors = list(zip((*dot.operands, dot.result), operands + results, strict=True))
    axes = dict(zip(tensors.pop(position)[1], known, strict=True))
    x, labels = tensors[0]
    if not x.type.size:
        raise Declined("an operand is empty")
    new = dot.contracted_dims[0] if position == RESULT else dot.free_dims[1 - position]
    for number, dim in enumerate(dim for dim in new if x.shape[dim] != 1):
        axes[labels[dim]] = pool.get((name, number), x.shape[dim])
    first, second = (Labelled(y, tuple(axes.get(n, ()) for n in own)) for y, own in tensors)
    return first, second, flatten(axes.get(operands[0][dim], ()) for dim in dot.contracted_dims[0])
