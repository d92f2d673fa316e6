"""Decides for each layer whether its composites become cuDNN calls."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.backends.cudnn.attention import expansion, samples, support
from stablehlo_passes.backends.cudnn.attention.emission import Emitter, bias_shape
from stablehlo_passes.backends.cudnn.attention.samples import AttentionSample
from stablehlo_passes.composites.attention import ops
from stablehlo_passes.composites.attention.description import Form
from stablehlo_passes.errors import Cause, Declined, Reason, decline_if_any
from stablehlo_passes.framework.lowering import Lowering
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.framework.simplification.duplicates import repeated_values
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.guard import guarded
from stablehlo_passes.ir.ops import Composite, Dot, called_function
from stablehlo_passes.ir.precision import Rounding
from stablehlo_passes.ir.types import HALF_TYPES

_SHORTEST_PRICED = 16
"""With fewer queries, as in decoding, the kernel leaves most cores idle. Its time is unknown."""
_KEYS_THAT_FILL_MEMORY = 8
"""In head sizes. From there the scores are twice as large as q, k, v and the output together."""


class AttentionOnCudnn(Lowering[Form], kind="attention"):
    """Lowers both ops of a layer, or neither."""

    pass_name = "cudnn-attention"
    expansions = expansion.EXPANSIONS
    samples = tuple(samples.every_kind())

    def __init__(self, context: PassContext) -> None:
        super().__init__(context)
        self._symbols, self._serials = context.module.symbols, itertools.count(1)
        self._composites = ops.composites_in(context.module)
        self._obstacles: dict[Form, list[str]] = {}
        for op in self._composites:
            with contextlib.suppress(Declined):  # The attempt at this op says why.
                instance = ops.Instance.read(op)
                reasons = self._obstacles_to(instance)
                self._obstacles.setdefault(_layer(instance.form), []).extend(reasons)

    @classmethod
    def is_for(cls, target: Target) -> bool:
        return not target.is_cpu

    @classmethod
    def obstacles(cls, form: Form, target: Target) -> Iterator[str]:
        yield from support.obstacles(form, target)
        if target.trials and (reason := target.trials.not_to_raise.get(support.unsharded(form))):
            yield reason

    @classmethod
    def require_gain(cls, form: Form, values: Mapping[Value, Value], context: PassContext) -> None:
        """Builds the calls and all that surrounds them, only to price that."""
        queries, keys = form.sizes.queries, form.sizes.keys
        if min(queries, keys) < _SHORTEST_PRICED and not context.is_required:
            text = f"{queries}x{keys} scores are too few for cuDNN to pay"
            raise Declined(Reason(text, Cause.NO_GAIN))
        rewriter, lowered = context.rewriter, dict(values)
        # The layers of a model are alike, so once one has paid, the others need no price.
        layer = form, *(x.block for x in values), *(op.name for op in rewriter.created)
        if layer in (paying := context.shared(set)):
            return
        composites = [op for op in rewriter.created if isinstance(op, Composite)]
        with rewriter.tentatively():
            for op in composites:
                rewriter.insert_before(op)
                results = _lowered(rewriter, op, context.target, itertools.count(1))
                lowered.update(zip(op.results, results, strict=True))
            # The backward pass prepares q, k and v as the forward pass did, which XLA does once.
            blocks = {*(op.block for op in composites), *(x.block for x in values)}
            shared = (op for op in rewriter.created if op.block in blocks)
            # Scores that the backward pass no longer needs are most of a layer's memory.
            saves_memory = form.is_training and keys >= _KEYS_THAT_FILL_MEMORY * form.sizes.depth
            # With nothing around the calls, there is little that the estimate could miss.
            is_plain = form.dtype in HALF_TYPES and not (form.has_bias or form.dropout_size)
            margin = 0 if saves_memory or is_plain else 1
            context.require_gain(lowered | repeated_values(shared), margin=margin)
        paying.add(layer)

    def composites(self) -> list[Composite]:
        return self._composites

    def emit(self, op: Op) -> None:
        assert isinstance(op, Composite)
        self.require_local(op)
        context, source, instance = self.context, op.source, ops.Instance.read(op)
        form = instance.form
        decline_if_any(self._obstacles[_layer(form)])
        rounding = _rounding(self._symbols[called_function(op)], form)
        context.rewriter.replace(op, *_lowered(context.rewriter, op, context.target, self._serials))
        done = f"cuDNN {'backward' if instance.residuals else 'forward'} call: {form.sizes}"
        context.rewritten(done, source, rounding=rounding)

    def _obstacles_to(self, instance: ops.Instance) -> list[str]:
        """With those that a form does not show: the size of the bias, and a failed trial."""
        form, target = instance.form, self.context.target
        if foreseen := list(support.obstacles(form, target)):
            return foreseen
        shape, trials = bias_shape(instance.attention, form, target), target.trials
        reason = support.obstacle_to_a_bias(shape) if shape else None
        if trials and (reason := reason or trials.refusal(AttentionSample.like(form, shape))):
            trials.not_to_raise[support.unsharded(form)] = reason
        return [reason] if reason else []


def _lowered(
    builder: Builder, op: Composite, target: Target, serials: Iterator[int]
) -> Sequence[Value]:
    b, instance = LabelledBuilder(builder), ops.Instance.read(op)
    emitter = Emitter(b, instance.attention, instance.form, target, serials)
    found = emitter.backward(instance.residuals) if instance.residuals else emitter.forward()
    results = instance.results(b, found)
    if instance.has_doubt:
        return [*results, b.either(*emitter.doubts).value]
    if emitter.doubts:  # No caller will compute it again, so the decomposition must.
        doubt, original = b.either(*emitter.doubts).value, partial(_decomposed, builder, op)
        return guarded(builder, doubt, results, op.operands, original)
    return results


def _decomposed(b: Builder, op: Composite, *operands: Value) -> Sequence[Value]:
    return b.call(called_function(op), operands, [x.type for x in op.results]).results


def _rounding(decomposition: Op, form: Form) -> Rounding:
    """`check` needs this where the module that it starts from already has the composite."""
    products = [op for op in decomposition.nested_ops() if isinstance(op, Dot)]
    return Rounding.to(form.product_type, operands_of=products)


def _layer(form: Form) -> Form:
    """What a forward op and its backward op have in common, wherever in the module they are."""
    return dataclasses.replace(form, has_bias_gradient=False)
