"""What a back end can do in bf16."""

from dataclasses import dataclass

from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import traits


@dataclass(frozen=True)
class Bf16Support:
    """Sets of op names, without `stablehlo.`."""

    operands: frozenset[str]
    """The ops that take bf16 operands."""
    results: frozenset[str]
    """The ops that give a bf16 result. For a product, this promises a sum in f32."""
    mixed: frozenset[str]
    """The ops whose operands and result may differ in precision."""


def _support(arithmetic: str) -> Bf16Support:
    names = traits.MOVING.union(arithmetic.split())
    # StableHLO doesn't say how a product with a bf16 result accumulates, so products keep f32.
    products = frozenset({"convolution", "dot_general"})
    return Bf16Support(products | names, names, products)


_ARITHMETIC = "abs add clamp compare maximum minimum multiply negate subtract"

CUDA = _support(_ARITHMETIC)
CPU = _support(f"{_ARITHMETIC} ceil divide floor sign sqrt")
_CUDA_BEFORE_AMPERE = Bf16Support(traits.MOVING, traits.MOVING, frozenset())


def support_of(target: Target) -> Bf16Support:
    if not target.is_cuda:
        return CPU
    return CUDA if target.capability >= 80 else _CUDA_BEFORE_AMPERE
