"""Turns a trace into an attention that the composite can say, or finds every reason why not."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from stablehlo_passes.analysis import axes
from stablehlo_passes.analysis.axes import Labelled
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.composites.attention.description import EmptyRows, Form, Options
from stablehlo_passes.composites.attention.roles import Roles, smallest
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.ir import walls
from stablehlo_passes.ir.precision import Rounding
from stablehlo_passes.ir.types import BF16, F16, F32, HALF_TYPES, DType, type_name
from stablehlo_passes.passes.raise_attention import reasons
from stablehlo_passes.passes.raise_attention.matching.assignment import assign_roles
from stablehlo_passes.passes.raise_attention.matching.masking import BiasForm, MaskAnalysis, Masking
from stablehlo_passes.passes.raise_attention.tracing import exits
from stablehlo_passes.passes.raise_attention.tracing.diagnosis import nearby_walls
from stablehlo_passes.passes.raise_attention.tracing.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.tracing.factors import UNLESS_EMPTY, Factors
from stablehlo_passes.passes.raise_attention.tracing.formulas import Softmax
from stablehlo_passes.passes.raise_attention.tracing.steps import Bias, Round, Tanh
from stablehlo_passes.passes.raise_attention.tracing.trace import ScoreTrace
from stablehlo_passes.recognition.expressions import Expressions
from stablehlo_passes.recognition.placement import Placement, sharded_axes
from stablehlo_passes.recognition.polynomials import Symbol
from stablehlo_passes.recognition.sources import TRACED_FLOATS

RequireSupport = Callable[[Form], object]
"""Declines with a back end's reasons against an attention."""


class Scalings(NamedTuple):
    """The factors of the scores and probabilities, by the tensor onto which they are moved."""

    q: Factors
    k: Factors
    v: Factors
    out: Factors
    """These go on the cotangent too."""
    keep: Factors
    """The booleans that vary with both the query and the key."""


@dataclass(frozen=True)
class Match:
    """All that emission needs."""

    form: Form
    roles: Roles
    q: Labelled
    k: Labelled
    softmax: Softmax
    """It has no `v` where only the gradient of v is wanted, which does not depend on it."""
    scalings: Scalings
    v_scale: float
    """Dropout's constant. On v, it saves a pass over the output and over two gradients."""
    masking: Masking
    exits: list[Exit]
    """Their coefficients and factors are relative to what the composite gives."""
    placement: Placement
    expressions: Expressions
    rounding: Rounding


