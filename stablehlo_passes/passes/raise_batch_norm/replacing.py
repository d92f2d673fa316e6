"""Puts batch-norm ops in the place of a match."""

import math

from stablehlo_passes.composites.batch_norm import Phase, emit_batch_norm
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Rewriter, TensorType, Value
from stablehlo_passes.ir.ordering import early_users, in_block_order
from stablehlo_passes.passes.raise_batch_norm.matching import Match
from stablehlo_passes.passes.raise_batch_norm.terms import Term

_STATISTICS = ("mean", "variance")


def replace(found: Match, rewriter: Rewriter) -> list[Phase]:
    """Gives the ops that it made."""
    anchor, affine, last = found.anchor, found.affine, found.y.producer
    assert last is not None
    statistics = [value for value, (name, _) in found.vectors.items() if name in _STATISTICS]
    gradients = [value for value in (*found.vectors, *found.cotangents) if value not in statistics]
    weights = [term.value for term in (affine.scale, affine.offset) if term.value]
    early = early_users(statistics, last, weights, found.dead)
    if early is None:
        raise Declined("its scale or offset, or an op with an effect, needs its statistics first")
    grad_point = _grad_point(last, gradients) if gradients else None

    def emit(phase: Phase, *operands: Value) -> list[Value]:
        return list(emit_batch_norm(rewriter, phase, operands, anchor.epsilon, found.feature_index))

    rewriter.insert_before(last)
    rewriter.locate_at(anchor.root)
    vector = TensorType((found.x.shape[found.feature_index],), found.dtype)
    x = rewriter.convert(found.x, found.y.dtype)
    scale, offset = (_build(rewriter, term, vector) for term in (affine.scale, affine.offset))
    if affine.mean:
        mean = _build(rewriter, affine.mean, vector)
        variance = _build(rewriter, Term(1, anchor.variance), vector)
        [y] = emit("inference", x, scale, offset, mean, variance)
        rewriter.replace_values({found.y: y})
        return ["inference"]

    y, mean, variance = emit("training", x, scale, offset)
    replacements = {found.y: y}

    def replace_vectors(**results: Value) -> None:
        for value, (name, ratio) in found.vectors.items():
            if name in results:
                replacements[value] = _build(rewriter, Term(ratio, results[name]), value.type)

    replace_vectors(mean=mean, variance=variance)
    rewriter.move_before(early, last)
    if found.dy and grad_point:
        rewriter.insert_before(grad_point)
        rewriter.locate_at(anchor.root)
        dy = rewriter.convert(found.dy, x.dtype)
        dx, dscale, doffset = emit("grad", x, scale, mean, variance, dy)
        replace_vectors(dscale=dscale, doffset=doffset)
        for value, others in found.cotangents.items():
            rewriter.insert_before(_producer(value))
            total = rewriter.convert(dx, value.dtype)
            for term in others:
                total = rewriter.elementwise("add", total, _build(rewriter, term, value.type))
            replacements[value] = total
    rewriter.replace_values(replacements)
    return ["training", "grad"] if grad_point else ["training"]


def _grad_point(forward: Op, gradients: list[Value]) -> Op:
    """The first op whose result the gradient replaces. It follows dy, from which it is made."""
    first = min(map(_producer, gradients), key=in_block_order)
    if not forward.precedes(first):
        raise Declined("a part of its gradient is needed before its result")
    return first


def _producer(value: Value) -> Op:
    assert value.producer is not None
    return value.producer


def _build(rewriter: Rewriter, term: Term, tensor: TensorType) -> Value:
    if term.value is None:
        return rewriter.full(tensor, term.coefficient)
    value = term.value
    if value.dtype.itemsize < tensor.dtype.itemsize:
        value = rewriter.convert(value, tensor.dtype)
    if not math.isclose(term.coefficient, 1):
        value = rewriter.elementwise("multiply", value, term.coefficient)
    value = rewriter.convert(value, tensor.dtype)
    if value.type.size == tensor.size:
        return rewriter.reshape(value, tensor.shape)
    return rewriter.broadcast(rewriter.reshape(value, ()), tensor.shape, ())
