"""A recognizer that says only where to look, what the formula is, and what to emit."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from stablehlo_passes.analysis.axes import Labelled, Layout, flatten
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.builder import BodyBuilder
from stablehlo_passes.ir.effects import OWN_PREFIX
from stablehlo_passes.ir.ordering import early_users
from stablehlo_passes.ir.types import DType
from stablehlo_passes.recognition.formulas.formula import Formula
from stablehlo_passes.recognition.formulas.matching import GuessT, Match, Matcher, Output
from stablehlo_passes.recognition.formulas.rules import RULES
from stablehlo_passes.recognition.placement import Placement
from stablehlo_passes.recognition.recognizer import NearMiss, Recognizer, Search
from stablehlo_passes.recognition.replacement import Replacement
from stablehlo_passes.recognition.terms import Rules

_MAX_OUTPUTS = 6
_ESCAPED = 100
"""The progress of a guess that fails only at the last step."""


class FormulaRecognizer(Recognizer[GuessT, Match[GuessT]]):
    """Finds a formula of one tensor and a few parameters, with its gradient, in any spelling.

    A subclass defines `anchors`, `guesses`, `formula`, `forward` and `backward`.
    """

    reads_constants_through_walls = True
    rules: ClassVar[Rules] = RULES
    """To understand more ops, set this to `FormulaRecognizer.rules.extended()` and add to that."""
    runs_per_shard: ClassVar[bool] = True
    """If not, the new ops take whole tensors, and XLA partitions their decompositions."""

    @abstractmethod
    def formula(self, guess: GuessT) -> Formula: ...

    @abstractmethod
    def forward(self, b: Builder, guess: GuessT, *operands: Value) -> Sequence[Value]:
        """From x and the parameters, build the output and the statistics.

        x and the output have the same type. All else has a dimension for each of its axes, and is
        f32, or f64 if the module computes in that.
        """

    @abstractmethod
    def backward(self, b: Builder, guess: GuessT, *operands: Value) -> Sequence[Value]:
        """From x, the parameters, the statistics and dy, build dx and each parameter's gradient."""

    def composite(
        self,
        b: Builder,
        name: str,
        operands: Sequence[Value],
        decomposition: BodyBuilder,
        **attributes: Any,
    ) -> Sequence[Value]:
        """Build `stablehlo_passes.<name>`, which passes take to be pure and never raise again."""
        return b.composite(OWN_PREFIX + name, 1, operands, attributes, decomposition)

    # A subclass may refine these.

    def outputs(self, matcher: Matcher[GuessT]) -> list[Output]:
        """The values to try as y. This is the place to explain why there are none."""
        return matcher.outputs()

    def known_gradients(self, guess: GuessT, dy: Value) -> Mapping[Value, str]:
        """The results of earlier rewrites that are the gradient of the parameter of that name."""
        return {}

    def escape_reason(self, guess: GuessT) -> str:
        return "its intermediate values are used by something that is not its gradient"

    def describe(self, match: Match[GuessT]) -> list[str]:
        what = self.name.removeprefix("raise-")
        return [f"raised {what}", *[f"raised the gradient of {what}"] * bool(match.gradients)]

    # The engine's part.

    def match(self, guess: GuessT, search: Search) -> Match[GuessT] | None:
        if not guess.input.type.size:
            return None
        matcher = Matcher(guess, self.formula(guess), self.rules, search.constants)
        outputs = self.outputs(matcher)
        for output in outputs[:_MAX_OUTPUTS]:
            for dy in [None, *matcher.cotangents]:
                known = self.known_gradients(guess, dy) if dy else {}
                if found := matcher.match(output, dy, known):
                    if self.runs_per_shard:
                        found.placement = _placement(found, search)
                    return found
        if outputs:
            raise NearMiss(self.escape_reason(guess), _ESCAPED)
        return None

    def emit(self, match: Match[GuessT], replacement: Replacement) -> Sequence[str]:
        saved = self._emit_forward(match, replacement)
        if match.gradients:
            self._emit_backward(match, replacement, saved)
        return self.describe(match)

    def _emit_forward(self, match: Match[GuessT], replacement: Replacement) -> list[Labelled]:
        """Gives x, the parameters and the statistics."""
        b, guess, formula = replacement.b, match.guess, match.formula
        last = replacement.insert_before_first([_producer(match.y)])
        replacement.postpone(_early_users_of_statistics(match, last), last)
        operands = [b.convert(guess.tensor, match.y.dtype)]
        for symbol, parameter in formula.parameter_symbols.items():
            operands.append(match.bindings[symbol].build(b, spread(parameter.axes), match.dtype))
        types = [(guess.layout, match.y.dtype)]
        types += [(spread(guess.kept), match.dtype)] * len(formula.statistics)
        y, *statistics = _run(self.forward, match, b, operands, types)
        replacement.deliver(Labelled(match.y, guess.layout), y)
        by_name = dict(zip(formula.statistics, statistics, strict=True))
        for wanted, name, coefficient in match.statistics:
            replacement.deliver(wanted, by_name[name], coefficient)
        return operands + statistics

    def _emit_backward(
        self, match: Match[GuessT], replacement: Replacement, saved: Sequence[Labelled]
    ) -> None:
        b, layout = replacement.b, match.guess.layout
        # The first gradient is made from dy, and so comes after it.
        first = replacement.insert_before_first(map(_producer, match.gradients))
        if not _producer(match.y).precedes(first):
            raise Declined("a part of its gradient is needed before its result")
        assert match.dy is not None
        dy = b.convert(Labelled(match.dy, layout), match.y.dtype)
        parameters = match.formula.parameter_symbols.values()
        types = [(layout, match.y.dtype), *((spread(p.axes), match.dtype) for p in parameters)]
        dx, *others = _run(self.backward, match, b, [*saved, dy], types)
        by_name = {parameter.name: x for parameter, x in zip(parameters, others, strict=True)}
        for wanted, name, coefficient in match.parameter_gradients:
            replacement.deliver(wanted, by_name[name], coefficient)
        for value, addends in match.cotangents.items():
            b.plain.insert_before(_producer(value))
            total = b.convert(dx, value.dtype)
            for addend in addends:
                total = b.add(total, addend.build(b, layout, value.dtype))
            replacement.deliver(Labelled(value, layout), total)