class Matcher:
    """Goes on after an obstacle as far as it can, so that one remark names them all."""

    def __init__(
        self, trace: ScoreTrace, assume_visible_key: bool, keeps_f32: bool, keeps_extremes: bool
    ) -> None:
        """`Lowering` explains the last two."""
        self._trace, self._chain, self._sources = trace, trace.chain, trace.sources
        self._assume_visible_key = assume_visible_key
        self._keeps_f32, self._keeps_extremes = keeps_f32, keeps_extremes
        self._obstacles = list(trace.problems)

    def match(self, shardings: Shardings, require_support: RequireSupport) -> Match:
        # What lies behind a wall is unknown, so any other obstacle might be an illusion.
        decline_if_any(walls.reasons([*self._trace.replaced, *self._trace.terms.products]))
        found = None
        with self._noting_obstacle():
            found = self._match(shardings, require_support)
        if self._trace.problems or not reasons.UNRECOGNIZED.isdisjoint(self._obstacles):
            self._obstacles += map(reasons.perhaps_since, nearby_walls(self._trace))
        decline_if_any(self._obstacles)
        assert found is not None
        return found

    @contextmanager
    def _noting_obstacle(self) -> Iterator[None]:
        try:
            yield
        except Declined as obstacle:
            self._obstacles += obstacle.reasons

    def _match(self, shardings: Shardings, require_support: RequireSupport) -> Match | None:
        trace, chain, softmax = self._trace, self._chain, self._trace.softmax
        keys = softmax.keys if softmax else ()
        is_swapped = bool(axes.common(trace.lhs.axes, keys))
        queried, keyed = (trace.rhs, trace.lhs) if is_swapped else (trace.lhs, trace.rhs)
        (q_scale, q), (k_scale, k) = map(self._sources.unscaled, (queried, keyed))
        on_keys = softmax and softmax.factors.along(keys).where(_is_number)
        has_factors = bool(chain.factors or on_keys)
        dtype = self._common_type([q, k, softmax.v if softmax else None], has_factors)
        self._obstacles += reasons.asking_for_precision(
            trace.terms.products, dtype, self._keeps_f32
        )
        if softmax is None and trace.problems:
            return None
        if softmax is None or chain.shift_varies_along(keys):
            raise Declined(reasons.NOT_A_SOFTMAX)
        # Where only the gradient of v is found, it can't be told from the output of a softmax over
        # the queries.
        if axes.common(queried.axes, keys) or (is_swapped and softmax.d_out and not softmax.v):
            raise Declined(reasons.NOT_OVER_KEYS)

        roles, scalings = self._roles(softmax, q, k)
        scale = q_scale * k_scale * chain.scale
        if not scale or not math.isfinite(scale):
            self._obstacles.append(f"the scores are scaled by {scale}")
        masking, placement = Masking(), Placement()
        with self._noting_obstacle():
            analysis = MaskAnalysis(trace, softmax, roles)
            masking = analysis.plan(dtype, self._assume_visible_key, self._keeps_extremes)
        with self._noting_obstacle():
            placement = _placement(trace, roles, shardings)

        empty_rows = masking.empty_rows or EmptyRows.ZERO
        keep_layout = smallest(roles.scores, tuple(scalings.keep.axes))
        form = Form(
            roles.sizes,
            dtype,
            Options(scale, masking.causal, masking.window, chain.cap, empty_rows),
            is_training=bool(softmax.d_out),
            has_bias=masking.bias is not BiasForm.NONE,
            has_bias_gradient=trace.has_bias_gradient and not self._obstacles,
            has_sink=bool(softmax.sink),
            dropout_size=axes.size_of(axes.flatten(keep_layout)) if scalings.keep else 0,
        )
        with self._noting_obstacle():
            require_support(form)
        if self._obstacles:
            return None
        product_scale = q_scale * k_scale
        found = [self._fitted(exit, roles, form, scalings, product_scale) for exit in trace.exits]
        if not found:
            raise Declined(reasons.NOT_A_SOFTMAX)
        weighing = (exit.coefficient for exit in trace.exits if exit.kind in (Kind.OUT, Kind.D_V))
        scales_v = scalings.keep and dtype != F16 and not self._keeps_extremes  # v could overflow.
        v_scale = next(weighing, 1.0) if scales_v else 1.0
        return Match(
            form,
            roles,
            q,
            k,
            softmax,
            scalings,
            v_scale,
            masking,
            [_after_scaling_v(exit, v_scale) for exit in found],
            placement,
            trace.terms.expressions,
            self._rounding(form),
        )

    def _rounding(self, form: Form) -> Rounding:
        """The scores and their gradient stay in f32 until they meet the next product."""
        terms = self._trace.terms
        last = [op for op in terms.products if any(x in terms.layouts for x in op.operands)]
        kept = form.dtype if self._keeps_f32 else form.product_type
        return Rounding.to(kept, operands_of=terms.products, results_of=last)

    def _common_type(self, operands: list[Labelled | None], has_factors: bool) -> DType:
        """A quantized operand is exact in any of them."""
        dtypes = {x.value.dtype for x in operands if x and x.value.dtype.itemsize > 1}
        if others := dtypes - {*HALF_TYPES, F32}:
            names = " and ".join(sorted(map(type_name, others)))
            self._obstacles.append(f"q, k or v is {names}; fused attention needs bf16, f16 or f32")
        rounded = {step.dtype for step in self._chain.steps if isinstance(step, Round)}
        if rounded - set(TRACED_FLOATS):
            self._obstacles.append("the scores are not computed in a float of 16 bits or more")
        # Factors on the scores are moved onto q or k, which in f16 might then overflow.
        if dtypes == {BF16} or (dtypes == {F16} and not has_factors):
            return dtypes.pop()
        return F32

    def _roles(self, softmax: Softmax, q: Labelled, k: Labelled) -> tuple[Roles, Scalings]:
        trace, keys, on_scores = self._trace, softmax.keys, self._chain.factors
        keyed = [x.axes for x in (k, softmax.v) if x is not None]
        if not self._sources.through_repeats:
            # A gradient for each example, as under `vmap`, needs a copy of k and v for each.
            keyed += [exit.tensor.axes for exit in trace.exits if exit.kind in (Kind.D_K, Kind.D_V)]
        is_constant = self._sources.constants.is_from_constants
        masked = axes.union(
            *(m.tensor.axes for m in self._chain.masks if is_constant(m.tensor.value))
        )
        depths = trace.depth, trace.value_depth or ()
        roles = assign_roles(trace.scores.axes, keys, q, keyed, masked, depths)

        on_weights = _without_safety(softmax.factors)
        pairs = on_weights.along(keys).along(roles.queries)
        if on_scores.along(keys).along(roles.queries):
            self._obstacles.append(reasons.SCORES_TIMES_PAIRS)
        elif pairs.where(_is_number):
            self._obstacles.append(reasons.WEIGHTS_TIMES_PAIRS)
        on_k, on_v = on_scores.along(keys), on_weights.along(keys) / pairs
        if (on_k * on_v).along(roles.group) and not self._obstacles:
            # Heads that scale their keys differently can't share them.
            keyed.append(roles.group)
            roles = assign_roles(trace.scores.axes, keys, q, keyed, masked, depths)
        on_out = on_weights / on_weights.along(keys)
        return roles, Scalings(on_scores / on_k, on_k, on_v, on_out, pairs.indicators)

    def _fitted(
        self, exit: Exit, roles: Roles, form: Form, scalings: Scalings, product_scale: float
    ) -> Exit:
        """The exit, with its coefficient and factors made relative to the composite's results."""
        scale = form.options.scale
        match exit.kind:
            case Kind.D_SINK | Kind.D_FILL:
                return exit
            case Kind.D_BIAS:
                has_bias = any(isinstance(step, Bias) for step in self._chain.steps)
                if not has_bias or any(isinstance(step, Tanh) for step in exit.passed):
                    raise Declined(reasons.UNKNOWN_GRADIENT)
                return exit
            case Kind.D_SCORE_FACTOR:
                coefficient = exit.coefficient * product_scale / scale
                exit = dataclasses.replace(exit, coefficient=coefficient)
                return _by_row_or_key(exit, roles, scalings.q, scalings.k)
            case Kind.D_WEIGHT_FACTOR:
                factors = _without_safety(exit.factors) / scalings.keep
                exit = dataclasses.replace(exit, factors=factors)
                return _by_row_or_key(exit, roles, scalings.out, scalings.v)
        layout, factors, divisor = {
            Kind.OUT: (roles.out, scalings.out, 1),
            Kind.D_Q: (roles.q, scalings.q, scale),
            Kind.D_K: (roles.k, scalings.k, scale),
            Kind.D_V: (roles.v, scalings.v, 1),
        }[exit.kind]
        if set(axes.without(exit.tensor.axes, self._trace.scores.axes)) != set(layout[-1]):
            raise Declined("the products disagree on the head size")
        exit = dataclasses.replace(exit, coefficient=exit.coefficient / divisor, factors=factors)
        if exit.kind is Kind.OUT:
            return exit
        return exits.extended(exit, axes.flatten(layout), form.dtype, self._sources)


