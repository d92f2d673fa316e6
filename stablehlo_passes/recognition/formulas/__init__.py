"""What the author of a `FormulaRecognizer` needs. The names in `__all__` are public."""

from stablehlo_passes.ir.sharding import unconstrained
from stablehlo_passes.recognition.formulas.formula import Formula, Guess, parameter
from stablehlo_passes.recognition.functions import Function, exp, rsqrt, sqrt, tanh
from stablehlo_passes.recognition.neighborhood import reductions_before, without_constant
from stablehlo_passes.recognition.polynomials import Polynomial
from stablehlo_passes.recognition.recognizer import Search

__all__ = [
    "Formula",
    "Function",
    "Guess",
    "Polynomial",
    "Search",
    "exp",
    "parameter",
    "reductions_before",
    "rsqrt",
    "sqrt",
    "tanh",
    "unconstrained",
    "without_constant",
]
