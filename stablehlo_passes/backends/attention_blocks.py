"""Lowers the attention composites, for a CPU, to a loop over heads, each in blocks of queries.

A block's scores stay in the cache, where the whole scores would go through memory several times.
A block reads only the keys that its causal mask or window leaves. It has whole rows of those, so
the gradient computes the softmax again, and rounds as the original does.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce

import numpy as np

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, Layout, common, flatten
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.composites.attention import ops
from stablehlo_passes.composites.attention.description import Attention, Form, Gradients
from stablehlo_passes.composites.attention.formula import Formula
from stablehlo_passes.errors import Cause, Declined, Reason, decline_if_any
from stablehlo_passes.framework.lowering import Lowering
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.ops import Composite
from stablehlo_passes.ir.types import F32

_QUERIES_IN_A_BLOCK = 256
_MOST_BLOCKS = 4
"""Each is written out, and so takes time to compile. Four skip 3/8 of a causal attention."""
_SHORTEST, _KEYS_PER_DEPTH = 512, 4
"""With fewer queries or keys, the matmuls take most of the time, and blocks only repeat one."""

Starts = Mapping[Axis, Value | int]


class AttentionInBlocks(Lowering[Form], kind="attention"):
    """Either op of a layer is right beside the other's decomposition, so each is lowered alone."""

    pass_name = "block-attention"
    keeps_f32 = True
    keeps_extremes = True

    @classmethod
    def is_for(cls, target: Target) -> bool:
        return target.is_cpu

    @classmethod
    def obstacles(cls, form: Form, target: Target) -> Iterator[str]:
        if form.has_bias_gradient:
            yield Reason("blocks give no gradient of a bias", Cause.INHERENT)

    @classmethod
    def require_gain(cls, form: Form, values: Mapping[Value, Value], context: PassContext) -> None:
        """The gain lies in the cache, which the cost model lacks, so these limits are measured."""
        sizes, options = form.sizes, form.options
        if context.is_required:
            return
        if min(sizes.queries, sizes.keys) < max(_SHORTEST, _KEYS_PER_DEPTH * sizes.depth):
            text = f"{sizes.queries}x{sizes.keys} scores are too few for blocks to pay"
        elif form.dtype != F32 and not (options.causal or options.window):
            text = "blocks compute in f32, which pays in half precision only if they skip keys"
        else:
            return
        raise Declined(Reason(text, Cause.NO_GAIN))

    def composites(self) -> list[Composite]:
        return ops.composites_in(self.context.module)

    def emit(self, op: Op) -> None:
        assert isinstance(op, Composite)
        self.require_local(op)
        context, source, instance = self.context, op.source, ops.Instance.read(op)
        decline_if_any(self.obstacles(instance.form, context.target))
        context.rewriter.replace(op, *_lowered(context.rewriter, instance))
        direction = "backward" if instance.residuals else "forward"
        context.rewritten(f"{direction} loop over heads: {instance.form.sizes}", source)


def _lowered(builder: Builder, instance: ops.Instance) -> list[Value]:
    b, a = LabelledBuilder(builder), instance.attention
    whole, roles = Formula(b, a), a.roles
    if not instance.residuals:
        out, lse = _by_heads(b, a, [roles.out, roles.rows], None)
        return instance.results_with_doubt(b, whole.with_empty_rows(lambda: out, lse))
    d_out = whole.without_empty_rows(instance.residuals).d_out
    layouts = [roles.q, roles.k, roles.v, *[roles.rows] * bool(a.sink)]
    d_q, d_k, d_v, *d_sink = _by_heads(b, a, layouts, d_out)
    d_v = whole.with_gradient_of_empty_rows(d_v, instance.residuals.d_out)
    return instance.results_with_doubt(b, Gradients(d_q, d_k, d_v, None, *d_sink))


def _by_heads(
    b: LabelledBuilder, a: Attention, layouts: Sequence[Layout], d_out: Labelled | None
) -> list[Labelled]:
    """One turn for each sequence and key head. Without `d_out` it is the forward pass."""
    plain, looped = b.plain, a.roles.batch + a.roles.key_heads
    layouts = [spread(flatten(layout)) for layout in layouts]
    head = b.resized(dict.fromkeys(looped, 1))

    def turn(count: Value, *so_far: Value) -> list[Value]:
        starts, rest = dict[Axis, Value | int](), count
        for axis in reversed(looped):
            starts[axis] = plain.elementwise("remainder", rest, axis.size)
            rest = plain.elementwise("divide", rest, axis.size)
        blocks = [_Block(b, a, starts, *spans) for spans in _spans(a)]
        pieces = zip(*(block.results(d_out) for block in blocks), strict=True)
        results = [_joined(head, blocks, each) for each in pieces]
        return [
            plain.update(old, head.arrange(x, layout), [starts.get(d, 0) for [d] in layout])
            for old, x, layout in zip(so_far, results, layouts, strict=True)
        ]

    zeros = [plain.full(b.tensor_type(x, F32), 0) for x in layouts]
    results = plain.counted_loop(b.size(looped), zeros, turn, {OWN_REGION: True})
    return list(map(Labelled, results, layouts))


