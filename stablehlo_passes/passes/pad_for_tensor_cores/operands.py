"""Padded forms of operands, which reuse what an earlier product left padded.

    f(slice(y), broadcast(b))  ==  slice(f(y, broadcast(pad(b))))    for an elementwise f

What such a value holds beyond its original end is arbitrary: even a product with zero weights
gives NaN there for an infinite input. So it is set to zero again before anything is summed over it.
"""

from collections.abc import Callable

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import Block, Op, Rewriter, Value, sharding
from stablehlo_passes.ir.ops import (
    Broadcast,
    Constant,
    Dims,
    Elementwise,
    Iota,
    Reverse,
    ShardingConstraint,
    Slice,
    Transpose,
)
from stablehlo_passes.passes.pad_for_tensor_cores import zeroing

_MAX_OPS_BETWEEN = 64
"""Bounds the search from each operand, and with it the depth of recursion."""
_MAX_FILLER_DEPTH = 6


class PaddedOperands:
    """Pads operands, and reuses what an earlier padded product has left."""

    def __init__(self, rewriter: Rewriter, may_pad: Callable[[Value, Dims], bool]) -> None:
        self._rewriter = rewriter
        self._may_pad = may_pad
        self._made: dict[tuple[Value, Dims, Block], Value] = {}
        self._constants = ConstantValues()
        self._zeroed: set[Value] = set()
        """The slices whose operand is zero beyond them."""

    def get(self, user: Op, position: int, shape: Dims, *, needs_zeros: bool) -> Value:
        """That operand of `user`, grown to `shape`. Users must be asked for in program order."""
        if user.operands[position].shape == shape:
            return user.operands[position]
        between: dict[Op, Dims] = {}
        if self._find_ops_between(user.operands[position], shape, between, set()):
            for op, grown in between.items():
                self._move_slice_after(op, grown)
        self._rewriter.insert_before(user)
        value = user.operands[position]
        padded = _sliced_from(value, shape)
        if padded is None:
            return self._pad(value, shape, user.block, _MAX_OPS_BETWEEN)
        # An elementwise op's padding is zeroed even for a user that does not need it. That fuses
        # for free, and a later user that does need it then shares the tensor.
        wants_zeros = needs_zeros or isinstance(padded.producer, Elementwise)
        if value in self._zeroed or not wants_zeros:
            return padded
        return self._once(value, shape, user.block, lambda: self._zero(padded, value, user))

    def preview(self, user: Op, position: int, shape: Dims) -> Value:
        """Costs about what `get` will, but changes no op of the module, and zeroes nothing."""
        value = user.operands[position]
        if value.shape == shape:
            return value
        return _sliced_from(value, shape) or self._pad(value, shape, user.block, _MAX_OPS_BETWEEN)

    def preview_after(self, value: Value, padded: Value) -> tuple[Value, Value]:
        """The end of the elementwise ops that alone read `value`, and its padded form."""
        for _ in range(_MAX_OPS_BETWEEN):
            op = value.sole_user
            if not (isinstance(op, Elementwise) and _operand_shape(op, padded.shape)):
                break
            if not value.rank or not all(x == value or _is_cheap_to_pad(x) for x in op.operands):
                break
            grown = [
                padded if x == value else self._grow_input(x, padded.shape) for x in op.operands
            ]
            tensor = op.result.type.with_shape(padded.shape)
            value, padded = op.result, self._rewriter.clone(op, grown, [tensor]).result
        return value, padded

    def _find_ops_between(
        self, value: Value, shape: Dims, between: dict[Op, Dims], seen: set[Op]
    ) -> bool:
        """Whether `value` is computed from padded tensors and broadcasts alone, and not only from
        broadcasts. Fills `between` with the ops on the way, inputs first, and their grown shapes.
        """
        op = value.producer
        if _sliced_from(value, shape) is not None:
            return True
        if op is None or op in seen:
            return op is not None and between.get(op) == shape
        seen.add(op)
        if len(seen) > _MAX_OPS_BETWEEN or not self._may_pad(value, shape):
            return False
        operand_shape = _operand_shape(op, shape)
        inputs = [x for x in op.operands if not _is_cheap_to_pad(x)] if operand_shape else []
        if not inputs or not all(
            self._find_ops_between(x, operand_shape, between, seen) for x in inputs
        ):
            return False
        between[op] = shape
        return True

    def _move_slice_after(self, op: Op, shape: Dims) -> None:
        rewriter = self._rewriter
        rewriter.insert_before(op)
        operands = [self._grow_input(x, _operand_shape(op, shape)) for x in op.operands]
        grown = rewriter.clone(op, operands, [op.result.type.with_shape(shape)]).result
        rewriter.replace(op, rewriter.slice_to(grown, op.result.shape))

    def _grow_input(self, value: Value, shape: Dims) -> Value:
        if value.rank == 0:
            return value
        if isinstance(op := sharding.unconstrained(value).producer, Broadcast) and not op.wall:
            sizes = zip(op.operand.shape, op.dims, strict=True)
            operand = self._rewriter.pad_to(
                op.operand, [1 if n == 1 else shape[d] for n, d in sizes]
            )
            return self._rewriter.broadcast(operand, shape, op.dims)
        return _sliced_from(value, shape) or self._rewriter.pad_to(value, shape)

    def _pad(self, value: Value, shape: Dims, block: Block, depth: int) -> Value:
        """Pads ahead of transposes and reversals, which XLA absorbs only next to their product."""

        def build() -> Value:
            op = value.producer
            if (
                depth
                and isinstance(op, Transpose | Reverse | ShardingConstraint)
                and (not isinstance(op, ShardingConstraint) or self._may_pad(value, shape))
                and (inner := _operand_shape(op, shape))
            ):
                operand = self._pad(op.operand, inner, block, depth - 1)
                return self._rewriter.clone(op, [operand], [value.type.with_shape(shape)]).result
            return self._rewriter.pad_to(value, shape)

        return self._once(value, shape, block, build)

    def _zero(self, padded: Value, sliced: Value, user: Op) -> Value:
        rewriter, cut = self._rewriter, sliced.producer
        if cut is None or not zeroing.is_written_by_cudnn(padded, self._constants):
            return zeroing.select_zeros(rewriter, padded, sliced.shape)
        # The slice reads the new tensor too: XLA would copy one that still has a reader.
        rewriter.insert_before(cut)
        zeroed = zeroing.overwrite_with_zeros(rewriter, padded, sliced.shape)
        rewriter.set_operand(cut, 0, zeroed)
        rewriter.insert_before(user)
        self._zeroed.add(sliced)
        return zeroed

    def _once(self, value: Value, shape: Dims, block: Block, build: Callable[[], Value]) -> Value:
        made = self._made.get((value, shape, block))
        if made is None or made.producer is None or made.producer.is_erased:
            made = self._made[value, shape, block] = build()
        return made


