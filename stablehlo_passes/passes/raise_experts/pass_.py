"""Find mixtures of experts that compute more than the chosen experts, and make ragged products.

It takes `jax.lax.ragged_dot`, which XLA would expand to every row times every expert. It also takes
a layer that runs every expert and multiplies by gates that are zero outside a top k: its tokens
are then sorted by expert, forward and backward. One-hot matmuls that fill and empty queues of a
fixed capacity become gathers and scatters, which drop the same tokens.
"""

from dataclasses import dataclass
from itertools import chain

from stablehlo_passes.analysis.axes import Axis, size_of
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.tracking import Tracked
from stablehlo_passes.composites import ragged_product
from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.lowering import lowering_for
from stablehlo_passes.framework.passes import Gain, Pass, PassContext, Tuning, option
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.sharding import MeshAxis
from stablehlo_passes.ir.types import long_axes
from stablehlo_passes.passes.raise_experts import ties
from stablehlo_passes.passes.raise_experts.emitter import Emitter
from stablehlo_passes.passes.raise_experts.guesses import Guess, guesses_from
from stablehlo_passes.passes.raise_experts.mixture import Finder, Mixture
from stablehlo_passes.passes.raise_experts.routing import route
from stablehlo_passes.recognition.placement import Placement, sharded_axes
from stablehlo_passes.recognition.ragged_products import is_backward, raise_ragged_products
from stablehlo_passes.recognition.replacement import Replacement

_CHOOSING = ("compare", "gather", "scatter")


@dataclass(frozen=True)
class RaiseExperts(Pass):
    """Find mixtures of experts that compute more than the chosen experts."""

    name = "raise-experts"
    gain = Gain("{count} of {tried} expert layer{s} made sparse")
    exact = False
    tuned_by = Tuning([{"only_profitable": False}])

    only_profitable: bool = option(False, "raise only where the cost model expects a gain")

    def may_gain(self, flow: Dataflow) -> bool:
        if flow.has("chlo.ragged_dot"):
            return True
        tensors = (x for op in flow.named("dot_general") for x in (*op.operands, op.result))
        has_matrices = (not x.is_static or len(long_axes(x.shape)) > 2 for x in tensors)
        return flow.has(*_CHOOSING) and (flow.has("chlo.top_k") or any(has_matrices))

    def run(self, context: PassContext) -> None:
        simplify(context.rewriter)
        raise_ragged_products(context, self.only_profitable)
        tried: set[tuple[Op, int, int]] = set()
        counted: set[frozenset[Value]] = set()
        remarks: dict[Op, Declined] = {}
        for guess in _guesses(context):
            op, sizes = guess.op, (size_of(guess.experts), size_of(guess.capacity))
            if op.is_erased or (op, *sizes) in tried:
                continue
            source, finder = op.source, Finder(guess, context.constants_through_walls)
            with context.attempt(op):
                try:
                    if mixture := finder.find():
                        layer = frozenset(x.x.value for x in mixture.levels[0].choices)
                        is_repeated = layer in counted or all(map(is_backward, mixture.matmuls))
                        self._replace(mixture, context)
                        context.rewritten(str(mixture), source, is_clean_up=is_repeated)
                        counted.add(layer)
                except Declined as reason:
                    context.rewriter.roll_back()
                    tried.update((matmul, *sizes) for matmul in finder.mixture.matmuls)
                    if remarks.keys().isdisjoint(finder.mixture.matmuls):
                        remarks[op] = reason
        # A layer gets one remark, and only if no other guess has fitted it.
        for matmul, remark in remarks.items():
            if not matmul.is_erased:
                context.declined(remark, matmul.source, matmul)
        simplify(context.rewriter)  # So that a second run changes nothing.

    def _replace(self, mixture: Mixture, context: PassContext) -> None:
        first = mixture.ends[0].op
        late = (x.x.value.producer for x in mixture.choices)
        if any(op and op.block == first.block and not op.precedes(first) for op in late):
            raise Declined("some experts are chosen only after a result of the layer is used")
        placement = _placement(mixture, context)
        ties.require_rare_ties(mixture, placement)
        replacement = Replacement(context, first)
        replacement.insert_before_first([first])
        routing = route(context.rewriter, mixture, placement)
        emitter = Emitter(context, mixture, routing)
        for end in mixture.ends:
            context.rewriter.insert_before(end.op)
            replacement.values[end.op.result] = emitter.result_of(end)
        if routing.has_too_many:
            ties.guard_results(replacement, routing.has_too_many.value, set(emitter.rebuilt))
        if self.only_profitable and emitter.products:
            lowering = lowering_for(ragged_product.KIND, emitter.products[0], context.target)
            lowering.require_gain(emitter.products[0], replacement.values, context)
        elif self.only_profitable:
            context.require_gain(replacement.values)
        replacement.apply()


def _guesses(context: PassContext) -> list[Guess]:
    """In the order of their matmuls. One with queues comes first, since it would skip more."""
    ops = ops_outside_own_decompositions(context.module)
    choosing = (op for op in ops if op.short_name in _CHOOSING and op.is_static)
    found = (x for op in choosing for x in guesses_from(op, context.constants_through_walls))
    places = {op: place for place, op in enumerate(ops)}
    return sorted(found, key=lambda x: (places[x.op], not x.capacity))


def _placement(mixture: Mixture, context: PassContext) -> Placement:
    """The tokens and the experts stay on the devices that would have computed their pairs."""
    automatic = context.shardings.automatic_axes(mixture.ends[0].op)
    if automatic is None:
        return Placement()

    def sharding_of(x: Tracked) -> dict[Axis, tuple[MeshAxis, ...]]:
        found = sharded_axes(x.labelled(), context.shardings, "the tokens and experts")
        return {axis: over for axis, over in found.items() if axis in mixture.axes}

    matmuls = mixture.matmuls.items()
    own = [each for op, each in matmuls if mixture.weights_among(op, each) is not None]
    tensors = (x for each in own or mixture.matmuls.values() for x in each)
    found = [sharding_of(x) for x in tensors if x.has(mixture.axes)]
    if len({frozenset(chain(*each.values())) for each in found}) > 1:
        raise Declined("the layer's matmuls are spread over different sets of devices")
    # Where the tokens and the experts share a mesh axis, the tokens travel to the experts.
    placement = Placement(
        *automatic, min(found, key=lambda x: x.keys().isdisjoint(mixture.experts))
    )
    if mixture.has_queues and placement.splits(mixture.levels[1].axes):
        raise Declined("an expert's queue is spread over several devices")
    return placement