def _placement(trace: ScoreTrace, roles: Roles, shardings: Shardings) -> Placement:
    """Each device must have whole sequences and whole heads."""
    what = "the batch and the key heads"
    placement = Placement.like(trace.scores, shardings, what)
    if placement.splits(roles.queries + roles.keys):
        raise Declined(reasons.sharded("the sequence"))
    for x in (trace.lhs, trace.rhs) if placement.mesh else ():
        if axes.common(sharded_axes(x, shardings, what), roles.depth):
            raise Declined(reasons.sharded("the head size"))
    return placement


def _by_row_or_key(exit: Exit, roles: Roles, on_rows: Factors, on_keys: Factors) -> Exit:
    """A factor's gradient is Σ_depth x·d_x, for an x of each row or of each key.

    That sums over all keys, or over all rows, and so has their factors in it already.
    """
    for summed, included in ((roles.keys, on_keys), (roles.group + roles.queries, on_rows)):
        rest = exit.factors / included
        divides_by_mask = any(power < 0 for _, power in rest.indicators.powers)
        if (
            not axes.common(exit.tensor.axes, summed)
            and not rest.along(summed)
            and not divides_by_mask
        ):
            return dataclasses.replace(exit, factors=rest, is_by_key=summed is not roles.keys)
    raise Declined(f"{exit.kind.value} is needed for each query and key")


def _after_scaling_v(exit: Exit, scale: float) -> Exit:
    """Every result of the composite is proportional to v, except the gradient of v."""
    if exit.kind is Kind.D_V or (exit.kind is Kind.D_WEIGHT_FACTOR and exit.is_by_key):
        return exit
    return dataclasses.replace(exit, coefficient=exit.coefficient / scale)


def _without_safety(factors: Factors) -> Factors:
    return factors.where(lambda symbol: symbol is not UNLESS_EMPTY)


def _is_number(symbol: Symbol) -> bool:
    return not symbol.is_indicator
