"""Run an f32 program's large products, and what is stored between them, in half precision.

    dot(x, w)  ~  dot(bf16(x), bf16(w))        summed in f32

Other arithmetic stays in f32, and the signature keeps its types. The gradient is already in the
module, so the same rules apply to it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.backends import xla_cpu
from stablehlo_passes.errors import PipelineError, decline_if_any
from stablehlo_passes.framework.passes import BudgetSpent, Gain, Pass, PassContext, Tuning, option
from stablehlo_passes.framework.simplification.simplifier import simplify
from stablehlo_passes.ir import traits
from stablehlo_passes.ir.ops import Convolution, Dot
from stablehlo_passes.ir.precision import IS_MIXED, Rounding
from stablehlo_passes.ir.retyping import change_types
from stablehlo_passes.ir.types import ELEMENT_TYPES, DType
from stablehlo_passes.passes.mixed_precision.devices import is_summed_across_devices, may_be_split
from stablehlo_passes.passes.mixed_precision.flow import Flow, Node, upstream
from stablehlo_passes.passes.mixed_precision.gradients import backward_products
from stablehlo_passes.passes.mixed_precision.hazards import Hazards
from stablehlo_passes.passes.mixed_precision.products import (
    Decision,
    Judge,
    f32_products,
    is_large_in_f32,
)
from stablehlo_passes.passes.mixed_precision.roles import Roles
from stablehlo_passes.passes.mixed_precision.storage import Plan, Planner, Stored
from stablehlo_passes.passes.mixed_precision.vocabulary import VocabularyProduct


@dataclass(frozen=True)
class MixedPrecision(Pass):
    """Run an f32 program's large products, and what is stored between them, in bf16."""

    name = "mixed-precision"
    gain = Gain("{count} product{s} in half precision")
    exact = False
    lowers_precision = True
    tuned_by = Tuning()

    dtype: str = option("bf16", "bf16, or f16 for inference on GPUs before sm_80")
    f32_residuals: bool = option(False, "keep the residual stream in f32")
    narrow_collectives: bool = option(False, "let devices add up results in half precision")
    min_multiplications: int = option(1 << 18, "leave smaller products in f32", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in ("bf16", "f16"):
            raise PipelineError(
                f"option 'dtype' of '{self.name}' takes bf16 or f16, not {self.dtype!r}"
            )

    @property
    def _narrow(self) -> DType:
        return ELEMENT_TYPES[self.dtype]

    def may_gain(self, flow: Dataflow) -> bool:
        return any(is_large_in_f32(op, self.min_multiplications) for op in flow.products)

    def run(self, context: PassContext) -> None:
        module = context.module
        simplify(context.rewriter)
        flow = Flow(module)
        candidates = f32_products(flow)
        if not candidates or self._declines_module(context, flow, candidates):
            return
        roles = Roles(flow)
        hazards = Hazards(flow, roles, self._narrow)
        judge = Judge(module, flow, roles, hazards, self.min_multiplications)
        decisions = {node: judge.decision(node) for node in candidates}
        if products := self._choose(context, decisions):
            precise = [node for node, decision in decisions.items() if decision.needs_precision]
            self._rewrite(context, flow, roles, hazards, products, precise)
            if context.target.is_cpu:  # So that the module runs there however it is compiled.
                xla_cpu.fence_convolutions(module)
                xla_cpu.fence_mixed_products(module)

    def _declines_module(self, context: PassContext, flow: Flow, products: Sequence[Node]) -> bool:
        target = context.target
        if self.dtype == "f16" and (backward := next(backward_products(flow), None)):
            reason = "this looks like a gradient, which would underflow in f16 without loss scaling"
            context.declined(f"{reason}; use bf16", backward.maker.source)
        elif self.dtype == "bf16" and target.is_cuda and target.capability < 80:
            reason = f"sm_{target.capability} has no tensor cores for bf16"
            advice = "for inference, use mixed{dtype=f16}"
            context.declined(f"{reason}; {advice}", products[0].maker.source)
        else:
            return False
        return True

    def _choose(self, context: PassContext, decisions: Mapping[Node, Decision]) -> list[Node]:
        """Reports on each product. With a budget of rewrites, only the first few are chosen."""
        chosen = []
        with suppress(BudgetSpent):
            for node, decision in decisions.items():
                with context.attempt(op := node.maker):
                    decline_if_any(decision.reasons)
                    chosen.append(node)
                    noun = "convolution" if isinstance(op, Convolution) else "product"
                    rounding = Rounding.to(self._narrow, operands_of=[op])
                    context.rewritten(f"{noun} in {self.dtype}", op.source, rounding=rounding)
        return chosen

    def _rewrite(
        self,
        context: PassContext,
        flow: Flow,
        roles: Roles,
        hazards: Hazards,
        products: Sequence[Node],
        precise: Sequence[Node],
    ) -> None:
        shardings = context.shardings
        shared = {
            node
            for node in products
            if node in hazards.terms_of_collectives
            or is_summed_across_devices(node.product, shardings)
        }
        local = [node for node in products if node not in shared]
        vocabularies = list(_vocabularies(local, flow, roles, hazards, shardings))
        plan = Planner(
            flow,
            roles,
            self._narrow,
            products={node: node in shared for node in products},
            unrounded=hazards.unrounded(precise),
            f32_uses={each.weight_use for each in vocabularies},
            f32_residuals=self.f32_residuals,
            narrow_collectives=self.narrow_collectives,
        ).plan()
        self._report_storage(context, plan)
        context.module.set_attribute(IS_MIXED, True)
        change_types(context.rewriter, plan.values, plan.uses, self._narrow)
        for each in vocabularies:
            rounding = Rounding.to(self._narrow, results_of=[each.op])
            message = "centred a vocabulary's weights before rounding them"
            context.rewritten(message, each.op.source, rounding=rounding, is_clean_up=True)
            each.centre(context.rewriter, self._narrow)

    def _report_storage(self, context: PassContext, plan: Plan) -> None:
        by_reason: dict[Stored, list[Node]] = defaultdict(list)
        for node, reason in plan.rounded.items():
            by_reason[reason].append(node)
        for reason, nodes in by_reason.items():
            terms = [] if reason is Stored.RESULT else [x for node in nodes for x in node.floats]
            rounding = Rounding.to(self._narrow, results_of=(x.op for x in nodes + terms if x.op))
            message = f"stored {reason.value} in {self.dtype}"
            context.rewritten(message, count=len(nodes), rounding=rounding, is_clean_up=True)


def _vocabularies(
    products: Sequence[Node], flow: Flow, roles: Roles, hazards: Hazards, shardings: Shardings
) -> Iterator[VocabularyProduct]:
    """The wide products of an activation and a weight that end the model, or feed its softmax."""
    returned = upstream(flow.returned, lambda node: node.kind in traits.VIEWS)
    for node in products:
        weights = [index for index, x in enumerate(node.inputs) if not roles.is_activation(x)]
        is_last = node in hazards.logits or node not in roles.before_products
        if is_last and len(weights) == 1 and isinstance(op := node.op, Dot):
            found = VocabularyProduct.of(op, weights[0], node in returned)
            # The mean of a sharded weight would take one more collective.
            if found and not may_be_split(op.operands[weights[0]], shardings):
                yield found
