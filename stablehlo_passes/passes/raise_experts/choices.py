"""The ways in which a program says which few experts each token has chosen."""

import enum
from collections.abc import Collection
from dataclasses import dataclass

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, size_of, without
from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.labels import counts
from stablehlo_passes.analysis.lookups import lookup_of
from stablehlo_passes.analysis.tracking import Tracked, sources
from stablehlo_passes.ir import Op, Value, traits
from stablehlo_passes.ir.ops import Compare, Convert, Iota, Reduce, Slice
from stablehlo_passes.ir.types import BOOL, I32, DType, is_integer
from stablehlo_passes.ir.walks import ops_before, source_of

_VIEWS_AND_CONVERTS = traits.VIEWS | {"convert"}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


class Kind(enum.Enum):
    INDICES = enum.auto()
    NONZERO = enum.auto()
    FALSE = enum.auto()


@dataclass(frozen=True)
class Choice:
    """The experts that a tensor lists, or those at which it is not zero, or false."""

    x: Tracked
    kind: Kind
    count: int
    """How many of them a token has at most."""
    may_be_more: bool = False
    """If so, only a test on the device tells whether `count` holds."""
    tied_type: DType | None = None
    """If it is ties that can make them more, the type in which the scores are computed."""
    start: int = 0
    """The index that stands for the first expert."""

    def mask(self, b: LabelledBuilder, x: Labelled, numbers: Labelled) -> Labelled:
        """`x` is a device's share of the tensor, and `numbers` are those of its experts."""
        if self.kind is Kind.INDICES:
            # A gather reads the nearest expert for an index that is out of range.
            index = b.convert(b.clamped_index(x, size_of(numbers.axes) + self.start), I32)
            is_listed = b.compare("EQ", index, b.add(numbers, self.start))
            return b.reduce("or", is_listed, without(x.axes, self.x.axes))
        is_set = x if x.value.dtype == BOOL else b.compare("NE", x, 0)
        return is_set if self.kind is Kind.NONZERO else b.negation(is_set)


@dataclass(frozen=True)
class Choices:
    """Finds those of some experts, for each index of the `given` axes, such as the tokens."""

    experts: Axes
    given: Collection[Axis]
    constants: ConstantValues

    def of_comparison(self, x: Tracked) -> tuple[Choice, bool] | None:
        """With what the comparison gives for an expert that is not chosen."""
        op, operands = x.value.producer, sources(x)
        if not isinstance(op, Compare) or not operands:
            return None
        mirrored = _MIRRORED.get(op.direction, op.direction)
        for (varying, bound), direction in ((operands, op.direction), (operands[::-1], mirrored)):
            if not set(self.experts).isdisjoint((bound := before_moves(bound)).axes):
                continue
            if direction in ("EQ", "NE") and (start := self._first_number(varying)) is not None:
                return self._of_indices(bound, start), direction == "NE"
            if not self.is_mask(x):
                continue
            if choice := self._of_ranks(x, varying, bound, direction):
                return choice, False
            if found := _of_threshold(x, varying.value, bound.value, direction):
                return found
        return None

    def is_mask(self, x: Tracked) -> bool:
        """Whether it has one element for each expert and token, so that they can be counted."""
        is_whole = x.has(self.experts) and x.width == 1 and not x.has_window
        return is_whole and not without(x.axes, (*self.given, *self.experts))

    def of_lookup(self, op: Op, table: Tracked) -> Choice | None:
        """For a gather from the experts' dimension of a table, or a scatter into it."""
        lookup = lookup_of(op, self.constants, any_scatter=True)
        if lookup is None or table.has_window or self._dim(table) != lookup.dim:
            return None
        dims = {axes: dim for dim, axes in enumerate(lookup.index.layout)}
        places = (
            place._replace(dim=dims[axes])
            for place in table.places
            if (axes := lookup.table.layout[place.dim]) in dims
        )
        return self._of_indices(Tracked(lookup.index.value, frozenset(places)))

    def _of_indices(self, index: Tracked, start: int = 0) -> Choice:
        """Two spellings of the same indices must give one choice, or its experts count twice."""
        index = before_moves(index)
        if operands := _operands_of("clamp", index):  # `Choice.mask` clamps anyway.
            low, high = (self.constants.splat(operands[n].value) for n in (0, 2))
            if low == 0 and high is not None and high >= start + size_of(self.experts) - 1:
                index = before_moves(operands[1])
        if operands := _operands_of("select", index):  # JAX's `where(i < 0, i + n, i)`.
            test, _, plain = map(before_moves, operands)
            if _are_positions(plain.value) and self._is_negative(test, plain):
                index = plain
        index = index.only(self.given)
        return Choice(index, Kind.INDICES, index.width, start=start)

    def _is_negative(self, test: Tracked, index: Tracked) -> bool:
        op, operands = test.value.producer, _operands_of("compare", test)
        if not isinstance(op, Compare) or op.direction != "LT" or not operands:
            return False
        return before_moves(operands[0]) == index and self.constants.splat(op.operands[1]) == 0

    def _of_ranks(self, x: Tracked, ranks: Tracked, bound: Tracked, test: str) -> Choice | None:
        """For `argsort(argsort(-scores)) < k`, which has no ties."""
        ranks, k = before_moves(ranks), self.constants.splat(bound.value)
        sort, dim = ranks.value.producer, self._dim(ranks)
        if k is None or test not in ("LT", "LE") or not sort or sort.short_name != "sort":
            return None
        numbers = self._first_number(Tracked(sort.operands[ranks.value.index], ranks.places))
        is_permutation = numbers == 0 and sort.attribute("dimension") % ranks.value.rank == dim
        return (
            Choice(x, Kind.NONZERO, int(k) + (test == "LE")) if is_permutation and k >= 0 else None
        )

    def _first_number(self, x: Tracked) -> int | None:
        """If it counts along the experts from zero, its number at the start of their window."""
        dim = self._dim(x)
        array = self.constants.array(x.value) if is_integer(x.value.dtype) else None
        if dim is None or array is None or not counts(array, dim):
            return None
        return next(place.low for place in x.places if place.dim == dim)

    def _dim(self, x: Tracked) -> int | None:
        """The dimension that holds the experts in their order, and nothing else."""
        dim = next((place.dim for place in x.places if place.axis in self.experts), None)
        held = x.only([place.axis for place in x.places if place.dim == dim]).axes
        return dim if dim is not None and held == self.experts and x.rest[dim] == 1 else None


