"""The one driver of the passes that rewrite op by op: find the roots, match, build, price, keep."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from stablehlo_passes.analysis.cost import NO_CHANGE, Change
from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.framework.passes import Pass, PassContext, Tuning, option
from stablehlo_passes.framework.simplification.simplifier import simplify_once
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.effects import ops_outside_own_decompositions

OpT = TypeVar("OpT", bound=Op)


class Rewrite(NamedTuple):
    """What a rule has built. The module still computes what it did."""

    description: str
    new: Value | Mapping[Value, Value]
    """For a rule that replaces several values at once, each old one with its new one."""
    old: Value | None = None
    """What `new` replaces, if that is not the root's result."""
    unseen: Change = NO_CHANGE
    """What XLA will do otherwise, where the ops don't show it to the cost model."""
    weights: Collection[Value] = ()
    """What `freeze` could fix. If only that would make the rewrite pay, the remark says so."""
    apply: Callable[[], None] | None = None
    """Makes the change, for a rule that does more than replace one value."""
    is_clean_up: bool = False
    margin: float = 1
    """How many times the estimate's doubt it must save. Less, if it brings another benefit."""
    is_paid_for: bool = False
    """Whether the rule has already found that it pays, alone or together with other rewrites."""


@dataclass(frozen=True)
class Rule(Pass, Generic[OpT]):
    """A rewrite that is tried on each op of the view `root`, in every function and region."""

    root: ClassVar[Any]
    tuned_by: ClassVar[Tuning | None] = Tuning([{"only_profitable": False}])
    simplifies: ClassVar[bool] = False
    """Whether it needs calls inlined and duplicates merged, if `simplify` has not run before it."""
    revisits: ClassVar[bool] = False
    """Whether it is tried again on the roots that it has built."""

    only_profitable: bool = option(False, "rewrite only where the cost model expects a gain")

    def is_candidate(self, op: OpT) -> bool:
        """As far as the op alone tells. `enable` skips a program that has no candidate."""
        return True

    @abstractmethod
    def rewrite(self, op: OpT, context: PassContext) -> Rewrite | None:
        """Build the new ops before `op`, and change nothing else.

        Give None if the op is not this rule's business, and raise `Declined` for a near miss.
        """

    def may_gain(self, flow: Dataflow) -> bool:
        return any(map(self.is_candidate, flow.find(self.root)))

    def roots(self, context: PassContext) -> list[OpT]:
        """In the order in which they are tried."""
        ops: list[Any] = ops_outside_own_decompositions(context.module)
        return [op for op in ops if isinstance(op, self.root)]

    def run(self, context: PassContext) -> None:
        if self.simplifies:
            simplify_once(context.rewriter)
        pending: list[Any] = self.roots(context)[::-1]
        while pending:
            if not (op := pending.pop()).is_erased and self.is_candidate(op):
                with context.attempt(op):
                    if rewrite := self.rewrite(op, context):
                        self._keep(op, rewrite, context)
                        built = context.rewriter.created if self.revisits else ()
                        pending += (x for x in built if isinstance(x, self.root))

    def _keep(self, op: Op, rewrite: Rewrite, context: PassContext) -> None:
        new, source = rewrite.new, op.source
        replacements = {rewrite.old or op.result: new} if isinstance(new, Value) else new
        if self.only_profitable and not rewrite.is_paid_for:
            context.require_gain(replacements, rewrite.unseen, rewrite.weights, rewrite.margin)
        if rewrite.apply:
            rewrite.apply()
        else:
            context.rewriter.replace_values(replacements)
        context.rewritten(rewrite.description, source, is_clean_up=rewrite.is_clean_up)
