"""Find batch norm in plain arithmetic, with its gradient, and make one op of each.

    y = (x - mean) / sqrt(variance + epsilon) * scale + offset

A square root is the anchor. What is computed from it, from x and from dy is brought to a normal
form, and compared with this formula and its gradients, so the spelling does not matter.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stablehlo_passes.composites.batch_norm import BatchNorm, Phase, emit_batch_norm
from stablehlo_passes.framework.passes import Gain, Tuning, option
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.passes.raise_batch_norm.guesses import BatchNormGuess, guesses_at
from stablehlo_passes.recognition.formulas import Formula, Polynomial, Search, parameter, rsqrt
from stablehlo_passes.recognition.formulas.matching import Match, Matcher, Output
from stablehlo_passes.recognition.formulas.recognizer import FormulaRecognizer
from stablehlo_passes.recognition.recognizer import NearMiss


@dataclass(frozen=True)
class RaiseBatchNorm(FormulaRecognizer[BatchNormGuess]):
    """Find batch norm in plain arithmetic, with its gradient, and make one op of each."""

    name = "raise-batch-norm"
    gain = Gain("")
    anchors = ("rsqrt", "sqrt", "power")
    kind = "batch_norm"
    tuned_by = Tuning(if_absent={"inference": False})
    # The batch is what is sharded, and what is reduced. XLA adds the shards' sums up.
    runs_per_shard = False

    inference: bool = option(True, "also raise batch norm with given statistics")

    def guesses(self, anchor: Op, search: Search) -> Iterable[BatchNormGuess]:
        found = guesses_at(anchor, search.constants)
        return (guess for guess in found if guess.is_training or self.inference)

    def formula(self, guess: BatchNormGuess) -> Formula:
        if not guess.is_training:
            return _in_inference(guess)
        centered = guess.x - guess.x.mean(guess.over)
        return _in_training(guess, (centered * centered).mean(guess.over))

    def outputs(self, matcher: Matcher[BatchNormGuess]) -> list[Output]:
        guess, outputs = matcher.guess, matcher.outputs()
        if not guess.is_training:
            return outputs
        if guess.variance not in matcher.forward:
            variance, is_right = None, False
        else:
            variance = matcher.forward[guess.variance]
            is_right = variance.equals(matcher.formula.statistics["variance"])
        if variance and not variance.axes.issuperset(guess.kept):
            return []
        # Layer norm of a matrix is batch norm with the features first. Its weights tell them apart.
        if guess.kept == guess.axes[:1]:
            if variance and not is_right:
                outputs = matcher.with_formula(_in_training(guess, variance)).outputs()
            if not (outputs := list(filter(_has_weights, outputs))):
                return []
        if not is_right:
            raise NearMiss("it does not normalize with the biased variance of the whole batch", 0)
        if not outputs:
            raise NearMiss("nothing is (x - mean) / sqrt(variance + epsilon) * scale + offset", 1)
        return outputs

    def known_gradients(self, guess: BatchNormGuess, dy: Value) -> Mapping[Value, str]:
        """Two norms that are added have one dy, and the one raised first has summed it."""
        return {
            norm.op.results[2]: "offset"
            for norm in map(BatchNorm.of, dy.users)
            if norm and norm.phase == "grad" and norm.op.operands[4] is dy
            if norm.feature_index == guess.feature_index
        }

    def escape_reason(self, guess: BatchNormGuess) -> str:
        if guess.is_training:
            return super().escape_reason(guess)
        return "its statistics are given, and a gradient or something else uses its intermediates"

    def forward(self, b: Builder, guess: BatchNormGuess, *operands: Value) -> Sequence[Value]:
        return emit_batch_norm(b, _phase(guess), operands, guess.epsilon, guess.feature_index)

    def backward(self, b: Builder, guess: BatchNormGuess, *operands: Value) -> Sequence[Value]:
        x, scale, _offset, *rest = operands
        return emit_batch_norm(b, "grad", [x, scale, *rest], guess.epsilon, guess.feature_index)

    def describe(self, match: Match[BatchNormGuess]) -> list[str]:
        phases = [_phase(match.guess), *["grad"] * bool(match.gradients)]
        return [f"raised batch-norm {phase}" for phase in phases]


def _in_training(guess: BatchNormGuess, variance: Polynomial) -> Formula:
    scale, offset = _weights(guess)
    mean = guess.x.mean(guess.over)
    return Formula(
        (guess.x - mean) * rsqrt(variance + guess.epsilon) * scale + offset,
        [scale, offset],
        statistics={"mean": mean, "variance": variance},
        is_intermediate=lambda term: term.ratio_to(guess.x - mean) is not None,
    )


def _in_inference(guess: BatchNormGuess) -> Formula:
    scale, offset = _weights(guess)
    mean = parameter("mean", guess.kept)
    variance = parameter("variance", guess.kept, value=guess.variance)
    inverse = rsqrt(variance + guess.epsilon)
    return Formula(
        (guess.x - mean) * inverse * scale + offset,
        [scale, offset, mean, variance],
        has_gradient=False,
        known={guess.anchor.result: inverse if guess.is_inverse else 1 / inverse},
        is_intermediate=lambda term: guess.x.symbols <= term.symbols and len(term.terms) > 1,
    )


def _weights(guess: BatchNormGuess) -> tuple[Polynomial, Polynomial]:
    return parameter("scale", guess.kept), parameter("offset", guess.kept, optional=True)


def _has_weights(output: Output) -> bool:
    return any(multiple.tensor and multiple.tensor.axes for multiple in output.bindings.values())


def _phase(guess: BatchNormGuess) -> Phase:
    return "training" if guess.is_training else "inference"
