"""Lower batch norm to cuDNN, with the ReLU and the residual add that follow it.

    y, mean, variance = training(x, scale, offset)
    out = relu(y + residual)            ->  out, mean, inv_stddev, unbiased, mask = call(...)
    dz = select(out > 0, dout, 0)
    dx, ... = grad(x, ..., dz)          ->  dx, ..., dz = call(..., inv_stddev, dout, mask)

The variance is `unbiased * (n - 1) / n`, which keeps its accuracy however small it is.
"""

from dataclasses import dataclass

from stablehlo_passes.backends.cudnn.batch_norm.lowering import BatchNormOnCudnn
from stablehlo_passes.composites.batch_norm import BatchNorm
from stablehlo_passes.framework.passes import Gain, Pass, PassContext, option
from stablehlo_passes.framework.simplification.simplifier import simplify


@dataclass(frozen=True)
class CudnnBatchNorm(Pass):
    """Lower batch norm to cuDNN, with the ReLU and the residual add that follow it."""

    name = BatchNormOnCudnn.pass_name
    gain = Gain("{count} batch-norm call{s} on cuDNN")
    exact = False
    lowers = "raise-batch-norm"

    only_fused: bool = option(False, "lower only a training batch norm followed by a ReLU")

    def run(self, context: PassContext) -> None:
        if not any(map(BatchNorm.of, context.module.body.walk())):
            return
        simplify(context.rewriter)
        BatchNormOnCudnn(context, self.only_fused).run()
        simplify(context.rewriter)  # So that a second run changes nothing.
