"""Finds the products of a backward pass."""

from collections.abc import Iterable, Iterator

from stablehlo_passes.ir.walks import by_key
from stablehlo_passes.passes.mixed_precision.flow import Flow, Node


def backward_products(flow: Flow) -> Iterator[Node]:
    """Products that JAX marks as transposed, or that sum an earlier one's operand another way.

    The gradients of `x @ w` are `dy @ w.T` and `x.T @ dy`. Each reads an operand the other way.
    """
    summed: dict[Node, set[tuple[int, ...]]] = {}
    for node, op in flow.static_products.items():
        ways = [
            (_source(x), (*x.values[0].shape, -1, *sorted(dims)))
            for x, dims in zip(node.inputs, op.contracted_dims, strict=True)
        ]
        is_other_way = any(source in summed and way not in summed[source] for source, way in ways)
        if is_other_way or op.is_from_differentiation:
            yield node
        else:
            for source, way in ways:
                summed.setdefault(source, set()).add(way)


def gradients_of(nodes: Iterable[Node], flow: Flow) -> set[Node]:
    """The products among the nodes, and the products that compute their gradients.

    Each has one operand of the forward product, and the same three sizes in another order.
    """
    found = {node for node in nodes if node.is_product}
    backward = backward_products(flow) if found else ()
    readers = by_key((key, node) for node in backward for key in _operands_with_sizes(node))
    # A loop saves `x` under another name. Then `x.T @ dy` is found by `dy`, in the second round.
    for _ in range(2):
        keys = {key for node in found for key in _operands_with_sizes(node)}
        found |= {node for key in keys for node in readers[key]}
    return found


def _operands_with_sizes(product: Node) -> list[object]:
    sizes = tuple(sorted(x.size for x in (product, *product.inputs)))
    return [(_source(x), sizes) for x in product.inputs]


def _source(node: Node) -> Node:
    """A slice of stacked weights stands for all of them, in whichever loop it is taken."""
    while (node := node.original).kind == "dynamic_slice":
        node = node.inputs[0]
    return node
