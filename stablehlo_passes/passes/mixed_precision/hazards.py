"""The values that rounding to half precision would ruin."""

from collections.abc import Iterable, Iterator, Sequence

import ml_dtypes
import numpy as np

from stablehlo_passes.ir import traits, types
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Compare, Constant, CustomCall
from stablehlo_passes.ir.types import DType
from stablehlo_passes.passes.mixed_precision.flow import (
    PRODUCTS,
    SUMS_OVER_DEVICES,
    Flow,
    Node,
    downstream,
    reach,
    upstream,
)
from stablehlo_passes.passes.mixed_precision.roles import is_linear, number_in

_SOLVERS = ("cholesky", "triangular_solve")
_SOLVER_TARGETS = ("lapack_", "cusolver_", "cusparse_", "cu_", "Eigh", "LuDecomposition", "Qr")
_RANKING_TARGETS = ("ApproxTopK", "mhlo.topk")
_FIRST_INDEX = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
_KEEPS_MAGNITUDE = ("add", "subtract", "multiply", "convert", "scatter")
_OF_LIMITED_DOMAIN = ("sqrt", "rsqrt", "log", "chlo.acos", "chlo.asin")
_PERIODIC = ("sine", "cosine", "tan", "chlo.tan")


class Hazards:
    def __init__(self, flow: Flow, dtype: DType) -> None:
        self.dtype = dtype
        self.sensitive = _sensitive_values(flow)
        self.overflowing = _overflowing_values(flow, dtype)
        self.wide_integers = _wide_integers(flow)
        self.solutions = downstream(filter(_is_solver, flow.nodes), is_linear)
        """They may be large and nearly cancel in a product, as a Gaussian process's weights do."""
        self.indicators = _indicators(flow)
        self.logits = _logits(flow)
        self.terms_of_collectives = _terms_of_collectives(flow)
        self._compared = _values_compared_for_equality(flow)

    def unrounded(self, precise_products: Sequence[Node]) -> set[Node]:
        """What is never rounded for storage, given the products that need f32's accuracy."""
        operands = upstream(_inputs_of(precise_products), _is_no_product)
        sums = downstream(precise_products, is_linear)
        return operands.union(sums, self.sensitive, self.overflowing, self.logits, self._compared)


def _sensitive_values(flow: Flow) -> dict[Node, str]:
    """Those in which a small error changes a result wholly, back to the nearest products.

    Each comes with what it feeds.
    """
    solved = upstream(_inputs_of(filter(_is_solver, flow.nodes)), _is_no_product)
    # In `H @ P @ H.T`, rounding the inner product would leave a matrix that is not symmetric.
    solved = upstream(solved, lambda node: node.is_copy or node.kind in PRODUCTS)
    sinks = {
        "a solve or a factorization": solved,
        "the condition of a loop": _iterated_until_convergence(flow),
        "an index or a ranking": [
            *_inputs_of(filter(_ranks, flow.nodes)),
            *_floats_behind(_indices(flow)),
        ],
        "a comparison for equality": _inputs_of(filter(_tests_for_equality, flow.nodes)),
    }
    # In the distance `sqrt(x @ x - 2 * x @ y + y @ y)`, an error can leave a negative number.
    bounded = _inputs_of(node for node in flow.nodes if node.kind in _OF_LIMITED_DOMAIN)
    found = dict.fromkeys(upstream(bounded, is_linear), "a root or a logarithm")
    # An angle may be many turns, and its relative error then as large as one.
    angles = _inputs_of(node for node in flow.nodes if node.kind in _PERIODIC)
    found |= dict.fromkeys(upstream(angles, is_linear), "an angle")
    for what, starts in sinks.items():
        for node in upstream(starts, lambda x: _is_float(x) and _is_no_product(x)):
            found.setdefault(node, what)
    return found


def _values_compared_for_equality(flow: Flow) -> set[Node]:
    """The gradient of a maximum asks which element equals it, so both must round alike."""
    comparisons = (node for node in flow.nodes if _direction(node) in ("EQ", "NE"))
    return upstream(_inputs_of(comparisons), lambda node: node.is_copy)


def _logits(flow: Flow) -> set[Node]:
    """What goes into a softmax. The exponential turns an absolute error into a relative one."""
    summed = upstream(
        _inputs_of(node for node in flow.nodes if node.kind == "reduce" and node.combiner == "add"),
        lambda node: node.is_copy,
    )
    exponentials = (node for node in summed if node.kind in ("exponential", "exp2"))
    return upstream(exponentials, _is_no_product)


def _terms_of_collectives(flow: Flow) -> set[Node]:
    sums = (node for node in flow.nodes if node.kind in SUMS_OVER_DEVICES)
    return upstream(_inputs_of(sums), lambda node: node.is_copy or node.kind == "add")


