"""Lower batch norm to cuDNN, with the ReLU and the residual add that follow it.

    y, mean, variance = training(x, scale, offset)
    out = relu(y + residual)            ->  out, mean, inv_stddev, unbiased, mask = call(...)
    dz = select(out > 0, dout, 0)
    dx, ... = grad(x, ..., dz)          ->  dx, ..., dz = call(..., inv_stddev, dout, mask)

The variance is `unbiased * (n - 1) / n`, which keeps its accuracy however small it is.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends.cudnn.batch_norm.calls import Activation
from stablehlo_passes.backends.cudnn.batch_norm.epilogue import Epilogue, epilogue_of
from stablehlo_passes.backends.cudnn.batch_norm.lowering import Lowering, gradients_of
from stablehlo_passes.backends.cudnn.batch_norm.samples import BatchNormSample
from stablehlo_passes.composites.batch_norm import BatchNorm
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import Pass, PassContext, option
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir import Op

_SHARDED = "its batch may span devices, and XLA would gather it for a call"
_WITH = {
    Activation.NONE: "",
    Activation.RELU: " with its ReLU",
    Activation.ADD_RELU: " with its residual add and ReLU",
}


@dataclass(frozen=True)
class CudnnBatchNorm(Pass):
    """Lower batch norm to cuDNN, with the ReLU and the residual add that follow it."""

    name = "cudnn-batch-norm"
    exact = False
    lowers = "raise-batch-norm"

    only_fused: bool = option(False, "lower only the training that a ReLU follows")

    def run(self, context: PassContext) -> None:
        if not any(map(BatchNorm.of, context.module.body.walk())):
            return
        simplify(context.rewriter)
        constants, shardings = ConstantValues(through_walls=True), Shardings(context.module)
        refused: dict[Op, str] = {}
        for op in context.module.body.walk():
            if not op.is_erased and (norm := BatchNorm.of(op)):
                with context.attempt(op):
                    if op.is_static and shardings.automatic_axes(op):
                        raise Declined(_SHARDED)
                    self._lower(norm, context, constants, refused)
        context.rewriter.erase_unused_functions()
        simplify(context.rewriter)  # So that a second run changes nothing.

    def _lower(
        self,
        norm: BatchNorm,
        context: PassContext,
        constants: ConstantValues,
        refused: dict[Op, str],
    ) -> None:
        """`refused` collects the gradient ops whose training op failed its trial."""
        source = norm.op.source
        lowering = Lowering(norm, context.rewriter, context.target)
        epilogue = epilogue_of(norm, constants) if norm.phase == "training" else Epilogue()
        if epilogue.wall:
            context.declined(f"its ReLU is not fused: {epilogue.wall}", source)
        if self.only_fused and epilogue.activation is Activation.NONE:
            raise Declined("it is no training that a ReLU follows, and only-fused is set")
        sample = BatchNormSample(
            norm.op.operand.dtype, norm.phase != "inference", epilogue.activation
        )
        trials = context.target.trials
        if reason := refused.get(norm.op) or (trials and trials.refusal(sample)):
            if norm.phase == "training":
                refused |= dict.fromkeys(gradients_of(norm), reason)
            raise Declined(reason)

        if norm.phase == "inference":
            lowering.inference()
            context.rewritten("lowered batch-norm inference", source)
        elif norm.phase == "grad":
            lowering.lone_grad()
            context.rewritten("lowered a batch-norm gradient", source)
        else:
            gradients = gradients_of(norm)
            lowering.training(epilogue, gradients, constants)
            context.rewritten(f"lowered batch-norm training{_WITH[epilogue.activation]}", source)
            context.rewritten("lowered a batch-norm gradient", source, len(gradients))
