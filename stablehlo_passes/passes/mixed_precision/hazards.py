"""The values that rounding to half precision would ruin."""

from collections.abc import Iterable, Iterator, Sequence

import ml_dtypes
import numpy as np

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import traits, types
from stablehlo_passes.ir.constants import compact
from stablehlo_passes.ir.ops import Constant, CustomCall
from stablehlo_passes.ir.types import DType
from stablehlo_passes.ir.walks import reach
from stablehlo_passes.passes.mixed_precision import decisions
from stablehlo_passes.passes.mixed_precision.differences import Differences
from stablehlo_passes.passes.mixed_precision.finite_differences import FiniteDifferences
from stablehlo_passes.passes.mixed_precision.flow import (
    SUMS_OVER_DEVICES,
    Flow,
    Node,
    all_floats_behind,
    downstream,
    float_inputs,
    is_linear,
    upstream,
)
from stablehlo_passes.passes.mixed_precision.gradients import gradients_of
from stablehlo_passes.passes.mixed_precision.integration import propagators
from stablehlo_passes.passes.mixed_precision.roles import Roles

_SOLVERS = ("cholesky", "triangular_solve")
_SOLVER_TARGETS = ("lapack_", "cusolver_", "cusparse_", "cu_", "Eigh", "LuDecomposition", "Qr")
_KEEPS_MAGNITUDE = ("add", "subtract", "multiply", "convert", "scatter")
_STEEP = {
    *("cbrt", "log", "log2", "log_plus_one", "rsqrt", "sqrt"),
    *(
        f"chlo.{name}"
        for name in ("acos", "acosh", "asin", "atanh", "digamma", "erf_inv", "lgamma")
    ),
}
"""Their slopes are infinite somewhere, and most give NaN beyond that point."""
_PERIODIC = ("sine", "cosine", "tan", "chlo.tan", "remainder")
_PERIODIC_IF_COMPLEX = (
    "exponential",
    "exponential_minus_one",
    "exp2",
    "power",
    "chlo.cosh",
    "chlo.sinh",
)

_INDEX = "an index or a ranking"
_EQUALITY = "a comparison for equality"
_TIE = "a comparison with the largest, the smallest or the others of its array"
CHOICES = (_INDEX, _EQUALITY, _TIE)
"""These sinks choose otherwise only between near ties. The others magnify every error."""


class Hazards:
    def __init__(self, flow: Flow, dtype: DType) -> None:
        self.flow, self.roles, self.dtype = flow, Roles(flow), dtype
        self.sensitive = _sensitive_values(flow, self.roles)
        self.overflowing = _overflowing_values(flow, dtype)
        self.wide_integers = _wide_integers(flow)
        self.solutions = downstream(filter(_is_solver, flow.nodes), is_linear)
        """Solvers' results. They may be large and cancel in a product, as in a Gaussian process."""
        self.indicators = _indicators(flow)
        self.logits = _logits(flow)
        self.terms_of_collectives = _terms_of_collectives(flow)
        self._compared = decisions.must_round_alike(flow)

    def unrounded(self, precise_products: Sequence[Node]) -> set[Node]:
        """What is never rounded for storage, given the products that need f32's accuracy."""
        operands = upstream(float_inputs(precise_products), _is_no_product)
        sums = downstream(precise_products, is_linear)
        return operands.union(sums, self.sensitive, self.overflowing, self.logits, self._compared)


def _sensitive_values(flow: Flow, roles: Roles) -> dict[Node, str]:
    """The values in which a small error changes a result wholly, each with its sink.

    A sink is what magnifies the error, in words for the report.
    """
    solved = upstream(float_inputs(filter(_is_solver, flow.nodes)), _is_no_product)
    # In `H @ P @ H.T`, rounding the inner product would leave a matrix that is not symmetric.
    solved = upstream(solved, lambda node: node.is_copy or node.is_product)
    constants = ConstantValues()
    differences = set(Differences(flow, roles, constants).cancelling())
    slopes = FiniteDifferences(flow, roles, constants).cancelling()
    regions = {
        "a root or a logarithm": _under_roots(flow, roles),
        # An angle may be many turns, so the error of any product before it may be a whole turn.
        "an angle": all_floats_behind(float_inputs(filter(_is_periodic, flow.nodes))),
        "a solve or a factorization": _back_to_products(solved),
        "the condition of a loop": _back_to_products(decisions.iterated_until_convergence(flow)),
        _INDEX: _back_to_products(decisions.ranked(flow)),
        _EQUALITY: _back_to_products(decisions.compared_for_equality(flow)),
        _TIE: _back_to_products(decisions.tied(flow, roles)),
        # What cancels in a function also cancels in its gradient.
        "a finite difference": slopes | gradients_of(slopes, flow),
        "a difference of nearly equal values, such as a variance or a distance": (
            differences | gradients_of(differences, flow)
        ),
        "the next step of a linear recurrence": propagators(flow),
    }
    return {node: sink for sink, nodes in reversed(regions.items()) for node in nodes}


