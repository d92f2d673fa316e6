"""Finds the products whose results nearly cancel, so that rounding leaves few correct digits.

    blur(x * x) - blur(x) ** 2          a variance or a covariance
    |x|² - 2 * x @ c + |c|²             a distance, also as 1 - cosine
    x - blur(x),  y[1:] - y[:-1]        a high-pass filter, also as a stencil or as (I - a) @ x

In each, the same value reaches a sum twice, with opposite signs. Rounding that value does no harm,
since both sides get the same error; so batch norm needs no f32 convolution. What lies between it
and the sum must not round.
"""

from collections.abc import Iterator
from itertools import combinations, permutations, product
from typing import NamedTuple

import numpy as np

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import traits
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.ir.traits import PRODUCTS
from stablehlo_passes.passes.mixed_precision.flow import (
    SUMS,
    Flow,
    Node,
    downstream,
    is_linear,
    upstream,
)
from stablehlo_passes.passes.mixed_precision.roles import Roles, is_vector
from stablehlo_passes.passes.mixed_precision.terms import (
    LinearMaps,
    Signed,
    plain_terms,
    sides_of,
)

_LARGEST_SUM_OF_A_STENCIL = 2e-3
"""A filter is a stencil if its taps add up to less than this share of their magnitudes, which is
bf16's rounding error. A truncated Laplacian of a Gaussian has less; trained weights far more."""
_LEAST_FILL = 100


class _Multiplication(NamedTuple):
    """A term of a sum that has two factors, each with the values in which it is linear."""

    sign: int
    lhs: set[Node]
    rhs: set[Node]

    def may_cancel(self, other: "_Multiplication") -> bool:
        """A square of what the other has as a factor may, and so may the same two factors."""
        if self.sign == other.sign:
            return False
        if self.lhs & self.rhs & (other.lhs | other.rhs):
            return True
        orders = (other.lhs, other.rhs), (other.rhs, other.lhs)
        return any(self.lhs & lhs and self.rhs & rhs for lhs, rhs in orders)


