"""Raises the two spellings of `jax.lax.ragged_dot` to the ragged product's composite.

For a GPU it is `chlo.ragged_dot`. For a CPU, JAX repeats the rows for each group, zeroes those of
the other groups, and writes one dense matmul.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from stablehlo_passes.analysis.axes import (
    Axes,
    AxisPool,
    Labelled,
    before_converts,
    before_views,
    common,
    elementwise_operands,
    size_of,
    without,
)
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.labels import counts, labelled_dot
from stablehlo_passes.composites import ragged_product
from stablehlo_passes.composites.ragged_product import RaggedProduct
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.lowering import lowering_for
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.ops import (
    Compare,
    Dot,
    RaggedDot,
    ReduceWindow,
    Slice,
    combiner_of,
)
from stablehlo_passes.ir.sharding import unconstrained
from stablehlo_passes.ir.types import I32, DType, is_integer
from stablehlo_passes.ir.walks import by_key
from stablehlo_passes.recognition.placement import Placement
from stablehlo_passes.recognition.replacement import Replacement


class _Spelled(NamedTuple):
    product: RaggedProduct
    """Its `starts` and `ends` are still both the groups' sizes."""
    result: Labelled
    converts: tuple[Sequence[DType], Sequence[DType]] = ((), ())
    """The types through which each operand goes after it is masked."""


def raise_ragged_products(context: PassContext, only_profitable: bool) -> None:
    """The products that share their groups are one layer, and are raised together."""
    found = []
    for op in ops_outside_own_decompositions(context.module):
        if isinstance(op, Dot | RaggedDot):
            with context.attempt(op):
                if spelled := _spelled(op, context):
                    lowering_for(ragged_product.KIND, spelled.product, context.target)
                    found.append(((spelled.product.starts.value, op.block), op))
    for ops in by_key(found).values():
        with context.attempt(ops[0]):
            _raise_layer(ops, context, only_profitable)


def is_backward(op: Op) -> bool:
    """The report counts a layer only for its forward pass."""
    return op.is_from_differentiation or op.is_recomputed


def _raise_layer(ops: Sequence[Op], context: PassContext, only_profitable: bool) -> None:
    replacement, bounds = Replacement(context, ops[0]), dict[object, list[Value]]()
    b = replacement.b
    for op in ops:
        spelled = _spelled(op, context)
        assert spelled is not None
        context.rewriter.insert_before(op)
        product, sizes = spelled.product, spelled.product.starts
        rows, matrices = (product.rhs, spelled.result)[:: 1 if product.sums_rows else -1]
        tensors = [product.lhs, rows, matrices]
        if matrices.value.type.nbytes > product.lhs.value.type.nbytes + rows.value.type.nbytes:
            tensors.reverse()  # The rows travel, since they are the fewer bytes.
        placement = Placement.agreeing(op, tensors, context.shardings, "the experts' axes")
        layout = (*((axis,) for axis in product.batch), product.groups)
        key = tuple(map(sizes.axes.index, product.batch + product.groups))
        if key not in bounds:
            own = b.arranged(b.convert(sizes, I32), layout)
            ends = b.cumulative_sum(own, product.groups)
            bounds[key] = [b.subtract(ends, own).value, ends.value]
        pairs = zip(spelled.converts, (product.lhs, product.rhs), strict=True)
        lhs, rhs = (reduce(b.convert, dtypes, x) for dtypes, x in pairs)
        product = product.on(lhs, rhs, *(Labelled(x, layout) for x in bounds[key]))
        result = _emit(context.rewriter, product, placement)
        replacement.values[op.result] = b.arrange(result, spelled.result.layout)
    if only_profitable:
        lowering = lowering_for(ragged_product.KIND, product, context.target)
        lowering.require_gain(product, replacement.values, context)
    source, is_repeated = ops[0].source, all(map(is_backward, ops))
    replacement.apply()
    shape = f"{size_of(product.rows):,} rows in {size_of(product.groups)} groups"
    context.rewritten(f"ragged_dot: {shape}", source, is_clean_up=is_repeated)


def _emit(builder: Builder, product: RaggedProduct, placement: Placement) -> Labelled:
    """On a mesh, each device multiplies its own rows with its own groups' matrices."""
    numbers = LabelledBuilder(builder).positions(product.rows)

    def of_a_shard(b: LabelledBuilder, shards: Mapping[Labelled, Labelled]) -> list[Labelled]:
        lhs, rhs, starts, ends = (shards[x] for x in product.operands)
        if placement.splits(product.rows):
            first = b.first(shards[numbers], product.rows)
            starts, ends = b.subtract(starts, first), b.subtract(ends, first)
        return [ragged_product.emit(b, product.on(lhs, rhs, starts, ends))]

    results = [(product.result, product.dtype)]
    return placement.per_shard(builder, [*product.operands, numbers], results, of_a_shard)[0]


def _spelled(op: Op, context: PassContext) -> _Spelled | None:
    if isinstance(op, RaggedDot):
        op.require_static()
    if not op.is_static or not all(x.type.size for x in op.operands):
        return None
    if isinstance(op, RaggedDot):
        return _of_ragged_dot(op)
    assert isinstance(op, Dot)
    return AxisPool().settled(partial(_of_masked_dot, op, context.constants_through_walls))


