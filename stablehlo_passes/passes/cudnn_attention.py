"""Lower the attention composites to cuDNN's fused kernels.

The kernels take half precision, a bias, and a causal mask or window. f32 is scaled and centred
into f16. Dropout, sinks and rows that see no key are built around the calls.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends.cudnn.attention import support
from stablehlo_passes.backends.cudnn.attention.lowering import Lowering, bias_shape
from stablehlo_passes.backends.cudnn.attention.samples import AttentionSample
from stablehlo_passes.composites.attention import ops
from stablehlo_passes.composites.attention.description import Form
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.passes import Pass, PassContext
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Op
from stablehlo_passes.ir.ops import Composite, Dot, called_function
from stablehlo_passes.ir.precision import Rounding


@dataclass(frozen=True)
class CudnnAttention(Pass):
    """Lower raised attention, forward and backward, to cuDNN's fused kernels."""

    name = "cudnn-attention"
    exact = False
    lowers = "raise-attention"

    def run(self, context: PassContext) -> None:
        shardings, serials = Shardings(context.module), itertools.count(1)
        names, symbols = (ops.FORWARD, ops.BACKWARD), context.module.symbols
        composites = [op for op in context.module.find(Composite) if op.composite_name in names]
        obstacles = _obstacles_by_layer(composites, context.target)
        for op in composites:
            if not op.is_erased:
                with context.attempt(op):
                    op.require_no_wall()
                    if shardings.automatic_axes(op):
                        raise Declined(
                            "XLA would gather the shards: the op is not manually sharded"
                        )
                    source, instance = op.source, ops.Instance.read(op)
                    decline_if_any(obstacles[_layer(instance.form)])
                    rounding = _rounding(symbols[called_function(op)], instance.form)
                    done = _lower(op, instance, context, serials)
                    context.rewritten(done, source, rounding=rounding)
        context.rewriter.erase_unused_functions()


def _rounding(decomposition: Op, form: Form) -> Rounding:
    """It counts where the composite was already in the module that `check` starts from."""
    products = [op for op in decomposition.nested_ops() if isinstance(op, Dot)]
    return Rounding.to(form.product_type, operands_of=products)


def _layer(form: Form) -> Form:
    """What a forward op and its backward op have in common, wherever in the module they are."""
    return dataclasses.replace(form, has_bias_gradient=False)


def _obstacles_by_layer(composites: Sequence[Composite], target: Target) -> dict[Form, list[str]]:
    """Known before anything is lowered, so that both ops of a layer are lowered or neither."""
    found: dict[Form, list[str]] = {}
    for op in composites:
        with contextlib.suppress(Declined):  # The attempt at this op says why.
            instance = ops.Instance.read(op)
            found.setdefault(_layer(instance.form), []).extend(_obstacles(instance, target))
    return found


def _obstacles(instance: ops.Instance, target: Target) -> list[str]:
    form, trials = instance.form, target.trials
    if foreseen := list(support.obstacles(form, target)):
        return foreseen
    shape = bias_shape(instance.attention, form, target)
    reason = support.obstacle_to_a_bias(shape) if shape else None
    if trials and (reason := reason or trials.refusal(AttentionSample.like(form, shape))):
        trials.not_to_raise[support.unsharded(form)] = reason
    return [reason] if reason else []


def _lower(
    op: Composite, instance: ops.Instance, context: PassContext, serials: Iterator[int]
) -> str:
    b, form = LabelledBuilder(context.rewriter), instance.form
    lowering = Lowering(b, instance.attention, form, context.target, serials)
    if instance.residuals:
        results = instance.backward_results(b, lowering.backward(instance.residuals))
    else:
        results = instance.forward_results(b, *lowering.forward())
    context.rewriter.replace(op, *results)
    return f"cuDNN {'backward' if instance.residuals else 'forward'} call: {form.sizes}"
