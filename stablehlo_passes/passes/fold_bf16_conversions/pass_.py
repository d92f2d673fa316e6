"""Remove converts around the ops that the target runs in bf16.

    bf16(op(f32(a), f32(b)))  ==  op(a, b)             one op, which rounds once either way
    dot(f32(a), f32(b))       ==  dot(a, b) -> f32     the sum stays in f32
    bf16(f32(a))              ==  a

A chain of ops in f32 stays, and so does `f32(bf16(a))`, which rounds. Sharding constraints between
the converts and the op are repeated in bf16.

XLA may skip the rounding of an `a` that it has just computed, so that `f32(a)` has more digits than
`a`. A product stays in f32 if another op reads those too: in `|a|^2 - 2 a.b + |b|^2`, all terms
must see the same numbers.
"""

from dataclasses import dataclass

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.errors import Declined, decline_if_any
from stablehlo_passes.framework.passes import Gain, PassContext
from stablehlo_passes.framework.rule import Rewrite, Rule
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Op, Rewriter, Value, traits, walls
from stablehlo_passes.ir.effects import OWN_REGION, is_pure
from stablehlo_passes.ir.ops import (
    Compare,
    Convert,
    Dot,
    Elementwise,
)
from stablehlo_passes.ir.types import BF16, F32, DType
from stablehlo_passes.ir.walks import ops_before, source_of, uses_after
from stablehlo_passes.passes.fold_bf16_conversions.support import Bf16Support, support_of

# These keep their types whatever a back end supports, and so does any op with a region.
_FIXED = {"bitcast_convert", "composite", "custom_call", "optimization_barrier", "reduce_precision"}
_MOVES = traits.VIEWS | {"slice"}


@dataclass(frozen=True)
class FoldBf16Conversions(Rule[Op]):
    """Remove converts around the ops that the target runs in bf16."""

    name = "fold-bf16-conversions"
    gain = Gain("{count} product{s} kept in bf16")
    is_clean_up = True
    # A back end may add up a bf16 product in another order than an f32 one.
    exact = False
    root = Op
    tuned_by = None

    def support(self, target: Target) -> Bf16Support:
        """Override this to describe another back end."""
        return support_of(target)

    def may_gain(self, flow: Dataflow) -> bool:
        """XLA removes the converts around anything but a product itself."""
        converts = [op for op in flow.named("convert") if op.operand.element_type == BF16]
        if not converts:
            return False
        widened = flow.downstream(
            converts, lambda op: op.short_name in traits.VIEWS | traits.COPYING
        )
        return any(widened.issuperset(op.operands) for op in flow.products)

    def roots(self, context: PassContext) -> list[Op]:
        return context.shared(_Folder, context.rewriter, self.support(context.target)).readers()

    def rewrite(self, op: Op, context: PassContext) -> Rewrite | None:
        if not (folder := context.shared(_Folder)).is_candidate(op):
            return None
        is_in_guard = any(x.attribute(OWN_REGION) for x in op.ancestors())
        is_minor = is_in_guard or op.short_name not in traits.PRODUCTS
        text = f"folded the converts around {op.short_name}"
        return Rewrite(text, folder.folded(op), is_clean_up=is_minor)


