"""Whether an op can make an infinity out of finite numbers."""

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.ir import Op, Value, traits, walls
from stablehlo_passes.ir.walks import source_of

_KEEPING_ZERO = traits.VIEWS | {"convert", "sqrt"}


def may_give_infinity(op: Op, values: ConstantValues) -> bool:
    match op.short_name:
        case "divide":
            return not is_kept_from_zero(op.operands[1], values)
        case "rsqrt" | "log" | "power":
            return not is_kept_from_zero(op.operand, values)
    return op.short_name in ("exponential", "exponential_minus_one")


def is_kept_from_zero(value: Value, values: ConstantValues) -> bool:
    """As a variance is by its epsilon, a count by a lower bound, and `1 + exp(x)` by its one."""
    value = source_of(walls.before_annotations(value), _KEEPING_ZERO)
    op = value.producer
    if op and op.short_name == "multiply" and op.operands[0] is op.operands[1]:
        return is_kept_from_zero(op.operand, values)
    terms = op.operands if op and op.short_name in ("add", "maximum") else [value]
    return any((values.splat(walls.before_annotations(term)) or 0) > 0 for term in terms)
