"""Why something that resembles attention is left alone, in words that its author can act on."""

from stablehlo_passes.analysis.polynomials import Polynomial
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.ops import Barrier, While
from stablehlo_passes.passes.raise_attention.formulas import Softmax, operands_in

UNKNOWN_GRADIENT = (
    "the backward pass is not plain attention's (a custom_vjp, a learned scale or a higher "
    "derivative?), and the forward pass is fused only together with it"
)
NOT_OVER_KEYS = "the softmax is not over the keys, which the second product sums over"
NOT_A_SOFTMAX = "the exponentials are not divided by exactly their own sum"


def unknown_step(op: Op) -> str:
    match op.short_name:
        case "tanh":
            return "the scores are soft-capped with tanh, which fused attention can't do"
        case "multiply" | "divide":
            return (
                "the scores' scale is not a constant; apply it to the queries instead, "
                "or use jnp.where if it is a mask"
            )
        case "scatter" | "dynamic_update_slice":
            return "a part of the scores is updated; add a whole bias, or mask with jnp.where"
        case "select":
            return "masked scores are not filled with one constant before the softmax begins"
    return f"fused attention can't apply {op.short_name} to the scores"


def other_use(op: Op, after_softmax: bool) -> str:
    what = "the probabilities or their intermediates" if after_softmax else "the scores"
    if op.short_name == "dynamic_update_slice" and isinstance(op.parent, While):
        return (
            f"the loop stacks {what}: for a scan's backward pass, wrap its body in jax.checkpoint; "
            "attention in chunks of keys can be written whole, as the kernel stores no scores"
        )
    if isinstance(op, Barrier):
        return f"a jax.checkpoint policy saves {what}; let it recompute them"
    if op.name.endswith(".return"):
        return f"{what} are returned, and a fused kernel never stores them"
    return f"{what} are also used by {op.short_name}, and a fused kernel never stores them"


def unknown_product(weights: Polynomial, softmax: Softmax | None) -> str:
    """For a second product whose operand has the term `weights`."""
    if operands_in(weights) or (softmax and softmax.v and not softmax.is_probabilities(weights)):
        return UNKNOWN_GRADIENT
    if softmax is None or not softmax.normalizes(weights):
        return NOT_A_SOFTMAX
    if softmax.is_probabilities(weights):
        return NOT_OVER_KEYS if softmax.v is None else "the probabilities weigh several tensors"
    return (
        "the probabilities are changed before they weigh the values, by dropout or by a mask that "
        "is not the scores' own, and a fused kernel would not reproduce that"
    )
