"""Finds the ops that read a product's logits, or something as large that is made from them."""

from collections.abc import Iterable

from stablehlo_passes.composites.cross_entropy import Logits
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Op, Value, traits
from stablehlo_passes.ir.effects import is_pure
from stablehlo_passes.ir.ops import Dot, Reduce
from stablehlo_passes.ir.ordering import in_block_order
from stablehlo_passes.ir.walks import reach, source_of, uses_after

_MOST_OPS = 500
"""A loss has a few dozen. The bound keeps the search from running through a whole model."""
_COPYING = traits.VIEWS | {"convert", "pad", "slice"}
_BEFORE_A_LOGARITHM = traits.VIEWS | {"abs", "convert"}
_ESCAPES = {
    "func.return": "are returned",
    "stablehlo.return": "leave their loop or branch; if for its gradient, take that inside it",
    "sdy.return": "leave their shard_map; if for its gradient, take that inside it",
}


class Readers:
    """The search ends at results that are small, as a loss is, and at other products."""

    def __init__(self, product: Dot) -> None:
        self.product = product
        self.ops: dict[Op, None] = {product: None}
        self.escapes: list[Op] = []
        """The ops that take a large value elsewhere: a return, a loop, a call and so on."""
        pending, block = [product.result], product.block
        while pending and len(self.ops) < _MOST_OPS:
            for op in pending.pop().users:
                if op.block != block or not op.results or not _is_plain(op):
                    self.escapes.append(op)
                elif op not in self.ops:
                    self.ops[op] = None
                    pending += () if isinstance(op, Dot) else filter(self._is_large, op.results)
        self.is_complete = not pending

    def _is_large(self, value: Value) -> bool:
        return 4 * value.type.size > self.product.result.type.size

    def words_in_softmax(self) -> int | None:
        """How many exponentials are added up at a time."""
        for op in self.ops:
            if isinstance(op, Reduce) and op.combiner == "add" and _is_exponential(op.operand):
                return op.operand.type.size // op.result.type.size
        return None

    def looks_like_a_loss(self) -> bool:
        """Whether it takes a logarithm of a sum, or a product is the gradient of this one.

        Attention and routers have softmaxes too.
        """
        sums = (op.result for op in self.ops if isinstance(op, Reduce))
        later = (op for op in self.ops if isinstance(op, Dot) and op is not self.product)
        own = set(map(_source, self.product.operands))
        return any(map(_is_logged, sums)) or any(
            not own.isdisjoint(map(_source, op.operands)) for op in later
        )

    def logits(self, weight_position: int) -> Logits:
        """The readers, and the small ops that lead from one reader to another."""
        if self.escapes or not self.is_complete:
            user = self.escapes[0].name if self.escapes else "too many ops"
            use = _ESCAPES.get(user, f"are also used by {user.removeprefix('stablehlo.')}")
            raise Declined(f"the logits, or values as large that come from them, {use}")
        ops = sorted(self._with_ops_between(), key=in_block_order)
        inside = set(ops)
        outputs = [x for op in ops for x in op.results if not inside.issuperset(x.users)]
        return Logits(ops, outputs, weight_position)

    def _with_ops_between(self) -> set[Op]:
        def producers(op: Op) -> list[Op]:
            in_block = (x for x in _producers(op) if x.block == op.block)
            return list(filter(self.product.precedes, in_block))

        found = set(self.ops)
        for op in sorted(set(reach(found, producers)) - found, key=in_block_order):
            if not found.isdisjoint(_producers(op)):
                if not _is_plain(op):
                    raise Declined(f"{op.short_name} stands between the logits and their gradient")
                found.add(op)
        return found


def _is_plain(op: Op) -> bool:
    """A marker counts, so that it is named as the wall that it is."""
    return (is_pure(op) or op.is_marker) and op.is_static


def _producers(op: Op) -> Iterable[Op]:
    return filter(None, (value.producer for value in op.values_read))


def _source(value: Value) -> Value:
    """The value that this one is a copy of, perhaps in another type, padded or sliced."""
    return source_of(value, lambda op: op.short_name in _COPYING or op.is_marker)


def _is_exponential(value: Value) -> bool:
    op = _source(value).producer
    return op is not None and op.short_name in ("exponential", "exp2")


def _is_logged(total: Value) -> bool:
    uses = uses_after(total, lambda op: op.short_name in _BEFORE_A_LOGARITHM or op.is_marker)
    return any(use.op.short_name in ("log", "log_plus_one", "log2") for use in uses)
