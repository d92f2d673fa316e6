"""Gives values another element type in place."""

from collections.abc import Collection

from stablehlo_passes.ir.graph import Op, Use, Value
from stablehlo_passes.ir.rewriter import Rewriter
from stablehlo_passes.ir.types import DType

_COMBINING = ("all_reduce", "reduce", "reduce_scatter", "reduce_window")


def change_types(
    rewriter: Rewriter, values: Collection[Value], uses: Collection[Use], dtype: DType
) -> None:
    """Give these values and operands that type. Every other operand keeps its type.

    A value that then needs converting is converted once, right where it is defined.
    """
    affected = dict.fromkeys([*values, *(user.operand_at(position) for user, position in uses)])
    before = {value: (value.dtype, value.uses) for value in affected}
    for value in values:
        value.set_type(value.type.with_dtype(dtype))
        if (op := value.producer) and op.short_name in _COMBINING:
            _change_combiner(op, dtype)
    for value, (old, its_uses) in before.items():
        is_changed = value.dtype != old
        if mismatched := [use for use in its_uses if (use in uses) != is_changed]:
            rewriter.insert_where_defined(value)
            rewriter.locate_at(mismatched[0].op)
            converted = rewriter.convert(value, old if is_changed else dtype)
            for user, position in mismatched:
                rewriter.set_operand(user, position, converted)
    rewriter.commit()


def _change_combiner(op: Op, dtype: DType) -> None:
    body = op.regions[0]
    for value in (*body.arguments, *body.returned):
        value.set_type(value.type.with_dtype(dtype))