def _back_to_products(nodes: Iterable[Node]) -> set[Node]:
    return upstream(nodes, lambda node: node.is_float and _is_no_product(node))


def _under_roots(flow: Flow, roles: Roles) -> set[Node]:
    """The operands of roots and logarithms, and the `y` of `sqrt(1 - y * y)`, which may cancel."""
    found = upstream(_steep_operands(flow), lambda node: _only_scales(node, roles))
    subtracted = (node.inputs[1].original for node in found if node.kind == "subtract")
    return found | upstream((x.square_of for x in subtracted if x.square_of), is_linear)


def _steep_operands(flow: Flow) -> Iterator[Node]:
    for node in flow.nodes:
        if node.kind == "power":
            exponent = node.inputs[1].number
            if exponent is None or exponent < 0 or not exponent.is_integer():
                yield node.inputs[0]
        elif node.kind in _STEEP:
            yield node.inputs[0]


def _only_scales(node: Node, roles: Roles) -> bool:
    """Whether it is linear, or scales by a given tensor. A square is safe: it is never negative."""
    if node.kind in ("multiply", "divide") and not node.square_of:
        return is_linear(node) or any(map(roles.is_given, node.inputs))
    return is_linear(node)


def _is_periodic(node: Node) -> bool:
    is_complex = node.is_float and node.values[0].dtype.kind == "c"
    return node.kind in _PERIODIC or (is_complex and node.kind in _PERIODIC_IF_COMPLEX)


def _logits(flow: Flow) -> set[Node]:
    """What goes into a softmax. The exponential turns an absolute error into a relative one."""
    sums = (node for node in flow.of_kind("reduce") if node.combiner == "add")
    summed = upstream(float_inputs(sums), lambda node: node.is_copy)
    exponentials = (node for node in summed if node.kind in ("exponential", "exp2"))
    return upstream(exponentials, _is_no_product)


def _terms_of_collectives(flow: Flow) -> set[Node]:
    sums = flow.of_kind(*SUMS_OVER_DEVICES)
    return upstream(float_inputs(sums), lambda node: node.is_copy or node.kind == "add")


def _overflowing_values(flow: Flow, dtype: DType) -> set[Node]:
    """The values that may hold a constant beyond the type's range, such as a mask's fill."""

    def users(node: Node) -> Iterator[Node]:
        for user in node.users:
            is_dividend = user.kind == "divide" and user.inputs[0] is node
            if user.is_copy or user.kind in _KEEPS_MAGNITUDE or is_dividend:
                yield from () if _replaces_an_infinity(user, node) else (user,)

    return set(reach((node for node in flow.nodes if _overflows(node, dtype)), users))


def _wide_integers(flow: Flow) -> set[Node]:
    """Floats that hold counts or positions. Half precision has every integer only up to 256."""

    def is_source(node: Node) -> bool:
        if (dtype := node.converted_from) is not None:
            return types.is_integer(dtype) and types.bit_width(dtype) > 8
        return node.kind == "iota"

    starts = (node for node in flow.nodes if node.is_f32 and node.size > 1 and is_source(node))
    return downstream(starts, lambda node: node.is_copy or _adds_a_number(node))


def _indicators(flow: Flow) -> set[Node]:
    """Floats that are all zero or one, such as a one-hot encoding."""

    def is_source(node: Node) -> bool:
        if node.kind in ("select", "scatter"):
            return all(x.number in (0, 1) for x in node.floats)
        return node.converted_from == types.BOOL

    found = {node for node in flow.nodes if node.is_f32 and is_source(node)}
    for node in flow.nodes:
        if (node.is_copy or node.kind == "multiply") and not found.isdisjoint(node.floats):
            others = (x for x in node.floats if x not in found and x is not node)
            if all(x.number in (0, 1) for x in others):
                found.add(node)
    return found


def _is_no_product(node: Node) -> bool:
    return not node.is_product


def _adds_a_number(node: Node) -> bool:
    return node.kind in ("add", "subtract") and any(x.is_scalar for x in node.inputs)


def _is_solver(node: Node) -> bool:
    is_library_call = isinstance(node.op, CustomCall) and node.op.target.startswith(_SOLVER_TARGETS)
    return is_library_call or node.kind in _SOLVERS


def _replaces_an_infinity(select: Node, fill: Node) -> bool:
    """Whether it is like `nan_to_num`, whose constant shows only where the model has overflowed."""
    if select.kind != "select" or fill.number is None:
        return False
    tests = upstream([select.inputs[0]], lambda node: node.kind in ("and", *traits.VIEWS))
    compared = (x for test in tests if test.direction == "EQ" for x in test.inputs)
    return any(x.number in (np.inf, -np.inf) for x in compared)


def _overflows(node: Node, dtype: DType) -> bool:
    if not isinstance(node.op, Constant) or not node.is_f32 or (array := node.op.array) is None:
        return False
    magnitudes = np.abs(compact(array))
    return bool(np.any(np.isfinite(magnitudes) & (magnitudes > float(ml_dtypes.finfo(dtype).max))))
