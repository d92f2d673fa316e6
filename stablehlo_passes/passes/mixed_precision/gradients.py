"""Finds a backward pass, whose small numbers would underflow in f16."""

from stablehlo_passes.ir import Op
from stablehlo_passes.ir.ops import Convolution, Dot
from stablehlo_passes.passes.mixed_precision.flow import Flow, Node


def backward_product(flow: Flow) -> Op | None:
    """One that JAX marks as transposed, or that sums over other axes of an earlier one's operand.

    The gradients of `x @ w` are `dy @ w.T` and `x.T @ dy`. Each reads an operand the other way.
    """
    summed: dict[Node, set[tuple[int, ...]]] = {}
    for node in flow.products:
        op = node.op
        if not isinstance(op, Dot | Convolution) or not op.is_static:
            continue
        if op.is_from_differentiation:
            return op
        ways = [
            (_source(x), (*x.values[0].shape, -1, *sorted(dims)))
            for x, dims in zip(node.inputs, op.contracted_dims, strict=True)
        ]
        if any(source in summed and way not in summed[source] for source, way in ways):
            return op
        for source, way in ways:
            summed.setdefault(source, set()).add(way)
    return None


def _source(node: Node) -> Node:
    """A slice of stacked weights stands for all of them, in whichever loop it is taken."""
    while (node := node.original).kind == "dynamic_slice":
        node = node.inputs[0]
    return node