class Differences:
    def __init__(self, flow: Flow, roles: Roles, constants: ConstantValues) -> None:
        self._flow, self._roles, self._constants = flow, roles, constants
        self._maps = LinearMaps(roles)

    def cancelling(self) -> Iterator[Node]:
        """The products, and the values between them and their difference."""
        for node in self._flow.nodes:
            if node.kind in SUMS and node.is_f32 and not self._roles.is_given(node):
                yield from self._between_shared_value_and(node)
                yield from self._behind_neighbours(node)
                yield from self._near_one_in(node)
                yield from self._known_distances_in(node)
        for node in self._flow.products:
            if self._has_a_stencil(node) or any(
                self._holds_own_squares(x) or self._is_a_laplacian(x) for x in node.inputs
            ):
                yield node
                yield from upstream(node.inputs, is_linear)

    def _between_shared_value_and(self, total: Node) -> set[Node]:
        left, right = map(self._maps.behind_side, sides_of(total))
        if not any(node.is_product for node in (*left, *right)):
            return set()
        opposed = {node for node, sign in left.items() if right.get(node) == -sign}
        # Distances can be read off a Gram matrix `g`, as `g[i, i] + g[j, j] - 2 * g[i, j]`.
        found = {node for node in opposed if node.is_product and node.square_of}
        if opposed and not self._is_gradient_step(total, {*left, *right}):
            found |= _between(total, set(left), set(right))

        terms = self._multiplications(left, right), self._multiplications(right, left)
        if any(a.may_cancel(b) or b.may_cancel(a) for a, b in product(*terms)):
            behind = (
                set(side).union(*(term.lhs | term.rhs for term in each))
                for side, each in zip((left, right), terms, strict=True)
            )
            found |= _between(total, *behind)
            found |= _stacked_moments(left, terms[1]) | _stacked_moments(right, terms[0])
        return found

    def _is_gradient_step(self, total: Node, behind: set[Node]) -> bool:
        """Whether the sum is like `w - rate * x.T @ (x @ w)`, and not `x - blur(x, ones) / 25`."""
        operands = (x for node in behind if node.is_product for x in node.inputs)
        has_constant = any(self._constants.is_from_constants(x.values[0]) for x in operands)
        return not has_constant and any(map(self._roles.is_step, total.inputs))

    def _multiplications(
        self, side: dict[Node, int], other_side: dict[Node, int]
    ) -> list[_Multiplication]:
        found = []
        for node, sign in side.items():
            if factors := node not in other_side and self._factors_of(node):
                lhs, rhs = (self._maps.behind_factor(x, bool(node.square_of)) for x in factors)
                # In `(-2 * x) @ c`, the sign is in a factor.
                sign *= _sign_of(factors[0]) * _sign_of(factors[1])
                found.append(_Multiplication(sign, set(lhs), set(rhs)))
        return found

    def _factors_of(self, node: Node) -> list[Node]:
        if base := node.square_of:
            return [base, base]
        # A column times a row is an outer product, although either would pass for a scale.
        scales = node.kind == "multiply" and sum(map(self._maps.is_scale, node.inputs)) == 1
        return node.inputs if node.kind in ("multiply", *PRODUCTS) and not scales else []

    def _behind_neighbours(self, total: Node) -> set[Node]:
        """In `y[1:] - y[:-1]`, the elements of `y` that meet have each been rounded otherwise."""
        left, right = (plain_terms(side) for side in sides_of(total))
        sources = [node for node, sign in left if (node, -sign) in right]
        shifted = (
            node
            for node in sources
            if any(x.kind in ("gather", "pad", *traits.SLICING) for x in _readers(node))
        )
        return upstream(shifted, is_linear)

    def _near_one_in(self, total: Node) -> Iterator[Node]:
        """The products behind `1 - y`, where `y` is a cosine or a quotient and so may be near 1."""
        for (constant, sign), other in permutations(sides_of(total)):
            if number := constant.number:
                for node, its_sign in plain_terms(other):
                    if its_sign * sign * number < 0:
                        yield from _products_of_unit_vectors(node.square_of or node)
                        if node.kind == "divide":
                            yield from self._between_shared_value_and(node)

    def _known_distances_in(self, total: Node) -> Iterator[Node]:
        """The product in `a[:, None] - 2 * x @ c + b`, with given norms, or in `q.T @ q - I`."""
        terms = [term for side in sides_of(total) for term in plain_terms(side)]
        for node, sign in terms:
            if node.is_product:
                given = [x for x, other in terms if other != sign and self._roles.is_given(x)]
                vectors = [x for x in given if x.size > 1 and is_vector(x)]
                has_norms = any(a.size * b.size == node.size for a, b in combinations(vectors, 2))
                identities = (x for x in given if _is_diagonal(x) and not _is_a_mask(x))
                if has_norms or (node.square_of and any(identities)):
                    yield node

    def _is_a_laplacian(self, operand: Node) -> bool:
        """Whether it is the difference of a diagonal matrix and a given one."""
        if operand.original.kind not in SUMS or not self._roles.is_given(operand):
            return False
        terms = plain_terms((operand, 1))
        return any(i != j and _is_diagonal(a) for (a, i), (_, j) in permutations(terms, 2))

    def _has_a_stencil(self, node: Node) -> bool:
        """Whether an operand is a constant whose taps add up to zero, as a derivative's do."""
        if not (op := self._flow.static_products.get(node)):
            return False
        sides = [*zip(op.operands, op.contracted_dims, strict=True)]
        # A convolution's first operand is the image.
        for operand, dims in sides[1:] if isinstance(op, Convolution) else sides:
            if (taps := self._constants.array(operand)) is not None:
                taps = taps.astype(np.float32, copy=False)
                with np.errstate(all="ignore"):
                    sums, magnitudes = np.abs(taps.sum(dims)), np.abs(taps).sum(dims)
                # The rows at a boundary may have other sums.
                balanced = np.sum(sums < _LARGEST_SUM_OF_A_STENCIL * magnitudes)
                if 2 * balanced > np.count_nonzero(magnitudes):
                    return True
        return False

    def _holds_own_squares(self, operand: Node) -> bool:
        """Whether it is like `[x, |x|², 1]`, which times `[-2 * c, 1, |c|²]` is a distance."""
        if operand.original.kind != "concatenate":
            return False
        parts = [self._maps.behind_side((x, 1)) for x in operand.original.inputs]
        return any(
            node.square_of in other
            for part, other in permutations(parts[:4], 2)
            for node in part
            if node not in other and node.size > operand.size / 2
        )