def _spans(a: Attention) -> Iterator[tuple[range, range]]:
    """The queries of each block, and the keys that they may see. That is at least one."""
    queries, keys, options = a.roles.sizes.queries, a.roles.sizes.keys, a.options
    count = max(min(queries // _QUERIES_IN_A_BLOCK, _MOST_BLOCKS), 1)
    for start, limit in itertools.pairwise(queries * n // count for n in range(count + 1)):
        first = min(max(start - options.window + 1, 0), keys - 1) if options.window else 0
        yield range(start, limit), range(first, min(limit, keys) if options.causal else keys)


class _Block(Formula):
    """Some queries of one key head, which is at the indices `head`."""

    def __init__(
        self, b: LabelledBuilder, a: Attention, head: Starts, queries: range, keys: range
    ) -> None:
        self.spans = dict.fromkeys(a.roles.queries, queries) | dict.fromkeys(a.roles.keys, keys)
        inner = b.resized(dict.fromkeys(head, 1) | {x: len(span) for x, span in self.spans.items()})
        starts = {**head, **{axis: span.start for axis, span in self.spans.items()}}
        self._part = partial(b.part, starts=starts, smaller=inner)
        super().__init__(inner, a.mapped(self._part), queries.start - keys.start)

    def results(self, d_out: Labelled | None) -> Sequence[Labelled]:
        if d_out is None:
            # Unlike a sum with the weights, one with the exponentials could overflow.
            weights, v = map(self.operand, (super().dropped(self.weights), self.attention.v))
            return [self.b.dot(weights, v, self.roles.keys, F32), self.lse]
        d_q, d_k, d_v, _, d_sink = self.gradients(self._part(d_out))
        return [d_q, d_k, d_v, *filter(None, [d_sink])]

    @cached_property
    def scaled_product(self) -> Labelled:
        return self._product_with_scale(self.attention.q, self.attention.k, self.roles.depth)

    def scaled_gradient(self, d_product: Labelled, x: Labelled, over: Axes) -> Labelled:
        return self._product_with_scale(d_product, x, over)

    def _product_with_scale(self, x: Labelled, y: Labelled, over: Axes) -> Labelled:
        """Only a power of two that enlarges comes after the product, so nothing overflows early.

        XLA would also fuse any other factor with the subtraction of the peak. A huge score would
        then miss its own rounded value by more than the exponential can take.
        """
        b, scale = self.b, self.attention.options.scale
        late = 2.0 ** math.ceil(math.log2(max(abs(scale), 1)))
        y = b.multiply(self.operand(y), scale / late)
        return b.multiply(b.contract(self.operand(x), y, over), late)

    def dropped(self, x: Labelled) -> Labelled:
        """The program may mask its weights again, which keeps a NaN from the hidden keys."""
        x = super().dropped(x)
        return self.b.select(self.band, x, 0) if self.band else x

    def product_gradient(self, d_logits: Labelled) -> Labelled:
        """A row's NaN must not reach the keys that the row doesn't see."""
        b, empty = self.b, self.attention.empty
        if self.band or empty:
            d_logits = b.select(b.both(self.band, empty and b.negation(empty)), d_logits, 0)
        return super().product_gradient(d_logits)


def _joined(b: LabelledBuilder, blocks: Sequence[_Block], pieces: Sequence[Labelled]) -> Labelled:
    """The blocks' rows one after the other, or the sum of what they give to each key."""
    axes, roles = pieces[0].axes, blocks[0].roles
    layout = spread(axes)
    values = {block: block.b.arrange(x, layout) for block, x in zip(blocks, pieces, strict=True)}
    for axis in common(axes, roles.queries):
        return Labelled(b.plain.concatenate(list(values.values()), axes.index(axis)), layout)
    terms = []
    for block, x in values.items():
        low = [block.spans[axis].start if axis in roles.keys else 0 for axis in axes]
        high = np.subtract(b.shape(layout), x.shape) - low
        terms.append(Labelled(b.plain.pad(x, low, high.tolist()), layout))
    return reduce(b.add, terms)
