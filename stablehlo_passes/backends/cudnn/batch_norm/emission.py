"""Replaces one batch norm, and its gradients, with calls."""

from collections.abc import Sequence
from dataclasses import replace

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.backends.cudnn.batch_norm.calls import (
    CHANNEL_MULTIPLE,
    Activation,
    BatchNormCall,
    Kind,
)
from stablehlo_passes.backends.cudnn.batch_norm.epilogue import Epilogue, unmasked
from stablehlo_passes.composites.batch_norm import BatchNorm, inverse_stddev
from stablehlo_passes.ir import Op, Rewriter, Value
from stablehlo_passes.ir.types import round_up


def gradients_of(training: BatchNorm) -> list[Op]:
    """The gradient ops that take this op's input, scale and statistics."""
    op = training.op
    saved = [*op.operands[:2], *op.results[1:]]
    return [
        user
        for user in op.results[1].users
        if BatchNorm.of(user) == replace(training, op=user, phase="grad")
        and user.operands[:4] == saved
        and not user.wall
    ]


def call_for(norm: BatchNorm) -> BatchNormCall:
    """cuDNN wants the channels last, in a multiple of eight."""
    x = norm.op.operand
    *batch, channels = (x.shape[dim] for dim in _channels_last(norm))
    padded = x.type.with_shape((*batch, round_up(channels, CHANNEL_MULTIPLE)))
    return BatchNormCall(Kind[norm.phase.upper()], padded, epsilon=norm.epsilon)


def _channels_last(norm: BatchNorm) -> list[int]:
    return sorted(range(norm.op.operand.rank), key=lambda dim: dim == norm.feature_index)


class Emitter:
    """Builds the calls, with the transposes, pads and converts that their operands need."""

    def __init__(self, norm: BatchNorm, rewriter: Rewriter) -> None:
        self._op, self._rewriter, self._epsilon = norm.op, rewriter, norm.epsilon
        self._call, self._order = call_for(norm), _channels_last(norm)
        self._channels = norm.op.operand.shape[norm.feature_index]

    def emit(self, epilogue: Epilogue, grads: Sequence[Op], constants: ConstantValues) -> None:
        """Only a training op can have an epilogue and gradients."""
        rewriter, op = self._rewriter, self._op
        rewriter.insert_before(epilogue.add or op)
        rewriter.locate_at(op)
        call = replace(self._call, activation=epilogue.activation)
        given = zip(call.operands, filter(None, [*op.operands, epilogue.residual]), strict=True)
        inputs = {name: self._fitted(name, x, call) for name, x in given}
        results = call.emit(rewriter, **inputs)
        if call.kind is not Kind.TRAINING:
            self._replace(op, results)
            return

        y, mean, variance = op.results
        output = self._restored(results["y"], y)
        bias = (self._call.samples - 1) / self._call.samples
        biased = rewriter.elementwise("multiply", results["unbiased_variance"], bias)
        replacements = {
            epilogue.relu.result if epilogue.relu else y: output,
            mean: self._restored(results["mean"], mean),
            variance: self._restored(biased, variance),
        }
        if epilogue.add:
            rewriter.move_before(epilogue.early, epilogue.add)
        for test in epilogue.sign_tests:
            rewriter.insert_before(test)
            replacements[test.result] = rewriter.compare("GT", output, 0)
        rewriter.replace_values(replacements)
        for grad in grads:
            self._paired_grad(grad, inputs | results, output, constants)

    def _paired_grad(
        self, grad: Op, saved: dict[str, Value], output: Value, constants: ConstantValues
    ) -> None:
        rewriter, dy = self._rewriter, grad.operands[4]
        call = replace(self._call, kind=Kind.GRAD)
        passed = unmasked(dy, output, constants) if "mask" in saved else None
        if passed is None or dy.producer is None or dy.block != grad.block:
            rewriter.insert_before(grad)
            self._replace(grad, call.emit(rewriter, **saved, dy=self._fitted("dy", dy, call)))
            return
        is_shared = dy.sole_user is None
        call = replace(call, activation=Activation.ADD_RELU if is_shared else Activation.RELU)
        rewriter.insert_before(dy.producer)
        rewriter.locate_at(grad)
        results = call.emit(rewriter, **saved, dy=self._fitted("dy", passed, call))
        if is_shared:
            rewriter.replace_values({dy: self._restored(results["dresidual"], dy)})
            rewriter.insert_before(grad)
        self._replace(grad, results)

    def _replace(self, op: Op, results: dict[str, Value]) -> None:
        self._rewriter.replace(op, *map(self._restored, results.values(), op.results))

    def _fitted(self, name: str, x: Value, call: BatchNormCall) -> Value:
        """The call's operand of that name. Where it takes `inv_stddev`, the op has the variance."""
        b, wanted = self._rewriter, call.operands[name]
        x = b.convert(b.transpose(x, self._order) if x.rank > 1 else x, wanted.dtype)
        x = inverse_stddev(b, x, self._epsilon) if name == "inv_stddev" else x
        return b.pad_to(x, wanted.shape)

    def _restored(self, x: Value, like: Value) -> Value:
        """A call's result, in the shape and type of the op's."""
        b = self._rewriter
        x = b.slice_to(x, (*x.shape[:-1], self._channels))
        x = b.untranspose(x, self._order) if x.rank > 1 else x
        return b.convert(x, like.dtype)