def _sliced_from(value: Value, shape: Dims) -> Value | None:
    """The tensor of that shape whose start `value` is."""
    op = value.producer
    if isinstance(op, Slice) and op.is_static and not op.wall and op.operand.shape == shape:
        return op.operand if op.limits == value.shape and not any(op.starts) else None
    return None


def _is_cheap_to_pad(value: Value, depth: int = _MAX_FILLER_DEPTH) -> bool:
    """Whether it is computed from broadcasts alone, as one-hot labels are, and so not stored."""
    op = sharding.unconstrained(value).producer
    if value.rank == 0 or op is None or not op.is_static or op.wall:
        return value.rank == 0
    if isinstance(op, Elementwise):
        return depth > 0 and all(_is_cheap_to_pad(x, depth - 1) for x in op.operands)
    return isinstance(op, Broadcast | Constant | Iota)


def _operand_shape(op: Op, shape: Dims) -> Dims:
    """The operands' shape with which `op` gives `shape`. Empty if padding can't pass it."""
    if not op.is_static or op.wall:
        return ()
    match op:
        case Elementwise() | ShardingConstraint():
            return shape
        case Transpose(permutation=permutation):
            return tuple(shape[permutation.index(dim)] for dim in range(len(shape)))
        case Reverse(dims=dims) if all(shape[dim] == op.result.shape[dim] for dim in dims):
            return shape
    return ()
