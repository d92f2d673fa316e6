"""Centres the weights of a vocabulary product before they are rounded.

    h @ w  ==  h @ (w - c) + h @ c          c: the mean of w over the words

A softmax ignores what all words share, so training lets that part grow: GPT-2's logits lie near
-100. Rounding it would bury the differences between the words. `h @ c` is one number for each
token, and stays in f32.
"""

import math
from dataclasses import dataclass

import ml_dtypes

from stablehlo_passes.ir import Op, Rewriter, Value, traits
from stablehlo_passes.ir.graph import Use
from stablehlo_passes.ir.ops import Dims, Dot, While
from stablehlo_passes.ir.types import F32, I32, DType

_LEAST_WORDS = 4096
_ALIGNMENT = 8
"""cuBLAS's fast kernels need rows of a multiple of this length."""
_ADDED_TERMS = 16
"""Two would do. More keep the product's rows aligned."""


@dataclass(frozen=True)
class VocabularyProduct:
    op: Dot
    weight_position: int
    is_returned: bool
    """Whether the logits are a result, so that no later kernel could add the common part."""

    @staticmethod
    def of(op: Dot, weight_position: int, is_returned: bool) -> "VocabularyProduct | None":
        found = VocabularyProduct(op, weight_position, is_returned)
        is_plain = not op.dims.lhs_batch and len(op.dims.lhs_contracting) == 1
        is_f32 = op.result.dtype == op.operands[weight_position].dtype == F32
        return found if is_plain and is_f32 and found._words >= _LEAST_WORDS else None

    @property
    def weight_use(self) -> Use:
        return Use(self.op, self.weight_position)

    @property
    def _word_dims(self) -> Dims:
        rank = self.op.operands[self.weight_position].rank
        return tuple(dim for dim in range(rank) if dim != self._summed(self.weight_position))

    @property
    def _words(self) -> int:
        return math.prod(self.op.operands[self.weight_position].shape[d] for d in self._word_dims)

    def _summed(self, position: int) -> int:
        return self.op.contracted_dims[position][0]

    def centre(self, b: Rewriter, dtype: DType) -> None:
        """The weight must still be in f32."""
        op, position = self.op, self.weight_position
        weight, hidden = op.operands[position], op.operands[1 - position]
        weight_dim, hidden_dim = self._summed(position), self._summed(1 - position)
        # Logits of an odd width are computed padded, and then copied anyway.
        adds_in_product = self.is_returned and self._words % _ALIGNMENT == 0

        weight = _outside_loops(b, weight, op)
        centre = self._centre_of(b, weight)
        centred = b.elementwise("subtract", weight, b.broadcast(centre, weight.shape, [weight_dim]))
        centred = b.convert(centred, dtype)
        if adds_in_product:
            centred = _extended(b, centred, weight_dim, fill=1)

        b.insert_before(op)
        terms = b.elementwise(
            "multiply", b.convert(hidden, F32), b.broadcast(centre, hidden.shape, [hidden_dim])
        )
        common = b.reduce("add", terms, [hidden_dim])
        hidden = b.convert(hidden, dtype)
        if adds_in_product:
            hidden = _with_terms(b, hidden, hidden_dim, common)
            result = b.clone(op, self._ordered(centred, hidden)).result
        else:
            narrow = [op.result.type.with_dtype(dtype)]
            product = b.clone(op, self._ordered(centred, hidden), narrow).result
            first = len(self._word_dims) if position == 0 else 0
            common = b.broadcast(common, product.shape, range(first, first + common.rank))
            result = b.elementwise("add", b.convert(product, F32), common)
        b.replace(op, result)
        b.commit()

    def _ordered(self, weight: Value, hidden: Value) -> list[Value]:
        return [weight, hidden] if self.weight_position == 0 else [hidden, weight]

    def _centre_of(self, b: Rewriter, weight: Value) -> Value:
        """The mean, but so near zero that no word's weight grows in magnitude.

        So the error never exceeds that of rounding the weights as they are, and a channel that has
        a zero or both signs is left alone.
        """
        dims = self._word_dims
        mean = b.elementwise("divide", b.reduce("add", weight, dims), self._words)
        largest = b.reduce("maximum", weight, dims)
        smallest = b.elementwise(
            "negate", b.reduce("maximum", b.elementwise("negate", weight), dims)
        )
        low = b.elementwise("multiply", b.elementwise("minimum", largest, 0), 2)
        high = b.elementwise("multiply", b.elementwise("maximum", smallest, 0), 2)
        centre = b.create("stablehlo.clamp", [low, mean, high], [mean.type]).result
        return b.select(b.compare("LT", b.elementwise("abs", centre), math.inf), centre, 0)


def _outside_loops(b: Rewriter, value: Value, user: Op) -> Value:
    """The same value before the loops that leave it unchanged. Moves the builder there."""
    source, views = value, list[Op]()
    found = value, user, list[Op]()
    while True:
        op, owner = source.producer, source.block.owner
        if op and op.short_name in traits.SHAPE_OPS and not op.wall:
            source = op.operand
            views.append(op)
        elif not op and isinstance(owner, While) and owner.is_invariant(source.index):
            source = owner.operand_at(source.index)
            found = source, owner, [*views]
        else:
            break
    value, anchor, views = found
    b.insert_before(anchor)
    for view in reversed(views):
        value = b.clone(view, [value]).result
    return value


def _extended(b: Rewriter, x: Value, dim: int, fill: float) -> Value:
    shape = [size + _ADDED_TERMS * (each == dim) for each, size in enumerate(x.shape)]
    return b.pad_to(x, shape, fill)


def _with_terms(b: Rewriter, hidden: Value, dim: int, common: Value) -> Value:
    """Appends the leading digits of `common` and the next ones, which the product then adds."""
    narrow = ml_dtypes.finfo(hidden.dtype)
    leading = b.reduce_precision(common, narrow.nmant, narrow.nexp)  # XLA would drop two converts.
    extended = _extended(b, hidden, dim, fill=0)
    positions = b.iota(extended.type.with_dtype(I32), dim)
    others = [each for each in range(hidden.rank) if each != dim]
    for index, term in enumerate([leading, b.elementwise("subtract", common, leading)]):
        spread = b.broadcast(b.convert(term, hidden.dtype), extended.shape, others)
        extended = b.select(b.compare("EQ", positions, hidden.shape[dim] + index), spread, extended)
    return extended
