"""Tells activations from weights and other state. A module has no names for them, only dataflow."""

from collections.abc import Iterable

from stablehlo_passes.ir import Op
from stablehlo_passes.ir.traits import PRODUCTS
from stablehlo_passes.ir.types import long_axes
from stablehlo_passes.ir.walks import reach
from stablehlo_passes.passes.mixed_precision.flow import Flow, Node, downstream, is_linear, upstream
from stablehlo_passes.passes.mixed_precision.integration import long_sums

_SMALLEST_BRANCH_FACTOR = 1 / 8
"""A term that a number scales down further is a step, as with a learning rate, and no layer."""


class Roles:
    def __init__(self, flow: Flow) -> None:
        products, look_ups = flow.products, flow.of_kind("gather")
        self.computed = downstream([*products, *look_ups], lambda node: node.kind != "reduce")
        """The values that layers compute, without reductions such as statistics and the loss."""
        self._with_statistics = downstream(self.computed)
        self._after_products = downstream(products)
        self._layer_loops = _loops_over_layers(flow)
        self.state = _sums_of([*filter(self._starts_state, flow.nodes), *long_sums(flow)])
        """Values that accumulate, where rounding would lose an update: a sum that includes an f32
        argument, as in `w - rate * gradient`, or that grows by small steps, as a solver's does."""
        self.before_products = upstream(
            (x for product in products for x in product.inputs),
            lambda x: x.is_copy or x not in self.state,
        )
        """What a product reads, or is computed from. A weight's gradient is neither."""

        updated = _sums_of(_updates(flow) & self.computed)
        fed = [node for node in products if not self.computed.issuperset(node.inputs)]
        self._from_data = downstream([*fed, *look_ups], lambda node: node not in updated)

    def is_activation(self, node: Node) -> bool:
        return node in self.computed and node not in self.state

    def is_given(self, node: Node) -> bool:
        """Whether no product leads to it, as with weights, inputs and constants."""
        return node not in self._after_products

    def is_in_optimizer(self, product: Node) -> bool:
        """Whether data reaches it only through updated state, as in Muon's iteration."""
        return product not in self._from_data

    def _starts_state(self, node: Node) -> bool:
        if node.is_carry and not is_stack(node):
            # A loop over time or over batches may add up thousands of terms.
            return node.op not in self._layer_loops or node.inputs[0] not in self.computed
        if node.kind in ("add", "subtract"):
            # In a norm's `x * scale + bias`, the bias is repeated, and the scale is no rate.
            has_bias = any(x.original.size < node.size and is_vector(x) for x in node.inputs)
            return not has_bias and any(x in self.computed and self.is_step(x) for x in node.inputs)
        if node.kind == "concatenate":
            # A learned token is repeated for each sequence, but unlike a bias it is a whole row.
            return any(x.original.kind == "argument" for x in node.inputs)
        return node.kind == "argument"

    def is_step(self, term: Node) -> bool:
        """Whether a rate scales it that may be small, such as a learning rate or a time step."""
        copied = upstream([term], lambda node: node.is_copy and node.kind != "while")
        return any(self.has_small_factor(node) for node in copied if node in self.computed)

    def has_small_factor(self, node: Node) -> bool:
        for factor in node.factors:
            if (number := factor.number) is not None:
                if node.kind == "divide":
                    return abs(number) * _SMALLEST_BRANCH_FACTOR > 1
                return abs(number) < _SMALLEST_BRANCH_FACTOR
            is_given = factor not in self._with_statistics and factor.original.size < node.size
            if is_given or factor.is_scalar:
                return True
        return False


def is_vector(node: Node) -> bool:
    source = node.original.values[0]
    return source.is_static and len(long_axes(source.shape)) <= 1


def _updates(flow: Flow) -> set[Node]:
    """The sums of an argument and something else that outlast a step."""
    carried = (node for node in flow.of_kind("while") if not is_stack(node))
    lasting = upstream([*flow.returned, *carried], lambda node: node.is_copy)
    with_argument = _sums_of(flow.of_kind("argument"))
    return {node for node in lasting & with_argument if node.kind in ("add", "subtract")}


def _loops_over_layers(flow: Flow) -> set[Op]:
    """The loops that multiply their carry with another matrix in each iteration."""
    loops = set()
    for product in flow.products:
        for weight in product.inputs:
            if (part := weight.original).kind == "dynamic_slice" and _reads_a_carry(product):
                stack = part.inputs[0]
                if stack.is_invariant and weight.values[0].rank > 1:
                    loops.add(stack.maker)
    return loops


def _reads_a_carry(product: Node) -> bool:
    """Whether an operand is computed from a value that a loop changes."""
    inputs = upstream(
        product.floats, lambda node: node.is_f32 and node.kind not in (*PRODUCTS, "while")
    )
    return any(node.is_f32 and node.is_carry for node in inputs)


def _sums_of(terms: Iterable[Node]) -> set[Node]:
    """The terms, and every value that is made from an f32 one by adding, copying or scaling."""

    def users(node: Node) -> list[Node]:
        return [x for x in node.users if node.is_f32 and is_linear(x) and x.kind != "gather"]

    return set(reach(terms, users))


def is_stack(node: Node) -> bool:
    """Whether it is a loop's carry of which each iteration writes a part, as `scan` stacks."""
    if node.kind != "while":
        return False
    update = node.inputs[1].original
    return update.kind == "dynamic_update_slice" and update.inputs[0].original is node