def before_moves(x: Tracked) -> Tracked:
    """Before views, and before conversions that keep every integer."""
    while (op := x.value.producer) and (
        op.short_name in traits.VIEWS or op.is_marker or _widens(op)
    ):
        if not (operands := sources(x, split=True)):
            break
        x = operands[0]
    return x


def _operands_of(name: str, x: Tracked) -> list[Tracked] | None:
    return sources(x) if x.value.producer and x.value.producer.short_name == name else None


def _widens(op: Op) -> bool:
    if not isinstance(op, Convert) or not op.is_static:
        return False
    old, new = op.operand.dtype, op.result.dtype
    return old.kind == new.kind == "i" and new.itemsize >= old.itemsize


def _are_positions(index: Value) -> bool:
    """Whether they come from `top_k` or `argsort`, and so are never negative."""
    index = source_of(index, traits.VIEWS | {"slice"})
    if (op := index.producer) is None:
        return False
    if op.short_name == "chlo.top_k":
        return index.index == 1
    if op.short_name != "sort":
        return False
    return isinstance(source_of(op.operands[index.index], traits.VIEWS).producer, Iota)


def _of_threshold(x: Tracked, scores: Value, bound: Value, test: str) -> tuple[Choice, bool] | None:
    """For `scores >= kth_largest`. A test on the device checks the count, so a guess will do."""
    passed = list(ops_before(bound, _leads_to_a_threshold))
    op = source_of(bound, _leads_to_a_threshold).producer
    is_maximum = isinstance(op, Reduce) and op.combiner == "maximum"
    if not op or not (is_maximum or op.short_name in ("chlo.top_k", "sort")):
        return None
    origin = source_of(scores, _VIEWS_AND_CONVERTS)
    if source_of(op.operand, _VIEWS_AND_CONVERTS) is not origin:
        return None
    count = 1 if is_maximum else op.result.shape[op.attribute("dimension", -1)]
    for cut in reversed([each for each in passed if isinstance(each, Slice)]):
        position = max(cut.starts)
        # An ascending sort has the largest at its end.
        count = (
            count - position if op.short_name == "sort" and 2 * position >= count else position + 1
        )
    count -= test in ("GT", "LE")
    types = [each.operand.dtype for each in ops_before(scores, _VIEWS_AND_CONVERTS)]
    narrowest = min([scores.dtype, *types], key=lambda dtype: dtype.itemsize)
    is_negated = test in ("LT", "LE", "NE")
    return Choice(x, Kind.FALSE if is_negated else Kind.NONZERO, count, True, narrowest), is_negated


def _leads_to_a_threshold(op: Op) -> bool:
    is_least = isinstance(op, Reduce) and op.combiner == "minimum"
    return is_least or op.short_name in _VIEWS_AND_CONVERTS | {"reverse", "slice"}