def _run(
    build: Callable[..., Sequence[Value]],
    match: Match[GuessT],
    b: LabelledBuilder,
    operands: Sequence[Labelled],
    types: Sequence[tuple[Layout, DType]],
) -> Sequence[Labelled]:
    """Call `forward` or `backward` on each device's shards, or on the whole tensors."""

    def body(local: LabelledBuilder, shards: Mapping[Labelled, Labelled]) -> list[Labelled]:
        values = [local.arrange(shards[x], x.layout) for x in operands]
        results = build(local.plain, match.guess, *values)
        expected = [local.tensor_type(*each) for each in types]
        if (found := [result.type for result in results]) != expected:
            raise TypeError(f"{build.__qualname__} must give {expected}, not {found}")
        return [Labelled(x, layout) for x, (layout, _) in zip(results, types, strict=True)]

    results = [(flatten(layout), dtype) for layout, dtype in types]
    return match.placement.per_shard(b.plain, list(dict.fromkeys(operands)), results, body)


def _placement(match: Match[GuessT], search: Search) -> Placement:
    y = Labelled(match.y, match.guess.layout)
    placement = Placement.like(y, search.shardings, "its dimensions")
    if placement.splits(match.guess.over):
        raise Declined("a dimension that it reduces is sharded")
    return placement


def _early_users_of_statistics(match: Match[GuessT], last: Op) -> list[Op]:
    """The new op stands where y is complete, so these must move down behind it."""
    statistics = [each.tensor.value for each in match.statistics]
    operands = [multiple.tensor.value for multiple in match.bindings.values() if multiple.tensor]
    early = early_users(statistics, last, operands, match.dead)
    if early is None:
        names = " or ".join(each.name for each in match.formula.parameter_symbols.values())
        culprits = f"its {names}, or an op with an effect," if names else "an op with an effect"
        raise Declined(f"{culprits} needs its statistics first")
    return early


def _producer(value: Value) -> Op:
    assert value.producer is not None
    return value.producer
