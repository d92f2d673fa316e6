"""Tells a stack of layers from a solver. Both add one term after another to a running sum.

    h = h + f(h)

A layer's term is about as large as the sum, and there are few. A solver's terms are many, and so
small that a sum in half precision would drop them. Magnitudes are not in the module, so this goes
by the count, and by how much `f` looks like a layer.
"""

import math
from collections import defaultdict

from stablehlo_passes.ir import traits
from stablehlo_passes.ir.traits import PRODUCTS
from stablehlo_passes.passes.mixed_precision.flow import (
    SUMS,
    Flow,
    Node,
    downstream,
    is_linear,
    upstream,
)

# A sum drops at most 2⁻⁹ of itself at a time, so eight steps lose under 2%.
_MOST_STEPS = 8
_MOST_BLOCKS = 40
"""The limit for residual blocks with a hidden layer. ResNet-152 has 36 in a row."""
_MOST_NORMALIZED_BLOCKS = 320
"""The limit for such blocks with a norm. The deepest transformers have 126 layers of two."""
_ALL = 1.001
"""The whole of a limit, with room for the rounding of its shares."""


def long_sums(flow: Flow) -> set[Node]:
    """The running sums that take more terms than a network has layers, in a loop or written out."""
    norms, depths = flow.most_on_a_path(lambda node: node.kind == "reduce"), flow.products_before

    def share_of_the_limit(stream: Node, term: Node) -> float:
        products = depths[term] - depths[stream]
        if products <= 0 or stream.original.size < term.size:  # The second is a bias.
            return 0
        if products == 1:
            return 1 / _MOST_STEPS
        return 1 / (_MOST_NORMALIZED_BLOCKS if norms[term] > norms[stream] else _MOST_BLOCKS)

    def keeps_the_sum(node: Node) -> bool:
        """A gate, or a step such as `h * exp(f(h))`, changes it by a factor and not by a term."""
        if node.kind == "multiply" and abs(depths[node.inputs[0]] - depths[node.inputs[1]]) == 1:
            return True
        return is_linear(node)

    used: dict[Node, float] = defaultdict(float)
    for node in flow.in_dataflow_order:
        if node.is_f32 and keeps_the_sum(node):
            used[node] = max((used[x] for x in node.inputs if x.size == node.size), default=0)
            if node.kind in SUMS or not is_linear(node):
                used[node] += share_of_the_limit(*sorted(node.inputs, key=depths.__getitem__))
    carried = set()
    for node in flow.nodes:
        if node.is_carry and node.is_f32 and (way := _way_around_products(node)):
            update = node.inputs[1]
            if in_one_iteration := max(used[update] - used[node], share_of_the_limit(node, update)):
                used[node] += in_one_iteration * _iterations(flow, node)
            carried |= way if used[node] > _ALL else set()
    too_long = [node for node, share in used.items() if share > _ALL]
    return carried | {node for node in upstream(too_long, keeps_the_sum) if used[node]}


def _way_around_products(carry: Node) -> set[Node]:
    """The values by which it reaches the next iteration with its own digits, if it does."""

    def passes(node: Node) -> bool:
        is_inside = node is not carry and not node.is_invariant
        return is_inside and node.is_f32 and node.size == carry.size and not node.is_product

    behind = upstream([carry.inputs[1]], passes)
    if carry not in behind:
        return set()
    return downstream([carry], lambda node: node in behind and passes(node))


def propagators(flow: Flow) -> set[Node]:
    """The products that carry a linear system's state, as in `h = h @ m + u` again and again.

    `m` is near a rotation or the identity, and each step would repeat the error of rounding it.
    """

    def passes(node: Node) -> bool:
        is_scaled = node.kind in ("multiply", "divide") and any(x.is_scalar for x in node.inputs)
        return is_scaled or node.kind in (*SUMS, *PRODUCTS, *traits.VIEWS)

    # In `h + h @ d`, the state also has a way around the product, and keeps its digits there.
    in_a_row: dict[Node, int] = {}
    for node in flow.in_dataflow_order:
        counts = [in_a_row.get(x, 0) for x in node.inputs] if passes(node) else []
        is_square = node.is_product and node.square_of is not None
        in_a_row[node] = max(counts, default=0) * (2 if is_square else 1) + node.is_product
    ends = [node for node, count in in_a_row.items() if count > _MOST_STEPS]
    found = upstream(ends, passes)
    for carry in flow.nodes:
        if carry.is_carry and carry.is_f32:
            update = carry.inputs[1]
            direct = upstream([update], lambda node: passes(node) and not node.is_product)
            if carry not in direct and _iterations(flow, carry) > _MOST_STEPS:
                behind = upstream([update], passes)
                found |= downstream([carry], behind.__contains__) if carry in behind else set()
    return {node for node in found if node.is_product}


def _iterations(flow: Flow, carry: Node) -> float:
    """The number with which the loop compares its counter, as `scan` and `fori_loop` do."""
    test = flow[carry.maker.regions[0].returned[0]]
    limits = [x.number for x in test.inputs] if test.kind == "compare" else []
    return next((abs(limit) for limit in limits if limit), math.inf)
