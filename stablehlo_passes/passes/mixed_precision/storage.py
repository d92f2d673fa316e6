"""Which values are kept in half precision, once the products are chosen.

Some values are rounded because they go to memory between two kernels. Then the type spreads to the
ops that only copy them, which rounds nothing more.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from itertools import filterfalse

import numpy as np

from stablehlo_passes.ir import Rewriter, traits
from stablehlo_passes.ir.graph import Use
from stablehlo_passes.ir.retyping import change_types
from stablehlo_passes.ir.traits import BOUNDARIES
from stablehlo_passes.ir.types import DType
from stablehlo_passes.passes.mixed_precision.flow import (
    SUMS_OVER_DEVICES,
    Flow,
    Node,
    downstream,
    upstream,
)
from stablehlo_passes.passes.mixed_precision.roles import Roles, is_stack

_MOVING_COLLECTIVES = ("all_gather", "all_to_all", "collective_broadcast", "collective_permute")


class Stored(Enum):
    """Why a value is rounded. The values are words for the report."""

    RESULT = "a product's result"
    BIASED = "a product's result with its bias"
    RESIDUAL = "the residual stream"
    SAVED = "an activation that is saved or passed on"
    COLLECTIVE = "a sum across devices"


@dataclass(frozen=True)
class Planner:
    flow: Flow
    roles: Roles
    dtype: DType
    products: Mapping[Node, bool]
    """The products that get narrow operands, and whether devices add up each one's results."""
    unrounded: set[Node]
    f32_uses: Container[Use]
    """Operands of those products that are rounded later."""
    f32_residuals: bool
    narrow_collectives: bool

    def rounded(self) -> dict[Node, Stored]:
        rounded = {node: Stored.RESULT for node in self.products if self._rounds_result(node)}
        returned = upstream(self.flow.returned, lambda node: node.is_copy)
        depths = _depths(self.flow)
        for node in self.flow.nodes:
            if node in self.roles.computed and node not in self.unrounded:
                reason = self._why_stored(node, rounded, depths, node in returned)
                if reason and node.may_change_type:
                    rounded[node] = reason
        return rounded

    def retype(self, rewriter: Rewriter, rounded: Iterable[Node]) -> None:
        """Give the narrow type to those values, to copies of them and to the products' operands."""
        narrow = set(rounded)
        # A value that is only ever read rounded may as well be rounded at once, and the reverse.
        narrow |= self._only_read_rounded(narrow)
        narrow |= self._copies_of(narrow)
        ordered = [node for node in self.flow.nodes if node in narrow]
        values = [value for node in ordered for value in node.values]
        change_types(rewriter, values, dict.fromkeys(self._uses_in(ordered)), self.dtype)

    def _rounds_result(self, product: Node) -> bool:
        if not product.is_f32:
            return False
        if self.products[product]:
            return self.narrow_collectives
        # cuDNN gives its operands' type. For an f32 result, XLA would widen them again.
        if product.kind == "convolution":
            return True
        return product in self.roles.before_products and product not in self.unrounded

    def _why_stored(
        self, node: Node, rounded: dict[Node, Stored], depths: dict[Node, int], is_returned: bool
    ) -> Stored | None:
        roles = self.roles
        if node.kind in SUMS_OVER_DEVICES and self.narrow_collectives:
            return (
                Stored.COLLECTIVE if node.combiner == "add" and roles.is_activation(node) else None
            )
        if node not in roles.before_products:
            return None
        if node.is_carry and not is_stack(node):
            return Stored.RESIDUAL if self._is_stream(node) else None
        if node.kind == "add" and roles.is_activation(node):
            for term, other in (node.inputs, node.inputs[::-1]):
                # cuBLAS and cuDNN add a bias before they round, but only one of the result's type.
                # A number is no bias, and `1 + y` would lose the digits of a small `y`.
                is_bias = 1 < other.original.size < node.size
                if is_bias and rounded.get(term.original) is Stored.RESULT:
                    return Stored.BIASED
            # The earlier term has to wait in memory while a product computes the later one.
            waits = len({depths.get(x, 0) for x in node.inputs}) > 1
            if waits and self._is_stream(node) and all(map(self._is_whole_activation, node.inputs)):
                return Stored.RESIDUAL
        if node.kind == "multiply" and all(map(self._is_whole_activation, node.inputs)):
            # XLA stores what is summed now and read again later, as squeeze-and-excitation's input
            # is. It would drop a pair of converts, so the last op itself gets the narrow type.
            is_summed = any(user.kind == "reduce" for user in node.users)
            if is_summed and any(depths[x] > depths[node] for x in node.users if not x.is_product):
                return Stored.SAVED
        if node.kind in BOUNDARIES and not is_returned and self._is_saved(node):
            return Stored.SAVED
        return None

    def _is_whole_activation(self, node: Node) -> bool:
        return self.roles.is_activation(node) and node.original.size == node.size

    def _is_stream(self, node: Node) -> bool:
        """Whether it is an activation that may be rounded on its way from layer to layer."""
        return self.roles.is_activation(node) and not self.f32_residuals

    def _is_saved(self, node: Node) -> bool:
        if node.kind != "while":
            return self._is_stream(node)
        if not is_stack(node):
            return False
        # A backward loop alone reads what `scan` saves. Its other results may be a trajectory.
        readers = downstream([node], lambda x: x.kind in traits.VIEWS)
        update = node.inputs[1].original
        if not all(x in readers or x is update or x.is_invariant for r in readers for x in r.users):
            return False
        source = update.inputs[1].original
        if source.kind == "while":
            return self._is_stream(source)
        return source in self.roles.computed and not source.is_product

    def _is_copy(self, node: Node) -> bool:
        is_collective = self.narrow_collectives and node.kind in _MOVING_COLLECTIVES
        return (node.is_copy or is_collective) and node.may_change_type

    def _uses_in(self, narrow: Iterable[Node]) -> Iterator[Use]:
        for node in (*self.products, *narrow):
            for use, operand in zip(node.operands, node.inputs, strict=True):
                if operand.is_f32 and use not in self.f32_uses:
                    yield use

    def _only_read_rounded(self, narrow: set[Node]) -> set[Node]:
        """Copies that are only read rounded. Narrowing them converts a weight outside its loop."""
        copies = {node for node in self.flow.nodes if node.uses and self._is_copy(node)} - narrow
        passing = {*self._uses_in(narrow), *(use for node in copies for use in node.operands)}
        read_in_f32 = (node for node in copies if not passing.issuperset(node.uses))
        found = copies - upstream(read_in_f32, copies.__contains__)
        # To convert before taking a part would convert more than is read.
        parts = {node for node in found if node.kind in (*traits.SLICING, "gather")}
        wasteful = {node for node in parts if node.inputs[0] not in found}
        return found - wasteful

    def _copies_of(self, narrow: set[Node]) -> set[Node]:
        copies = {node for node in self.flow.nodes if self._is_copy(node)} - narrow
        sources = {x for node in copies for x in node.floats} - copies - narrow
        found = copies - downstream(filterfalse(self._is_exact, sources), copies.__contains__)
        # Of the constants' copies, only those that meet a rounded value.
        return downstream(narrow, found.__contains__) - narrow

    def _is_exact(self, node: Node) -> bool:
        """Whether it is widened from the narrow type, or a constant that this type has."""
        if node.converted_from == self.dtype:
            return True
        with np.errstate(over="ignore"):
            number = node.number
            return number is not None and float(self.dtype.type(number)) == number


def _depths(flow: Flow) -> dict[Node, int]:
    """The most products on a path to each value, counted from the start of its block."""
    depths: dict[Node, int] = defaultdict(int)
    for node in flow.nodes:
        inputs = (depths[x] for x in node.inputs if x.block == node.block)
        is_kernel = node.is_product or node.kind in BOUNDARIES
        depths[node] = max(inputs, default=0) + is_kernel
    return depths
