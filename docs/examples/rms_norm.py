"""A recognizer for RMS norm and its gradient.

y = x / sqrt(mean(x²) + epsilon) * scale + offset
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stablehlo_passes.extend import Builder, FormulaRecognizer, Op, Value, formulas


@dataclass(frozen=True)
class Guess(formulas.Guess):
    epsilon: float


@dataclass(frozen=True)
class RaiseRmsNorm(FormulaRecognizer[Guess]):
    """Find RMS norm, with its gradient, and make one composite of each."""

    name = "raise-rms-norm"
    anchors = ("rsqrt", "sqrt", "power")

    def guesses(self, anchor: Op, search: formulas.Search) -> Iterator[Guess]:
        """x is what is squared and then summed. The engine discards a wrong guess."""
        mean_square, epsilon = formulas.without_constant(anchor.operand, search.constants)
        for total in formulas.reductions_before(mean_square):
            square = formulas.unconstrained(total.operand).producer
            if square and square.operands and square.operand.shape == total.operand.shape:
                yield Guess(anchor, square.operand, total.dims, epsilon)

    def formula(self, guess: Guess) -> formulas.Formula:
        scale = formulas.parameter("scale", guess.over)
        offset = formulas.parameter("offset", guess.over, optional=True)
        inverse = formulas.rsqrt((guess.x * guess.x).mean(guess.over) + guess.epsilon)
        return formulas.Formula(guess.x * inverse * scale + offset, [scale, offset])

    def forward(self, b: Builder, guess: Guess, *operands: Value) -> Sequence[Value]:
        def decomposition(x: Value, scale: Value, offset: Value) -> list[Value]:
            norm = Norm(b, guess, b.convert(x, scale.dtype))
            y = b.elementwise("multiply", norm.normalized, norm.for_each_row(scale))
            return [b.convert(b.elementwise("add", y, norm.for_each_row(offset)), x.dtype)]

        attributes = {"dims": guess.dims, "epsilon": guess.epsilon}
        return self.composite(b, "example.rms_norm", operands, decomposition, **attributes)

    def backward(self, b: Builder, guess: Guess, *operands: Value) -> Sequence[Value]:
        def decomposition(x: Value, scale: Value, offset: Value, dy: Value) -> list[Value]:
            norm, dy = Norm(b, guess, b.convert(x, scale.dtype)), b.convert(dy, scale.dtype)
            scaled = b.elementwise("multiply", dy, norm.for_each_row(scale))
            along_x = norm.row_mean(b.elementwise("multiply", scaled, norm.normalized))
            along_x = b.elementwise("multiply", along_x, norm.normalized)
            dx = b.elementwise("multiply", b.elementwise("subtract", scaled, along_x), norm.inverse)
            dscale = norm.sum_of_rows(b.elementwise("multiply", dy, norm.normalized))
            return [b.convert(dx, x.dtype), dscale, norm.sum_of_rows(dy)]

        attributes = {"dims": guess.dims, "epsilon": guess.epsilon}
        return self.composite(b, "example.rms_norm_grad", operands, decomposition, **attributes)


class Norm:
    """What both decompositions compute. On a mesh, x is one device's shard."""

    def __init__(self, b: Builder, guess: Guess, x: Value) -> None:
        self.b, self.shape = b, x.shape
        self.features = [dim for dim in sorted(guess.dims) if guess.input.shape[dim] > 1]
        self.rows = [dim for dim in range(x.rank) if dim not in self.features]
        mean_square = self.row_mean(b.elementwise("multiply", x, x))
        self.inverse = b.elementwise("rsqrt", b.elementwise("add", mean_square, guess.epsilon))
        self.normalized = b.elementwise("multiply", x, self.inverse)

    def row_mean(self, x: Value) -> Value:
        total = self.b.reduce("add", x, self.features)
        mean = self.b.elementwise("divide", total, x.type.size / total.type.size)
        return self.b.broadcast(mean, self.shape, self.rows)

    def for_each_row(self, weights: Value) -> Value:
        return self.b.broadcast(weights, self.shape, self.features)

    def sum_of_rows(self, x: Value) -> Value:
        return self.b.reduce("add", x, self.rows)
