"""Proves that some values are a batch norm's results and gradients, and that the rest will die."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from stablehlo_passes.analysis.axes import moves_data_only
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.composites.batch_norm import BatchNorm
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.ir import Op, Value, walls
from stablehlo_passes.ir.ops import Convert, Reduce
from stablehlo_passes.ir.types import F32, F64, DType, holds
from stablehlo_passes.passes.raise_batch_norm.anchors import Anchor, narrowest, widens
from stablehlo_passes.passes.raise_batch_norm.formulas import Formula, Formulas
from stablehlo_passes.passes.raise_batch_norm.terms import Affine, Term, addends, affine_of
from stablehlo_passes.passes.raise_batch_norm.tracing import Traced, Tracer

_MAX_GUESSES = 6
_MAX_COTANGENTS = 16
_OTHER_VARIANCE = "it does not normalize with the biased variance of the whole batch"
_NO_OUTPUT = "nothing is (x - mean) / sqrt(variance + epsilon) * scale + offset"
_ESCAPES = "its intermediate values are used by something that is not its gradient"
_ESCAPES_FROZEN = (
    "its statistics are given, and a gradient or something else uses its intermediates"
)
_BY_PROGRESS = (_OTHER_VARIANCE, _NO_OUTPUT, _ESCAPES, _ESCAPES_FROZEN)


class _NearMiss(Declined):
    """Its message is one of `_BY_PROGRESS`."""


@dataclass
class Match:
    anchor: Anchor
    x: Value
    feature_index: int
    y: Value
    affine: Affine
    dy: Value | None = None
    vectors: dict[Value, tuple[str, float]] = field(default_factory=dict)
    """Each is a multiple of the mean, variance, dscale or doffset."""
    cotangents: dict[Value, list[Term]] = field(default_factory=dict)
    """Each is dx plus these terms."""
    dead: set[Op] = field(default_factory=set)
    dtype: DType = F32
    """That of the vectors."""


def match(anchor: Anchor, constants: ConstantValues, positions: Mapping[Op, int]) -> Match | None:
    """A near miss declines with the reason of the guess that got furthest."""
    reasons: list[_NearMiss] = []
    wall: Declined | None = None
    for x in anchor.inputs[:_MAX_GUESSES]:
        for dim in range(x.rank):
            if x.shape[dim] == anchor.root.result.type.size < x.type.size:
                try:
                    if found := _Matcher(anchor, x, dim, constants, positions).match():
                        return found
                except _NearMiss as reason:
                    reasons.append(reason)
                except Declined as reason:  # A later guess may begin behind the wall.
                    wall = wall or reason
    if wall:
        raise wall
    if reasons:
        raise max(reasons, key=lambda reason: _BY_PROGRESS.index(str(reason)))
    return None


class _Matcher:
    def __init__(
        self,
        anchor: Anchor,
        x: Value,
        feature_index: int,
        constants: ConstantValues,
        positions: Mapping[Op, int],
    ) -> None:
        self._anchor = anchor
        self._x = x
        self._feature_index = feature_index
        self._formulas = formulas = Formulas(x, feature_index)
        self._tracer = Tracer(anchor, formulas, constants, positions)
        self._seeds = {x: Traced(formulas.x, formulas.layout)}
        if not anchor.is_training:
            root = anchor.root
            is_inverse = root.short_name == "rsqrt" or constants.splat(root.operands[-1]) == -0.5
            layout = tuple((formulas.features,) * (size > 1) for size in root.result.shape)
            self._seeds[root.result] = Traced(formulas.stddev(-1 if is_inverse else 1), layout)

    def match(self) -> Match | None:
        formulas, anchor = self._formulas, self._anchor
        forward = self._tracer.trace(self._seeds, lambda op, known: True)
        outputs = self._outputs(forward)
        # Layer norm of a matrix is batch norm with the features first. Its weights tell them apart.
        if anchor.is_training and formulas.features is formulas.axes[0]:
            outputs = [(y, affine) for y, affine in outputs if affine.has_weights]
            if not outputs:
                return None
        if anchor.is_training:
            variance = forward.get(anchor.variance)
            if variance and formulas.features not in variance.formula.varying.axes:
                return None
            if variance is None or not variance.formula.equals(formulas.variance):
                raise _NearMiss(_OTHER_VARIANCE)
            if not outputs:
                raise _NearMiss(_NO_OUTPUT)

        for y, affine in outputs[:_MAX_GUESSES]:
            for dy in [None, *self._cotangents(forward)[:_MAX_COTANGENTS]]:
                found = Match(anchor, self._x, self._feature_index, y, affine, dy)
                if self._accounts_for_everything(found):
                    self._require_no_walls(found)
                    return found
        if outputs:
            raise _NearMiss(_ESCAPES if anchor.is_training else _ESCAPES_FROZEN)
        return None

    def _require_no_walls(self, found: Match) -> None:
        """The tracer goes through walls, so that one is named where it alone is in the way."""
        affine = found.affine
        terms = [
            affine.scale,
            affine.offset,
            affine.mean,
            *itertools.chain(*found.cotangents.values()),
        ]
        inputs = {found.x, found.dy, *(term.value for term in terms if term)}
        inputs.update(self._shared_doffsets(found.dy) if found.dy else ())
        inputs.add(None if found.anchor.is_training else found.anchor.variance)
        decline_if_any(walls.between(inputs, [found.y, *found.vectors, *found.cotangents]))

    def _outputs(self, forward: Mapping[Value, Traced]) -> list[tuple[Value, Affine]]:
        """The candidates for y: the last first, and those of x's own type before wider ones."""
        chain: dict[Value, Affine] = {}
        for y, (formula, layout) in forward.items():
            # Parts of the gradient have y's form too, but are not made from an earlier candidate.
            traced = [v for v in y.producer.operands if v in forward] if y.producer else []
            is_linked = not chain or (len(traced) == 1 and traced[0] in chain)
            if not is_linked or not self._is_like_x(y, layout):
                continue
            if affine := affine_of(formula, self._formulas, self._anchor.is_training):
                chain[y] = affine
        usable = [
            (y, affine)
            for y, affine in reversed(chain.items())
            if (op := y.producer)
            and not widens(op)
            and not moves_data_only(op)
            and not op.is_marker
            if holds(y.dtype, self._x.dtype)
        ]
        return sorted(usable, key=lambda output: output[0].dtype != self._x.dtype)

    def _cotangents(self, forward: Mapping[Value, Traced]) -> list[Value]:
        """The candidates for dy, which the gradient multiplies with values of the forward pass."""
        if not self._anchor.is_training:
            return []
        large = [value for value in forward if value.shape == self._x.shape]
        products = [op for value in large for op in value.users if _is_product(op)]
        # The traced products come last: in them, dy could only be a constant or a vector.
        products.sort(key=lambda op: op.result in forward)
        factors = [v for op in products for v in op.operands if v not in forward]
        # Without a gradient for the scale, dy may only ever appear multiplied by it.
        producers = filter(None, (factor.producer for factor in factors))
        inner = [v for op in producers if _is_product(op) for v in op.operands]
        return [*dict.fromkeys(map(narrowest, factors + inner))]

    def _accounts_for_everything(self, found: Match) -> bool:
        """Fills in what the new ops replace. False if a large intermediate would outlive them."""
        seeds = dict(self._seeds)
        if found.dy:
            seeds[found.dy] = Traced(self._formulas.dy, self._formulas.layout)
            seeds |= self._shared_doffsets(found.dy)
        known = self._tracer.trace(seeds, partial(self._follows, found))
        if found.y not in known or found.y in seeds:
            return False

        addends_kept: set[Value | None] = set()
        for value in reversed(list(known)[len(seeds) :]):
            op, formula = value.producer, known[value].formula
            assert op is not None
            is_needed = value in addends_kept or not found.dead.issuperset(value.users)
            if is_needed and value is not found.y:
                if vector := self._vector(op, formula):
                    found.vectors[value] = vector
                elif (others := self._beside_dx(found, value, known)) is not None:
                    found.cotangents[value] = others
                    addends_kept.update(term.value for term in others)
                elif value.type.size == self._x.type.size and self._needs_statistics(formula):
                    return False
                else:
                    continue
            found.dead.add(op)

        if any(op.result.dtype == F64 for op in (self._anchor.root, *found.dead)):
            found.dtype = F64
        # An operand that cancels, as in `y + b - b`, would still have passed on its NaNs.
        used = {symbol for op in found.dead for symbol in known[op.result].formula.operands}
        kept = {s for v in (found.y, *found.cotangents) for s in known[v].formula.operands}
        gradients = [*found.cotangents, found.dy or found.y]
        return used <= kept and all(holds(found.y.dtype, value.dtype) for value in gradients)

    def _follows(self, found: Match, op: Op, known: Mapping[Value, Traced]) -> bool:
        """Tracing ends at y, and at dx once it is complete and rounded."""
        operands = op.operands
        if found.y in operands:
            return False
        if all(self._beside_dx(found, operand, known) is None for operand in operands):
            return True
        is_own_sum = op.short_name == "add" and all(operand in known for operand in operands)
        return is_own_sum or (isinstance(op, Convert) and not widens(op))

    def _beside_dx(
        self, found: Match, value: Value, known: Mapping[Value, Traced]
    ) -> list[Term] | None:
        """If the value is dx plus other cotangents of x, those."""
        if not found.dy or value not in known or not self._is_like_x(value, known[value].layout):
            return None
        dx = self._formulas.dx(found.affine.scale.formula(self._formulas))
        return addends(known[value].formula - dx, self._formulas, found.dy)

    def _shared_doffsets(self, dy: Value) -> dict[Value, Traced]:
        """Two norms that are added have one dy, and the one raised first has summed it."""
        doffset = Traced(self._formulas.doffset, ((self._formulas.features,),))
        return {
            norm.op.results[2]: doffset
            for norm in map(BatchNorm.of, dy.users)
            if norm and norm.phase == "grad" and norm.op.operands[4] is dy
            if norm.feature_index == self._feature_index
        }

    def _vector(self, op: Op, formula: Formula) -> tuple[str, float] | None:
        """A convert or a reshape of a statistic stays, and is fed by the new op."""
        if op.result.type.size != self._formulas.features.size or not self._anchor.is_training:
            return None
        if isinstance(op, Convert) or moves_data_only(op) or op.is_marker:
            return None
        for name in ("mean", "variance", "dscale", "doffset"):
            target = getattr(self._formulas, name)
            if formula.equals(target):
                return name, 1.0
            if isinstance(op, Reduce) and (ratio := formula.ratio_to(target)) is not None:
                return name, ratio
        return None

    def _needs_statistics(self, formula: Formula) -> bool:
        if formula.mentions("stddev"):
            return True
        if self._anchor.is_training:
            return formula.ratio_to(self._formulas.x - self._formulas.mean) is not None
        return formula.mentions("x") and len(formula.varying.terms) > 1

    def _is_like_x(self, value: Value, layout: object) -> bool:
        return layout == self._formulas.layout and value.shape == self._x.shape


def _is_product(op: Op) -> bool:
    return op.short_name in ("multiply", "divide")
