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
from stablehlo_passes.ir.types import F32, round_up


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

    def inference(self) -> None:
        x, scale, offset, mean, variance = self._op.operands
        inputs = {"x": self._data(x), "scale": self._vector(scale), "offset": self._vector(offset)}
        results = self._call.emit(self._rewriter, **inputs, **self._statistics(mean, variance))
        self._rewriter.replace(self._op, self._from_data(results["y"]))

    def lone_grad(self) -> None:
        x, scale, mean, variance, dy = self._op.operands
        saved = {"x": self._data(x), "scale": self._vector(scale)}
        saved |= self._statistics(mean, variance)
        self._replace_grad(self._op, self._call.emit(self._rewriter, **saved, dy=self._data(dy)))

    def training(self, epilogue: Epilogue, grads: Sequence[Op], constants: ConstantValues) -> None:
        rewriter, (x, scale, offset) = self._rewriter, self._op.operands
        y, mean, variance = self._op.results
        rewriter.insert_before(epilogue.add or self._op)
        rewriter.locate_at(self._op)
        inputs = {"x": self._data(x), "scale": self._vector(scale), "offset": self._vector(offset)}
        if epilogue.residual:
            inputs["residual"] = self._data(epilogue.residual)
        results = replace(self._call, activation=epilogue.activation).emit(rewriter, **inputs)
        output = self._from_data(results["y"])
        bias = (self._call.samples - 1) / self._call.samples
        biased = rewriter.elementwise("multiply", results["unbiased_variance"], bias)
        replacements = {
            epilogue.relu.result if epilogue.relu else y: output,
            mean: self._from_vector(results["mean"], mean),
            variance: self._from_vector(biased, variance),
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
            self._replace_grad(grad, call.emit(rewriter, **saved, dy=self._data(dy)))
            return
        is_shared = dy.sole_user is None
        call = replace(call, activation=Activation.ADD_RELU if is_shared else Activation.RELU)
        rewriter.insert_before(dy.producer)
        rewriter.locate_at(grad)
        results = call.emit(rewriter, **saved, dy=self._data(passed))
        if is_shared:
            rewriter.replace_values({dy: self._from_data(results["dresidual"])})
            rewriter.insert_before(grad)
        self._replace_grad(grad, results)

    def _replace_grad(self, grad: Op, results: dict[str, Value]) -> None:
        _, dscale, doffset = grad.results
        self._rewriter.replace(
            grad,
            self._from_data(results["dx"]),
            self._from_vector(results["dscale"], dscale),
            self._from_vector(results["doffset"], doffset),
        )

    def _statistics(self, mean: Value, variance: Value) -> dict[str, Value]:
        b, mean = self._rewriter, self._vector(mean)
        inverse = inverse_stddev(b, b.convert(variance, F32), self._epsilon)
        return {"mean": mean, "inv_stddev": self._vector(inverse)}

    def _data(self, value: Value) -> Value:
        channels_last = self._rewriter.transpose(value, self._order)
        return self._rewriter.pad_to(channels_last, self._call.data.shape)

    def _vector(self, value: Value) -> Value:
        return self._rewriter.pad_to(self._rewriter.convert(value, F32), [self._call.channels])

    def _from_data(self, value: Value) -> Value:
        unpadded = self._rewriter.slice_to(value, (*value.shape[:-1], self._channels))
        return self._rewriter.transpose(unpadded, map(self._order.index, range(value.rank)))

    def _from_vector(self, value: Value, model: Value) -> Value:
        return self._rewriter.convert(self._rewriter.slice_to(value, model.shape), model.dtype)
