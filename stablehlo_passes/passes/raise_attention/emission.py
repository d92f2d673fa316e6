"""Replaces the exits of a match with the results of the composites."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from stablehlo_passes.analysis.axes import Labelled, flatten, union, without
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Rewriter, Value
from stablehlo_passes.ir.attention import Options
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.types import F32
from stablehlo_passes.passes.raise_attention.exits import Exit, Kind
from stablehlo_passes.passes.raise_attention.kernel import Kernel, Plan, kept_by
from stablehlo_passes.passes.raise_attention.labelled_builder import LabelledBuilder
from stablehlo_passes.passes.raise_attention.logits import Bias, Mask
from stablehlo_passes.passes.raise_attention.matching import Match, gradient_layouts
from stablehlo_passes.passes.raise_attention.narrowing import Narrowing
from stablehlo_passes.passes.raise_attention.placement import Placement
from stablehlo_passes.passes.raise_attention.sources import Sources

Local = Mapping[Labelled, Labelled]


class Emitter:
    def __init__(
        self, match: Match, placement: Placement, rewriter: Rewriter, sources: Sources
    ) -> None:
        self._match, self._placement, self._rewriter = match, placement, rewriter
        self._b = LabelledBuilder(rewriter)
        self._narrowing = Narrowing(self._b, sources)
        self._replacements: dict[Value, Value] = {}

    def emit(self, product: Op) -> None:
        match = self._match
        outputs = [exit for exit in match.exits if exit.kind is Kind.OUT]
        gradients = [exit for exit in match.exits if exit.kind is not Kind.OUT]
        self._insert_before_first(match.exits, product)
        plan = self._plan()
        out, *residuals = self._forward(plan, training=bool(gradients))
        for exit in outputs:
            self._deliver(exit, out)
        if gradients:
            self._insert_before_first(gradients, product)
            results = self._backward(plan, *residuals)
            for exit in gradients:
                self._deliver(exit, results[exit.kind])
        self._rewriter.replace_values(self._replacements)

    def _insert_before_first(self, exits: Sequence[Exit], product: Op) -> None:
        first = min((exit.op for exit in exits), key=in_block_order)
        values = self._match.v and self._match.v.value.producer
        if values and values.block == first.block and not values.precedes(first):
            raise Declined("the values are computed only after their own gradient")
        self._rewriter.insert_before(first)
        self._rewriter.locate_at(product)

    def _plan(self) -> Plan:
        match, masking = self._match, self._match.masking
        steps = [
            dataclasses.replace(step, tensor=self._narrowing.narrowed(step.tensor))
            if isinstance(step, Mask | Bias)
            else step
            for step in (match.steps if masking.needs_bias else ())
        ]
        varying = union(
            *(step.tensor.axes for step in steps if isinstance(step, Mask | Bias)),
            *(exit.tensor.axes for exit in match.exits if exit.kind is Kind.D_BIAS),
        )
        return Plan(
            match.q,
            match.k,
            match.v or self._b.scalar(0, match.dtype),
            match.roles,
            Options(match.scale, masking.causal, masking.window),
            masking,
            steps,
            match.roles.bias(varying),
            match.zeroes_masked_rows,
        )

    def _forward(self, plan: Plan, training: bool) -> Sequence[Labelled]:
        out = (flatten(plan.roles.out), self._match.dtype)
        results = [out, out, (flatten(plan.roles.lse), F32)] if training else [out]

        def body(b: LabelledBuilder, local: Local) -> Sequence[Labelled]:
            return Kernel(b, plan, local).forward(training)

        return self._placement.per_shard(self._rewriter, plan.inputs, results, body)

    def _backward(self, plan: Plan, out: Labelled, lse: Labelled) -> dict[Kind, Labelled]:
        match = self._match
        assert match.d_out is not None
        # The cotangent may be the output itself.
        value = self._replacements.get(match.d_out.value, match.d_out.value)
        d_out = Labelled(value, match.d_out.layout)
        layouts = gradient_layouts(plan.roles)
        results = {kind: (flatten(layout), match.dtype) for kind, layout in layouts.items()}
        if any(exit.kind is Kind.D_BIAS for exit in match.exits):
            results[Kind.D_BIAS] = (flatten(plan.bias_layout), F32)

        def body(b: LabelledBuilder, local: Local) -> Sequence[Labelled]:
            kernel = Kernel(b, plan, local)
            return kernel.backward(local[out], local[lse], local[d_out], Kind.D_BIAS in results)

        inputs = list(dict.fromkeys([*plan.inputs, out, lse, d_out]))
        values = self._placement.per_shard(self._rewriter, inputs, list(results.values()), body)
        return dict(zip(results, values, strict=True))

    def _deliver(self, exit: Exit, result: Labelled) -> None:
        b, wanted = self._b, exit.tensor
        if exit.masks and self._match.masking.may_mask_rows:
            masks = [(self._narrowing.narrowed(mask.tensor), mask.keeps) for mask in exit.masks]
            result = b.select(kept_by(b, masks), result, 0)
        if summed := without(result.axes, wanted.axes):
            result = b.reduce("add", b.convert(result, F32), summed)
        if not math.isclose(exit.coefficient, 1, rel_tol=1e-9):
            result = b.elementwise("multiply", b.convert(result, F32), exit.coefficient)
        result = b.convert(result, wanted.value.dtype)
        self._replacements[wanted.value] = b.arrange(result, wanted.layout)