class _Folder:
    def __init__(self, rewriter: Rewriter, support: Bf16Support) -> None:
        self._rewriter = rewriter
        self._support = support
        self._widened: dict[Value, str | None] = {}
        """The f32 values that are a bf16 one, converted and perhaps reshaped, with any wall."""
        self._repeats: dict[Op, Op] = {}
        """For a shape op among their producers, the same op in bf16."""

    def readers(self) -> list[Op]:
        """The ops that read a widened value, also in the regions that other passes wrote."""
        moves = self._support.operands & self._support.results & (traits.SHAPE_OPS | {"slice"})
        users: set[Op] = set()
        readers = []
        for op in self._rewriter.module.body.walk():
            is_reached = op in users or isinstance(op, Convert)
            if not is_reached or not _may_change_types(op):
                continue
            if _converts(op, BF16, F32) or _passes_on(op) or op.short_name in moves:
                self._widened[op.result] = self._widened.get(op.operand) or op.wall
                users.update(op.result.users)
            elif op in users:
                readers.append(op)
        # A product that shares extra digits goes last, since the other reader may be folded too.
        return sorted(readers, key=self._shares_extra_digits)

    def is_candidate(self, op: Op) -> bool:
        """Whether folding it is a rewrite or a near miss."""
        if isinstance(op, Convert):
            return _narrows(op)
        if op.short_name in traits.PRODUCTS:
            return True
        if any(x.dtype == F32 and x not in self._widened for x in op.operands):
            return False
        return isinstance(op, Compare) or any(map(_narrows, _final_users(op.result)))

    def _shares_extra_digits(self, op: Op) -> bool:
        """Whether it is a product whose operand another op may read without its rounding."""
        if op.short_name not in traits.PRODUCTS:
            return False
        widened = (x for x in op.operands if x in self._widened)
        sources = (source_of(x, _MOVES) for x in widened)
        return any(_is_read_unrounded(x.producer.operand) for x in sources if x.producer)

    def folded(self, op: Op) -> dict[Value, Value]:
        decline_if_any(filter(None, [op.wall, *map(self._widened.get, op.operands)]))
        if isinstance(op, Convert):
            return {op.result: self._original(op.operand)}
        narrows = self._check(op)
        operands = [self._original(x) if x in self._widened else x for x in op.operands]
        result = op.result.type.with_dtype(BF16) if narrows else op.result.type
        self._rewriter.insert_before(op)
        folded = self._rewriter.clone(op, operands, [result]).result
        return self._narrowed(op.result, folded) if narrows else {op.result: folded}

    def _narrowed(self, wide: Value, narrow: Value) -> dict[Value, Value]:
        """What replaces each convert of `wide`, given that `narrow` is `wide` in bf16."""
        replacements, pending = {}, [(wide, narrow)]
        while pending:
            wide, narrow = pending.pop()
            for user in wide.users:
                if isinstance(user, Convert):
                    replacements[user.result] = narrow
                else:
                    pending.append((user.result, self._rewriter.replay([user], narrow)))
        return replacements

    def _check(self, op: Op) -> bool:
        """Declines unless the operands can be folded. Gives whether the result can be too."""
        name, support = op.short_name, self._support
        if name not in support.operands:
            raise Declined(f"the target has no {name} of bf16 operands")
        # XLA may bring a product's other operand, an f16 or an integer, to bf16 too.
        numbers = [x for x in op.operands if x.dtype == F32 or name in traits.PRODUCTS]
        if any(x.dtype != BF16 and x not in self._widened for x in numbers):
            raise Declined("only one operand is widened from bf16")
        if isinstance(op, Dot) and op.algorithm_types:
            raise Declined("the product asks for an algorithm")
        if isinstance(op, Compare):
            return False
        if op.result.dtype != F32:
            raise Declined("the product would no longer be summed in f32")
        if self._shares_extra_digits(op):
            raise Declined("another op reads an operand in f32, where XLA may not have rounded it")
        users = _final_users(op.result)
        all_narrow = bool(users) and all(map(_narrows, users))
        after = walls.between({op.result}, (user.result for user in users)) if all_narrow else []
        # At a sharding constraint after a product, devices may add up their partial results, and
        # that sum must be in f32.
        is_shared_sum = name in traits.PRODUCTS and any(map(_passes_on, op.result.users))
        if all_narrow and name in support.results and not after and not is_shared_sum:
            return True
        if name in traits.PRODUCTS and name in support.mixed:
            return False
        decline_if_any(after)
        if is_shared_sum and name in support.results:
            raise Declined("the product may be summed across devices, which must be in f32")
        if all_narrow:
            raise Declined(f"the target has no {name} with a bf16 result")
        raise Declined("the result is also used in f32")

    def _original(self, widened: Value) -> Value:
        """The bf16 value. Each shape op on the way to it is repeated once, beside the f32 one."""

        def is_new(op: Op) -> bool:
            is_repeated = op in self._repeats and not self._repeats[op].is_erased
            return not is_repeated and not isinstance(op, Convert)

        start = source_of(widened, is_new).producer
        assert start is not None
        original = start.operand if isinstance(start, Convert) else self._repeats[start].result
        for step in reversed([*ops_before(widened, is_new)]):
            self._rewriter.insert_before(step)
            narrow = step.result.type.with_dtype(BF16)
            self._repeats[step] = self._rewriter.clone(step, [original], [narrow])
            original = self._repeats[step].result
        return original


def _is_read_unrounded(narrow: Value) -> bool:
    """Whether elementwise ops compute it, and an op other than a product reads it widened."""
    source = source_of(narrow, _MOVES)
    if not isinstance(source.producer, Elementwise):
        return False
    uses = uses_after(
        source, lambda op: op.short_name in _MOVES or op.is_marker or _converts(op, BF16, F32)
    )
    return any(
        op.operand_at(position).element_type == F32 and op.short_name not in traits.PRODUCTS
        for op, position in uses
    )


def _passes_on(op: Op) -> bool:
    return op.is_static and walls.is_annotation(op)


def _final_users(value: Value) -> list[Op]:
    return [use.op for use in uses_after(value, _passes_on)]


def _narrows(op: Op) -> bool:
    return _converts(op, F32, BF16)


def _may_change_types(op: Op) -> bool:
    """But for any wall, which gets a remark once the op is known to be a near miss."""
    if _passes_on(op):
        return True
    if not op.name.startswith(("stablehlo.", "chlo.")) or op.short_name in _FIXED:
        return False
    is_plain = len(op.results) == 1 and op.is_static and not op.regions
    return is_plain and is_pure(op)


def _converts(op: Op, old: DType, new: DType) -> bool:
    if not isinstance(op, Convert) or not op.is_static:
        return False
    return bool(op.operand.dtype == old and op.result.dtype == new)
