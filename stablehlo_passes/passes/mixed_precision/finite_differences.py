"""Finds the products of a function that is evaluated at two nearby points and then subtracted.

    (f(x + h) - f(x)) / h

Either half gives it away: the two evaluations, or a difference that is then magnified. The error of
any product in `f` is magnified alike, so sparing the last one would not do.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import product

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import traits
from stablehlo_passes.passes.mixed_precision.flow import (
    SUMS,
    Flow,
    Node,
    all_floats_behind,
    downstream,
    is_linear,
    upstream,
)
from stablehlo_passes.passes.mixed_precision.roles import Roles
from stablehlo_passes.passes.mixed_precision.terms import Signed, plain_terms, sides_of, weights_in

_LEAST_MAGNIFICATION = 16
_UNCHANGING = traits.VIEWS | {"convert", "optimization_barrier"}
_TOLD_APART_BY_ATTRIBUTES = ("compare", "constant", "iota", "slice")


class FiniteDifferences:
    def __init__(self, flow: Flow, roles: Roles, constants: ConstantValues) -> None:
        self._flow, self._roles, self._constants = flow, roles, constants
        self._unperturbed: dict[Node, Node] = {}
        """Maps `x + h` to `x`. Most nodes map to themselves."""
        self._classes: dict[Node, int] = {}
        """Value numbers that ignore perturbations, so that `f(x + h)` has that of `f(x)`."""
        self._number_values()

    def cancelling(self) -> set[Node]:
        """The products, and the values between them and their difference."""
        dividends = (x for node in self._flow.nodes for x in self._magnified_by(node))
        magnified = upstream(dividends, lambda node: is_linear(node) and node.kind not in SUMS)
        evaluations: list[Node] = []
        slopes: list[Node] = []
        stacked = downstream(filter(self._stacks_twins, self._flow.nodes), lambda x: x.is_float)
        for node in self._flow.nodes:
            if not node.is_f32 or self._roles.is_given(node):
                continue
            if node.kind == "divide" and self._are_twins(*node.inputs):
                evaluations += node.inputs
            elif node.kind in SUMS:
                left, right = map(plain_terms, sides_of(node))
                opposed = [(a, b) for (a, i), (b, j) in product(left, right) if i != j]
                evaluations += (x for pair in opposed if self._are_twins(*pair) for x in pair)
                is_magnified = node in magnified and not _extrapolates(node)
                if any(a is b and a in stacked for a, b in opposed) or (
                    is_magnified and self._subtracts_like_from_like(opposed, left + right)
                ):
                    slopes.append(node)
        return all_floats_behind(slopes) | self._evaluated_twice(evaluations)

    def _evaluated_twice(self, evaluations: list[Node]) -> set[Node]:
        """What comes before the perturbation gives both the same error, and may round."""
        products = [node for node in all_floats_behind(evaluations) if node.is_product]
        counts = Counter(self._classes[node] for node in products)
        twins = {node for node in products if counts[self._classes[node]] > 1}
        last = upstream(evaluations if twins else (), lambda node: not node.is_product)
        return twins | {node for node in last if not node.is_product}

    def _are_twins(self, a: Node, b: Node) -> bool:
        is_one_value = self._unperturbed[a] is self._unperturbed[b]
        return self._classes[a] == self._classes[b] and not is_one_value

    def _stacks_twins(self, node: Node) -> bool:
        """Whether it concatenates two nearby points, so that one evaluation serves both."""
        if node.kind != "concatenate" or not node.is_f32:
            return False
        first, last = node.inputs[0].original, node.inputs[-1].original
        return first is not last and self._classes[first] == self._classes[last]

    def _subtracts_like_from_like(
        self, opposed: list[tuple[Node, Node]], terms: list[Signed]
    ) -> bool:
        """Adam also magnifies a sum, but one that has the old moment, an argument, as a term."""
        depths = self._flow.products_before
        alike = [
            (a, b)
            for a, b in opposed
            if (a.kind, depths[a]) == (b.kind, depths[b]) and not self._roles.is_given(a)
        ]
        old_values = [node for node, _ in terms if node.kind in ("argument", "while")]
        return any(all(x in pair or x.size < pair[0].size for x in old_values) for pair in alike)

    def _magnified_by(self, node: Node) -> Iterator[Node]:
        """The operand that it divides by what may be a step, or multiplies with the inverse."""
        if node.kind == "divide" and self._may_be_small(node.inputs[1]):
            yield node.inputs[0]
        elif node.kind == "multiply":
            for x, factor in (node.inputs, node.inputs[::-1]):
                source = factor.original
                if source.kind == "divide" and source.size == 1:
                    yield from [x] if self._may_be_small(source.inputs[1]) else []
                elif abs(factor.number or 0) >= _LEAST_MAGNIFICATION:
                    yield x

    def _may_be_small(self, node: Node) -> bool:
        if not self._roles.is_given(node):
            return False
        known = self._constants.array(node.original.values[0])
        return known is None or bool((abs(known) * _LEAST_MAGNIFICATION <= 1).any())

    def _number_values(self) -> None:
        numbers: dict[Hashable, int] = {}
        for node in self._flow.in_dataflow_order:
            if (base := self._base_of(node)) in self._classes:
                self._unperturbed[node] = self._unperturbed[base]
                self._classes[node] = self._classes[base]
            else:
                self._unperturbed[node] = node
                self._classes[node] = numbers.setdefault(self._key(node), len(numbers))

    def _key(self, node: Node) -> Hashable:
        if (number := node.number) is not None:
            return number
        if node.op is None or not (node.inputs or node.kind in _TOLD_APART_BY_ATTRIBUTES):
            return node
        inputs = tuple(self._classes.get(x) for x in self._flow.computed_before(node))
        is_told_apart = node.kind in _TOLD_APART_BY_ATTRIBUTES
        attributes = tuple(node.op.opaque_attributes().values()) if is_told_apart else ()
        return node.kind, node.combiner, node.values[0].index, attributes, inputs

    def _base_of(self, node: Node) -> Node | None:
        """The value that it copies, scales, or moves by what may be a small step."""
        if node.kind in _UNCHANGING or node.is_invariant:
            return node.inputs[0]
        if node.kind in ("select", "concatenate") and node.floats:
            are_alike = len({self._classes.get(x) for x in node.floats}) == 1
            return node.floats[0] if are_alike else None
        if node.kind in ("scatter", "dynamic_update_slice") and len(node.floats) == 2:
            return node.floats[0] if self._roles.is_given(node.floats[1]) else None
        if node.kind not in (*SUMS, "multiply") or not node.is_f32:
            return None
        base, other = sorted(node.inputs, key=self._weight_as_base, reverse=True)
        if node.kind == "multiply":
            return base if other.is_scalar and self._roles.is_given(other) else None
        # A token's embedding is no step away from its position's.
        is_input = self._roles.is_given(other) and other not in self._roles.computed
        return base if is_input or self._roles.is_step(other) else None

    def _weight_as_base(self, node: Node) -> tuple[bool, bool, bool, int, int]:
        """A sort key for the terms of `x + d`: the point is the larger, or has more users."""
        source, roles = node.original, self._roles
        is_scaled_down = roles.has_small_factor(source)
        is_computed = not roles.is_given(node)
        return source.size > 1, not is_scaled_down, is_computed, source.size, len(source.users)


def _extrapolates(total: Node) -> bool:
    """Whether it is like a sampler's `3 * a - b`. The weights of a difference add up to zero."""
    weights = weights_in(total)
    is_weighted = len(set(map(abs, weights))) > 1
    return is_weighted and abs(sum(weights)) * _LEAST_MAGNIFICATION > sum(map(abs, weights))
