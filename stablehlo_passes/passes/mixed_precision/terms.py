"""Takes a sum apart: its terms with their signs, and the values in which those are linear.

Each walk ends after a few dozen nodes, so that one for every sum of a module takes linear time.
"""

from collections.abc import Callable, Iterable
from functools import cache

from stablehlo_passes.ir import traits
from stablehlo_passes.ir.traits import BOUNDARIES
from stablehlo_passes.passes.mixed_precision.flow import SUMS, Node
from stablehlo_passes.passes.mixed_precision.roles import Roles

Signed = tuple[Node, int]
"""A value, and 1 or -1 for the sign with which it enters a sum."""

_MOST_NODES = 40
_COPYING = traits.COPYING | traits.VIEWS | (BOUNDARIES - {"while"}) | {"convert", "gather"}


def sides_of(total: Node) -> tuple[Signed, Signed]:
    """The two operands of a sum. Those of a quotient cancel as those of a difference do."""
    return (total.inputs[0], 1), (total.inputs[1], 1 if total.kind == "add" else -1)


def plain_terms(side: Signed) -> list[Signed]:
    """The terms that remain when sums, copies and scalar factors are taken apart."""

    def step(node: Node) -> list[Signed]:
        if node.kind in SUMS:
            return list(sides_of(node))
        return _copied(node) or _scaled(node, lambda factor: factor.is_scalar)

    return [(node, sign) for node, sign in _walk([side], step).items() if not step(node)]


def weights_in(total: Node) -> list[float]:
    """The number by which each term of a sum is multiplied, as 3 and -1 in `3 * a - b`."""
    weights, queue = [], [(total, 1.0)]
    for node, weight in queue:
        source = node.original
        numbers = [x.number for x in source.inputs] if source.kind == "multiply" else []
        if source.kind in SUMS and len(queue) < _MOST_NODES:
            queue += ((x, weight * sign) for x, sign in sides_of(source))
        elif number := next(filter(None, numbers), None):
            queue.append((source.inputs[1 - numbers.index(number)], weight * number))
        else:
            weights.append(weight)
    return weights


class LinearMaps:
    """Follows a value back through copies, sums over axes, scales and products with weights."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self.behind_factor = cache(self._behind_factor)

    def behind_side(self, side: Signed) -> dict[Node, int]:
        """The values in which one side of a sum is linear.

        Sums and branches are entered only until a product. Those behind it belong to other layers.
        """

        def step(node: Node) -> list[Signed]:
            if node.kind in SUMS:
                return list(sides_of(node))
            if node.kind == "select":
                return [(x, 1) for x in node.floats]
            return [] if node.is_product else self._step(node)

        def step_behind_products(node: Node) -> list[Signed]:
            return [] if node.kind in ("case", "if") else self._step(node)

        near = _walk([side], step)
        products = [(node, sign) for node, sign in near.items() if node.is_product]
        return _walk(products, step_behind_products) | near

    def _behind_factor(self, factor: Node, is_squared: bool) -> dict[Node, int]:
        """The values in which a factor is linear. A squared norm also leads to what it measures."""

        def step(node: Node) -> list[Signed]:
            if is_squared and (node.kind in ("abs", "sqrt") or node.square_of):
                return [(node.inputs[0], 1)]
            if is_squared and node.is_product:  # A mean with computed weights.
                return self._step(node) or [(x, 1) for x in node.inputs]
            return self._step(node)

        return _walk([(factor, 1)], step)

    def is_scale(self, factor: Node) -> bool:
        """Whether it is one number, or a given one for each row or channel."""
        size = factor.original.size
        return size == 1 or (size < factor.size and self._roles.is_given(factor))

    def _step(self, node: Node) -> list[Signed]:
        if node.is_product:
            pairs = node.inputs, node.inputs[::-1]
            return [(x, 1) for x, other in pairs if self._roles.is_given(other)]
        if node.kind in ("reduce", "reduce_window", "all_reduce"):
            return [(node.inputs[0], 1)] if node.combiner == "add" else []
        if node.kind == "divide":  # A weighted mean has a divisor for each element.
            return _scaled(node, lambda _: True)
        return _copied(node) or _scaled(node, self.is_scale)


def _copied(node: Node) -> list[Signed]:
    if node.kind == "negate":
        return [(node.inputs[0], -1)]
    if node.is_invariant:
        return [(node.inputs[0], 1)]
    return [(x, 1) for x in node.floats] if node.kind in _COPYING else []


def _scaled(node: Node, is_scale: Callable[[Node], bool]) -> list[Signed]:
    orders = {"multiply": [node.inputs, node.inputs[::-1]], "divide": [node.inputs]}
    pairs = ((x, factor) for x, factor in orders.get(node.kind, ()) if is_scale(factor))
    return [(x, -1 if (factor.number or 0) < 0 else 1) for x, factor in pairs]


def _walk(starts: Iterable[Signed], step: Callable[[Node], list[Signed]]) -> dict[Node, int]:
    """The nearest nodes but for numbers, each with the sign of the shortest way to it."""
    found: dict[Node, int] = {}
    queue = list(starts)
    for node, sign in queue:
        if node not in found and len(found) < _MOST_NODES and node.number is None:
            found[node] = sign
            queue += ((x, sign * factor) for x, factor in step(node))
    return found
