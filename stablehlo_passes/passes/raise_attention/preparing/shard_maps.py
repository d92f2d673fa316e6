"""Brings the softmax into the gradient of a `shard_map`, where the matcher can see both together.

`jax.grad` makes two `shard_map`s of one. The forward one returns the softmax's intermediates, its
residuals, and the backward one takes them, so neither holds an attention that a kernel could run.
Here the backward one gets q, k, the masks and the biases instead, and computes the softmax again,
as under `jax.checkpoint`.
"""

from collections.abc import Iterable

from stablehlo_passes.ir import Op, Rewriter, Value, sharding
from stablehlo_passes.ir.graph import Use
from stablehlo_passes.ir.ops import Dot
from stablehlo_passes.ir.sharding import Port, ShardMap, final_uses, unconstrained
from stablehlo_passes.passes.raise_attention.preparing.draft import copy_ops
from stablehlo_passes.passes.raise_attention.preparing.residuals import Residuals, softmax_values

_Source = tuple[Value, Port]
"""An operand of a `shard_map`, and how it is sharded there."""


def gradient_of(forward: Op, product: Dot) -> Op | None:
    """The `shard_map` that alone takes that product's scores or softmax."""
    softmax, returned = softmax_values(product)[0], forward.regions[0].terminator
    residuals = (forward.results[i] for x in softmax for op, i in x.uses if op is returned)
    users = {use.op for x in residuals for use in final_uses(x) if use.op.name == ShardMap.NAME}
    backward = users.pop() if len(users) == 1 else None
    if backward and backward.block == forward.block and _is_plain(forward) and _is_plain(backward):
        return backward if ShardMap(forward).manual_mesh == ShardMap(backward).manual_mesh else None
    return None


def _is_plain(op: Op) -> bool:
    return bool(op.results) and op.is_static and not (op.wall or sharding.mentions_reduction(op))


class Recomputation:
    """Builds a new pair of `shard_map`s, each before the old one."""

    def __init__(self, b: Rewriter, forward: Op, backward: Op, products: Iterable[Dot]) -> None:
        self._b, self._forward, self._backward = b, ShardMap(forward), ShardMap(backward)
        residuals = Residuals(self._forward.body, products)
        self._rerouted = self._shared(residuals.of_attention)
        """For each backward argument that is now recomputed, the forward value that it held."""
        self._passed, self._repeated = residuals.recipe(self._rerouted.values())
        dropped = {Use(backward, position) for position in self._rerouted}
        self._kept = [x for x in forward.results if set(final_uses(x)) - dropped]
        self.copies: tuple[dict[Value, Value], dict[Value, Value]] = {}, {}
        """Those of the forward body's values, in each new `shard_map`."""

    def build(self) -> dict[Value, Value]:
        """Gives what replaces the results of both."""
        forward, sources = self._build_forward()
        gradients = zip(
            self._backward.op.results, self._build_backward(sources).results, strict=True
        )
        return dict([*zip(self._kept, forward.results, strict=False), *gradients])

    def _shared(self, wanted: set[Value]) -> dict[int, Value]:
        """The backward arguments that equal one of these forward values on every device."""
        forward, backward = self._forward, self._backward
        offered = zip(
            [*forward.op.results, *forward.op.operands],
            [*forward.outputs, *forward.inputs],
            [*forward.body.returned, *forward.body.arguments],
            strict=True,
        )
        shards = {(unconstrained(x), port): shard for x, port, shard in offered if shard in wanted}
        taken = zip(map(unconstrained, backward.op.operands), backward.inputs, strict=True)
        return {i: shards[source] for i, source in enumerate(taken) if source in shards}

    def _build_forward(self) -> tuple[Op, list[_Source]]:
        """Gives the new op, and where the backward half gets each value that is passed to it."""
        old, builder, copies = self._forward, self._b, self.copies[0]
        operands = list(zip(old.op.operands, old.inputs, strict=True))
        computed = [x for x in self._passed if x.producer]
        ports = [old.stacking_port(x.type.with_shape(x.shape or (1,))) for x in computed]

        def body(*arguments: Value) -> list[Value]:
            copies.update(zip(old.body.arguments, arguments, strict=True))
            copy_ops(builder, old.body.ops[:-1], copies)
            returned = old.body.returned
            added = [builder.reshape(copies[x], x.shape or (1,)) for x in computed]
            return [copies[returned[x.index]] for x in self._kept] + added

        builder.insert_before(old.op)
        outputs = [old.outputs[x.index] for x in self._kept] + ports
        new = old.build_like(builder, operands, outputs, body)
        added = zip(new.results[len(self._kept) :], ports, strict=True)
        return new, [next(added) if x.producer else operands[x.index] for x in self._passed]

    def _build_backward(self, sources: list[_Source]) -> Op:
        old, builder, copies = self._backward, self._b, self.copies[1]
        parameters = old.body.arguments
        own = zip(parameters, zip(old.op.operands, old.inputs, strict=True), strict=True)
        source_of = {x: source for x, source in own if x.index not in self._rerouted}
        source_of.update(zip(self._passed, sources, strict=True))
        # A tensor that is both q and k must be one argument, whichever the gradient reads it as.
        inputs = {(unconstrained(x), port): (x, port) for x, port in source_of.values()}

        def body(*arguments: Value) -> list[Value]:
            argument_of = dict(zip(inputs, arguments, strict=True))
            for x, (whole, port) in source_of.items():
                copies[x] = builder.reshape(argument_of[unconstrained(whole), port], x.shape)
            copy_ops(builder, self._repeated, copies)
            copies.update({parameters[i]: copies[x] for i, x in self._rerouted.items()})
            copy_ops(builder, old.body.ops[:-1], copies)
            return [copies[x] for x in old.body.returned]

        builder.insert_before(old.op)
        return old.build_like(builder, list(inputs.values()), old.outputs, body)
