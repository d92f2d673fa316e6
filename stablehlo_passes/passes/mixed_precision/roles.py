"""Tells activations from weights and other state. A module has no names for them, only dataflow."""

from stablehlo_passes.ir.ops import Constant
from stablehlo_passes.passes.mixed_precision.flow import Flow, Node, downstream, reach, upstream

_SMALLEST_BRANCH_FACTOR = 1 / 8
"""A term that a number scales down further is a step, as with a learning rate, and no layer."""


class Roles:
    def __init__(self, flow: Flow) -> None:
        products = flow.products
        look_ups = [node for node in flow.nodes if node.kind == "gather"]
        self.computed = downstream([*products, *look_ups], lambda node: node.kind != "reduce")
        """What layers compute, but for sums over it, such as statistics and the loss."""
        self.state = reach(filter(self._starts_state, flow.nodes), _sums_with)
        """What has an f32 argument as a term, or grows by small steps. Rounding it would lose
        an update. Weights, moments and running averages are, and so is what a solver integrates."""
        self.before_products = upstream(
            (x for product in products for x in product.inputs), lambda x: x not in self.state
        )
        """What a product reads, or is computed from. A weight's gradient is neither."""

        fed = [node for node in products if not self.computed.issuperset(node.inputs)]
        self.from_data = downstream([*fed, *look_ups], lambda node: node not in self.state)
        """What layers compute from data, and not only from weights that an update has changed."""

    def is_activation(self, node: Node) -> bool:
        return node in self.computed and node not in self.state

    def is_in_optimizer(self, product: Node) -> bool:
        """Whether data reaches it only through updated state, as in Muon's iteration."""
        return product not in self.from_data

    def _starts_state(self, node: Node) -> bool:
        if node.kind == "while":
            return node.inputs[0] not in self.computed and not is_stack(node)
        if node.kind in ("add", "subtract"):
            return any(x in self.computed and _is_step(x) for x in node.inputs)
        return node.kind == "argument"


def _sums_with(node: Node) -> list[Node]:
    """The users in which the value is a term, or is only copied or scaled."""
    return [
        user
        for user in node.users
        if (user.is_copy and not user.is_repeated and user.kind != "gather")
        or user.kind in ("add", "subtract", "scatter", "convert")
        or (user.kind in ("multiply", "divide") and _scalar_factor(user) is not None)
    ]


def _is_step(term: Node) -> bool:
    node = term.original
    while node.kind == "negate":
        node = node.inputs[0].original
    if node.kind not in ("multiply", "divide") or (factor := _scalar_factor(node)) is None:
        return False
    if (number := number_in(factor)) is None:
        return True
    if node.kind == "divide":
        return abs(number) * _SMALLEST_BRANCH_FACTOR > 1
    return abs(number) < _SMALLEST_BRANCH_FACTOR


def _scalar_factor(node: Node) -> Node | None:
    factors = node.inputs[1:] if node.kind == "divide" else node.inputs
    return next((x for x in factors if x.original.size == 1 or number_in(x) is not None), None)


def number_in(node: Node) -> float | None:
    """The number with which a constant is filled."""
    source = node.original
    if source.kind == "convert" and source.is_f32:
        source = source.inputs[0].original
    if isinstance(op := source.op, Constant) and (op.is_splat or source.size == 1):
        array = op.array
        if array is not None and array.size and array.dtype.kind != "c":
            return float(array.flat[0])
    return None


def is_stack(node: Node) -> bool:
    """Whether it is a loop's carry of which each iteration writes a part, as `scan` stacks."""
    if node.kind != "while":
        return False
    update = node.inputs[1].original
    return update.kind == "dynamic_update_slice" and update.inputs[0].original is node
