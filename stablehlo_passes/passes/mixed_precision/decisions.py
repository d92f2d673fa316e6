"""Finds the floats that decide something: an index, a tie, or the end of a loop."""

from collections.abc import Iterable, Iterator

import numpy as np

from stablehlo_passes.ir import traits, types
from stablehlo_passes.ir.ops import CustomCall, Elementwise
from stablehlo_passes.passes.mixed_precision.flow import (
    Flow,
    Node,
    downstream,
    float_inputs,
    upstream,
)
from stablehlo_passes.passes.mixed_precision.roles import Roles

_RANKING_TARGETS = ("ApproxTopK", "mhlo.topk")
_FIRST_INDEX = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
_ROUNDING = ("ceil", "floor", "round_nearest_afz", "round_nearest_even")
_SELECTING = traits.VIEWS | traits.SLICING | {"gather", "select"}
_FARTHEST_FROM_A_TEST = 8
"""In ops. `isclose(d, d.min())` has five between its comparison and the minimum."""


def ranked(flow: Flow) -> list[Node]:
    """The floats that are sorted, binned, or compared to get an index."""
    return [*float_inputs(filter(_ranks, flow.nodes)), *_floats_behind(_indices(flow))]


def compared_for_equality(flow: Flow) -> list[Node]:
    return float_inputs(filter(_tests_for_equality, flow.nodes))


def tied(flow: Flow, roles: Roles) -> list[Node]:
    """The floats that are compared with their like, as in `d <= d.min() + margin`."""
    tests = flow.of_kind("compare", "sign")
    found = [source for test in tests for source in _compared_with_itself(test)]
    return found + float_inputs(test for test in tests if _orders_two_results(test, roles))


def _orders_two_results(test: Node, roles: Roles) -> bool:
    """As in `y > y.mean()`, and unlike a ReLU's `y > 0` or a test of the gradients' norm."""
    if test.direction in (None, "EQ", "NE") or any(map(roles.is_given, test.inputs)):
        return False
    return any(map(roles.is_activation, test.inputs))


def _compared_with_itself(test: Node) -> Iterator[Node]:
    level, near = set(float_inputs([test])), set[Node]()
    for _ in range(_FARTHEST_FROM_A_TEST):
        near |= level
        level = set(float_inputs(filter(_keeps_order, level))) - near
    sources = {node.original for node in near}
    for node in near:
        is_extreme = node.kind in ("reduce", "reduce_window") and node.is_copy
        if is_extreme and node.inputs[0].original in sources and not _is_counted(test):
            yield node.inputs[0]
    if test.direction not in (None, "EQ", "NE"):
        # A rank is counted with `s[:, None] > s`, or with `s > s[label]`.
        lhs, rhs = (upstream([x], lambda node: node.kind in _SELECTING) for x in test.inputs)
        if any(x.original.size < x.size for x in test.inputs):
            yield from (node for node in lhs & rhs if node.is_f32 and node.size > 1)


def _keeps_order(node: Node) -> bool:
    """Not an exponential: a softmax subtracts its maximum, but what follows tests for no tie."""
    is_arithmetic = isinstance(node.op, Elementwise) and node.kind not in ("exponential", "exp2")
    return is_arithmetic or node.kind in traits.VIEWS


def must_round_alike(flow: Flow) -> set[Node]:
    """The gradient of a maximum asks which element equals it, so both must round alike."""
    comparisons = (node for node in flow.nodes if node.direction in ("EQ", "NE"))
    return upstream(float_inputs(comparisons), lambda node: node.is_copy)


def _ranks(node: Node) -> bool:
    """Whether it sorts or rounds floats, or is an integer from `argmax` or a conversion."""
    value, op = node.values[0], node.op
    if isinstance(op, CustomCall):
        return op.target in _RANKING_TARGETS
    is_integer = value.is_static and types.is_integer(value.dtype)
    return node.kind in ("sort", "chlo.top_k", *_ROUNDING) or (
        is_integer and node.kind in ("convert", "reduce")
    )


def iterated_until_convergence(flow: Flow) -> set[Node]:
    """All that a loop computes for the floats that end it. With rounding, it might never end."""
    found: set[Node] = set()
    for loop in dict.fromkeys(node.maker for node in flow.of_kind("while")):
        if tested := _floats_behind([flow[loop.regions[0].returned[0]]]):
            inside = {flow[x] for op in (loop, *loop.nested_ops()) for x in op.results}
            found |= upstream(tested, inside.__contains__)
    return found


def _indices(flow: Flow) -> Iterator[Node]:
    for node in flow.nodes:
        if node.kind in _FIRST_INDEX:
            yield from node.inputs[_FIRST_INDEX[node.kind] :]
        elif node.kind == "scatter":
            yield node.inputs[len(node.inputs) // 2]


def _floats_behind(decisions: Iterable[Node]) -> list[Node]:
    """The floats that are compared to get these integers or booleans."""
    exact = upstream(decisions, lambda node: not node.is_float)
    return float_inputs(node for node in exact if node.kind == "compare")


def _tests_for_equality(node: Node) -> bool:
    """But for tests for zero, NaN or infinity, which rounding keeps, and those of gradients."""
    if node.direction not in ("EQ", "NE") or not all(x.is_float for x in node.inputs):
        return False
    lhs, rhs = (x.original for x in node.inputs)
    if lhs is rhs or any(x.number in (0, np.inf, -np.inf) for x in (lhs, rhs)):
        return False
    if _is_picked_from(lhs, rhs) or _is_picked_from(rhs, lhs):
        # The gradient of `max` is shared among ties, and so counts them. A router's mask does not.
        return "reduce" in (lhs.kind, rhs.kind) and not _is_counted(node)
    return not _breaks_a_tie(node)


def _is_counted(test: Node) -> bool:
    """Whether something is divided by the number of elements that pass it."""
    counts = downstream([test], lambda node: node.kind in ("convert", "reduce", *traits.VIEWS))
    return any(x.kind == "divide" and x.inputs[1] is count for count in counts for x in count.users)


def _breaks_a_tie(test: Node) -> bool:
    """Whether the same two values are also ordered, as in the gradient of `clip`."""
    pair = {x.original for x in test.inputs}
    return any(
        {x.original for x in other.inputs} == pair
        for other in min(test.inputs, key=lambda x: len(x.users)).users
        if other.kind in ("maximum", "minimum") or other.direction in ("GT", "GE", "LT", "LE")
    )


def _is_picked_from(picked: Node, source: Node) -> bool:
    return picked.is_copy and any(x.original is source for x in picked.inputs)
