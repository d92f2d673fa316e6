"""Lets a CPU run a module that is meant for a GPU."""

from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Module, Rewriter
from stablehlo_passes.ir.chlo_composites import restore_chlo_ops
from stablehlo_passes.ir.ops import Convolution
from stablehlo_passes.passes.expand_cudnn_calls import ExpandCudnnCalls
from stablehlo_passes.pipelines import run_pipeline


def adapt_for_cpu(module: Module, *, fence_convolutions: bool = False) -> int:
    """Gives the number of cuDNN calls that it expanded."""
    expanded = run_pipeline(module, ExpandCudnnCalls.name, Target("cpu")).rewrites()
    _make_scans_sequential(module)
    if fence_convolutions:
        _fence_convolutions(module)
    return len(expanded)


def _make_scans_sequential(module: Module) -> None:
    """XLA:CPU aborts the process on an associative scan, which is JAX's `cumsum` for a GPU."""
    rewriter = Rewriter(module)
    restore_chlo_ops(rewriter)
    for op in reversed(module.body.walk()):
        if op.name == "chlo.scan" and op.attribute("is_associative"):
            rewriter.insert_before(op)
            sequential = rewriter.clone(op, op.operands, attrs={"is_associative": False})
            rewriter.replace(op, *sequential.results)


def _fence_convolutions(module: Module) -> None:
    """Keep XLA:CPU from fusing one convolution with the next.

    From jax 0.11, its YNNPACK fusion of two bf16 convolutions with only a bias and a ReLU between
    them gives NaN. Folded batch norm and frozen weights bring that pattern about.
    """
    rewriter = Rewriter(module)
    for conv in module.find(Convolution):
        # Behind a barrier, XLA would add up an unreduced result twice.
        if conv.result.is_static and not conv.result.is_partial_sum:
            uses = conv.result.uses
            rewriter.insert_after(conv)
            barrier = rewriter.create(
                "stablehlo.optimization_barrier", conv.results, [conv.result.type]
            )
            for user, position in uses:
                rewriter.set_operand(user, position, barrier.result)