def _between(total: Node, left: set[Node], right: set[Node]) -> set[Node]:
    """The values between the sum and a value that both sides share. Empty if none is a product."""
    shared = left & right
    reached = [
        upstream([start], (side - shared).__contains__)
        for start, side in zip(total.inputs, (left, right), strict=True)
    ]
    private = (reached[0] | reached[1]) & (left ^ right)
    found = downstream(reached[0] & reached[1] & shared, private.__contains__) - shared
    return found if any(node.is_product for node in found) else set()


def _stacked_moments(side: dict[Node, int], opposite: list[_Multiplication]) -> set[Node]:
    """One product may give both `blur(x * x)` and `blur(x)`, as parts that round separately."""
    shared = {node for term in opposite for node in term.lhs & term.rhs if node in side}
    stacks = (node for node in shared if node.kind == "concatenate")
    found = downstream(stacks, shared.__contains__)
    return found if any(node.is_product for node in found) else set()


def _is_diagonal(node: Node) -> bool:
    """Whether it is built on a test of two positions for equality, as `eye` and `diag` are."""
    passed = ("convert", "multiply", "select", *traits.VIEWS)
    for test in upstream([node], lambda x: x.kind in passed):
        if test.direction == "EQ":
            positions = (upstream([x], lambda x: x.kind in ("add", *passed)) for x in test.inputs)
            if all(any(x.kind == "iota" for x in each) for each in positions):
                return True
    return False


def _is_a_mask(diagonal: Node) -> bool:
    """Whether it is scaled as in `z @ z.T - 1e9 * I`, which hides a diagonal and cancels none."""
    factors = (x for reader in _readers(diagonal) for x in reader.factors)
    return any(abs(x.number or 0) >= _LEAST_FILL for x in factors)


def _sign_of(factor: Node) -> int:
    terms: list[Signed] = [] if factor.original.kind in SUMS else plain_terms((factor, 1))
    return terms[0][1] if len(terms) == 1 else 1


def _readers(node: Node) -> Iterator[Node]:
    views = downstream([node], lambda user: user.kind in traits.VIEWS)
    return (user for view in views for user in view.users)


def _products_of_unit_vectors(term: Node) -> list[Node]:
    """The vectors may be divided by their lengths before the product, or after it."""
    if term.is_product:
        vectors = (vector for x in term.inputs for vector, _ in plain_terms((x, 1)))
        return [term] if all(map(_divided_by_a_length, vectors)) else []
    found = upstream([term], lambda node: bool(_divided_by_a_length(node)))
    return [node for node in found if node.is_product]


def _divided_by_a_length(node: Node) -> bool:
    root = {"divide": "sqrt", "multiply": "rsqrt"}.get(node.kind)
    factors = node.inputs[1:] if node.kind == "divide" else node.inputs
    # A length may have a floor or an epsilon, and may be the product of two.
    passed = ("add", "maximum", "multiply", *traits.VIEWS)
    behind = factors if root else []
    for _ in range(6):
        if any(x.kind == root for x in behind):
            return True
        behind = [x for each in behind if each.kind in passed for x in each.inputs]
    return False