def _of_ragged_dot(op: RaggedDot) -> _Spelled | None:
    """None if its groups make no difference: if there is one, or they split a batch."""
    dims, pool, count = op.dims, AxisPool(), op.sizes.shape[-1]
    if op.ragged_dim in dims.lhs_batch or count == 1:
        return None
    lhs, rhs, result = map(pool.labelled, (op.lhs, op.rhs, op.result), op.labels)
    kept, groups = dims.lhs_batch + dims.lhs_free(op.lhs.rank), pool.get(0, count)
    # Sizes of a higher rank are for each index of the batch and of the dimensions before the rows.
    alike = kept if op.group_dims else dims.lhs_batch + dims.lhs_contracting
    before = [lhs.layout[dim] for dim in alike[: alike.index(op.ragged_dim)]] * (op.sizes.rank > 1)
    if tuple(map(size_of, before)) != op.sizes.shape[:-1]:
        raise Declined("the shape of its group sizes is none that JAX writes")
    sizes, rows = Labelled(op.sizes, (*before, groups)), lhs.layout[op.ragged_dim]
    product = RaggedProduct(lhs, rhs, sizes, sizes, rows, groups, result.axes, op.result.dtype, op)
    return _Spelled(product, result)


class _Masked(NamedTuple):
    x: Labelled
    converts: list[DType]
    sizes: Labelled
    rows: Axes
    groups: Axes


def _of_masked_dot(op: Dot, constants: ConstantValues, pool: AxisPool) -> _Spelled | None:
    lhs, rhs, result = labelled_dot(op, pool)
    left, right = (_masked(x, constants) for x in (lhs, rhs))
    if left is None:
        left, right, lhs, rhs = right, left, rhs, lhs
    if left is None or set(left.x.axes) != set(without(lhs.axes, left.groups)):
        return None
    _, _, sizes, rows, groups = left
    product = RaggedProduct(
        left.x, rhs, sizes, sizes, rows, groups, result.axes, op.result.dtype, op
    )
    if not product.sums_rows:
        has_own_matrices = set(groups) <= set(rhs.axes) and not common(rows, rhs.axes)
        fits = has_own_matrices and set(product.batch) <= set(result.axes)
        return _Spelled(product, result, (left.converts, ())) if fits else None
    if right is None or common(rows, result.axes) or right[3:] != left[3:]:
        return None
    is_same_mask = right.sizes.value is sizes.value and right.sizes.axes == sizes.axes
    if not is_same_mask or set(right.x.axes) != set(without(rhs.axes, groups)):
        return None
    return _Spelled(replace(product, rhs=right.x), result, (left.converts, right.converts))


def _masked(x: Labelled, constants: ConstantValues) -> _Masked | None:
    """For `where((starts <= row) & (row < ends), x, 0)`, in which `ends` is `cumsum(sizes)`."""
    x, converts = before_converts(x)
    op = x.value.producer
    if not op or op.short_name != "select" or not op.is_static or not op.operand.rank:
        return None
    mask, kept, zeros = map(before_views, elementwise_operands(op, x.layout))
    both = mask.value.producer
    if not both or both.short_name != "and" or constants.splat(zeros.value) != 0:
        return None
    sides: dict[str, list[Labelled]] = {}
    for test in map(before_views, elementwise_operands(both, mask.layout)):
        if isinstance(compare := test.value.producer, Compare):
            pair = elementwise_operands(compare, test.layout)
            is_mirrored = compare.direction.startswith("G")
            sides[compare.direction.replace("G", "L")] = pair[:: -1 if is_mirrored else 1]
    if sides.keys() != {"LE", "LT"} or not is_integer(sides["LT"][0].value.dtype):
        return None
    (starts, row), (same_row, ends) = sides["LE"], sides["LT"]
    rows = _counted_axes(row, constants)
    found = _sizes(before_views(starts), before_views(ends), constants)
    if rows is None or found is None or rows != _counted_axes(same_row, constants):
        return None
    sizes, groups = found
    return None if common(rows, sizes.axes) else _Masked(kept, converts, sizes, rows, groups)


def _counted_axes(x: Labelled, constants: ConstantValues) -> Axes | None:
    """Those along which it is 0, 1, 2 and so on."""
    if (array := constants.array(x.value)) is None:
        return None
    if constants.splat(x.value) == 0:
        return ()
    return next((axes for dim, axes in enumerate(x.layout) if counts(array, dim)), None)


def _sizes(
    starts: Labelled, ends: Labelled, constants: ConstantValues
) -> tuple[Labelled, Axes] | None:
    """The sizes and their axes, if each group starts where the one before it ends."""
    total, shift = ends.value.producer, starts.value.producer
    if not isinstance(total, ReduceWindow) or not shift or starts.layout != ends.layout:
        return None
    if (dim := total.cumulative_dim) is None:
        return None
    is_cumulative = (
        combiner_of(total.regions[0]) == "add"
        and constants.splat(total.operands[1]) == 0
        and total.window.low[dim] > 0
        and total.result.dtype.itemsize >= I32.itemsize
    )
    parts, sizes = list(map(unconstrained, shift.operands)), unconstrained(total.operand)
    if shift.short_name == "concatenate" and len(parts) == 2:
        zero, earlier = parts[0], parts[1].producer
        is_shifted = (
            shift.attribute("dimension") == dim
            and zero.shape[dim] == 1
            and constants.splat(zero) == 0
            and isinstance(earlier, Slice)
            and unconstrained(earlier.operand) is ends.value
            and not any(earlier.starts)
            and max(earlier.strides) == 1
        )
    else:
        is_shifted = shift.short_name == "subtract" and parts == [ends.value, sizes]
    is_found = is_cumulative and is_shifted and ends.layout[dim]
    return (Labelled(sizes, ends.layout), ends.layout[dim]) if is_found else None