def _overflowing_values(flow: Flow, dtype: DType) -> set[Node]:
    """Those that may hold a constant beyond the type's range, such as a mask's fill."""

    def users(node: Node) -> Iterator[Node]:
        for user in node.users:
            is_dividend = user.kind == "divide" and user.inputs[0] is node
            if user.is_copy or user.kind in _KEEPS_MAGNITUDE or is_dividend:
                yield from () if _replaces_an_infinity(user, node) else (user,)

    return reach((node for node in flow.nodes if _overflows(node, dtype)), users)


def _wide_integers(flow: Flow) -> set[Node]:
    """Floats that hold counts or positions. Half precision has every integer only up to 256."""

    def is_source(node: Node) -> bool:
        if node.kind == "convert" and (source := node.inputs[0].values[0]).is_static:
            return types.is_integer(source.dtype) and types.bit_width(source.dtype) > 8
        return node.kind == "iota"

    starts = (node for node in flow.nodes if node.is_f32 and node.size > 1 and is_source(node))
    return downstream(starts, lambda node: node.is_copy or _adds_a_number(node))


def _indicators(flow: Flow) -> set[Node]:
    """Floats that are all zero or one, such as a one-hot encoding."""

    def is_source(node: Node) -> bool:
        if node.kind == "convert" and (source := node.inputs[0].values[0]).is_static:
            return bool(source.dtype == types.BOOL)
        if node.kind in ("select", "scatter"):
            return all(number_in(x) in (0, 1) for x in node.floats)
        return False

    found = {node for node in flow.nodes if node.is_f32 and is_source(node)}
    for node in flow.nodes:
        if (node.is_copy or node.kind == "multiply") and not found.isdisjoint(node.floats):
            others = (x for x in node.floats if x not in found and x is not node)
            if all(number_in(x) in (0, 1) for x in others):
                found.add(node)
    return found


def _inputs_of(nodes: Iterable[Node]) -> list[Node]:
    return [x for node in nodes for x in node.inputs if _is_float(x)]


def _is_float(node: Node) -> bool:
    value = node.values[0]
    return value.is_static and (types.is_float(value.dtype) or value.dtype.kind == "c")


def _is_no_product(node: Node) -> bool:
    return node.kind not in PRODUCTS


def _adds_a_number(node: Node) -> bool:
    return node.kind in ("add", "subtract") and any(x.original.size == 1 for x in node.inputs)


def _is_solver(node: Node) -> bool:
    op = node.op
    return (
        op.target.startswith(_SOLVER_TARGETS)
        if isinstance(op, CustomCall)
        else (node.kind in _SOLVERS)
    )


def _ranks(node: Node) -> bool:
    """Whether floats are sorted for it, or it is an integer from `argmax` or a conversion."""
    value, op = node.values[0], node.op
    if isinstance(op, CustomCall):
        return op.target in _RANKING_TARGETS
    is_integer = value.is_static and types.is_integer(value.dtype)
    return node.kind in ("sort", "chlo.top_k") or (
        is_integer and node.kind in ("convert", "reduce")
    )


def _iterated_until_convergence(flow: Flow) -> set[Node]:
    """All that a loop computes for the floats that end it. With rounding, it might never end."""
    found: set[Node] = set()
    for loop in dict.fromkeys(node.maker for node in flow.nodes if node.kind == "while"):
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
    exact = upstream(decisions, lambda node: not _is_float(node))
    return _inputs_of(node for node in exact if node.kind == "compare")


def _direction(node: Node) -> str | None:
    return node.op.direction if isinstance(node.op, Compare) else None


def _tests_for_equality(node: Node) -> bool:
    """But for tests for zero, NaN or infinity, which rounding keeps, and those of gradients."""
    if _direction(node) not in ("EQ", "NE") or not all(map(_is_float, node.inputs)):
        return False
    lhs, rhs = (x.original for x in node.inputs)
    if lhs is rhs or any(number_in(x) in (0, np.inf, -np.inf) for x in (lhs, rhs)):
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
        if other.kind in ("maximum", "minimum") or _direction(other) in ("GT", "GE", "LT", "LE")
    )


def _is_picked_from(picked: Node, source: Node) -> bool:
    return picked.is_copy and any(x.original is source for x in picked.inputs)


def _replaces_an_infinity(select: Node, fill: Node) -> bool:
    """As `nan_to_num` does. The constant is then only where the model has overflowed already."""
    if select.kind != "select" or number_in(fill) is None:
        return False
    tests = upstream([select.inputs[0]], lambda node: node.kind in ("and", *traits.VIEWS))
    compared = (x for test in tests if _direction(test) == "EQ" for x in test.inputs)
    return any(number_in(x) in (np.inf, -np.inf) for x in compared)


def _overflows(node: Node, dtype: DType) -> bool:
    if not isinstance(node.op, Constant) or not node.is_f32 or (array := node.op.array) is None:
        return False
    magnitudes = np.abs(compact(array))
    return bool(np.any(np.isfinite(magnitudes) & (magnitudes > float(ml_dtypes.finfo(dtype).max))))
