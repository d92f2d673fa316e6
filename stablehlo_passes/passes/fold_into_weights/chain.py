"""The per-channel arithmetic that follows a product, and what it amounts to."""

import math
from dataclasses import dataclass

from stablehlo_passes.ir import Builder, Op, TensorType, Value
from stablehlo_passes.ir.ops import Dims
from stablehlo_passes.ir.types import DType, holds
from stablehlo_passes.passes.fold_into_weights.channels import (
    Channels,
    PerChannel,
    channels_after,
    per_channel,
)

BATCH_NORM = "batch_norm_inference"
_SCALING = ("multiply", "divide", "negate", BATCH_NORM)
_FOR_INFINITY = 2.0**56
"""So large that no later shift changes a result's sign, and small enough that its square fits."""


@dataclass(frozen=True)
class Link:
    """One op of a chain: arithmetic, a convert or a shape op."""

    op: Op
    position: int
    """The operand through which the chain runs."""
    channels: Channels
    """The channels of the op's result."""
    coefficients: tuple[PerChannel, ...] = ()

    @property
    def is_arithmetic(self) -> bool:
        return bool(self.coefficients) or self.op.short_name == "negate"

    @property
    def scales(self) -> bool:
        return self.op.short_name in _SCALING or self.is_subtrahend

    @property
    def scales_channels(self) -> bool:
        """Whether it scales by more than one number."""
        return self.op.short_name in _SCALING and any(c.parts for c in self.coefficients)

    @property
    def is_subtrahend(self) -> bool:
        return self.op.short_name == "subtract" and self.position == 1


def chain_after(product: Value, channels: Channels) -> list[Link]:
    """Ends at the last arithmetic, or at the convert that takes it back to the product's type."""
    links: list[Link] = []
    value, block = product, product.block
    while (user := value.sole_user) and user.block == block and not user.wall:
        link = link_through(user, value, channels)
        # The chain ends at a convert to a type narrower than the product's: the model asks for that
        # rounding.
        if link is None or not holds(user.result.dtype, product.dtype):
            break
        links.append(link)
        value, channels = user.result, link.channels
    end = max((n + 1 for n, link in enumerate(links) if link.is_arithmetic), default=0)
    if end:
        dtypes = [link.op.result.dtype for link in links[end - 1 :]]
        end += dtypes.index(product.dtype) if product.dtype in dtypes else 0
    return links[:end]


def link_through(op: Op, value: Value, channels: Channels) -> Link | None:
    """The op as a link, if it can be one. A wall counts, so a remark can say what it hides."""
    if not op.is_static:
        return None
    operands = op.operands
    position = operands.index(value)
    found: list[PerChannel | None]
    match op.short_name, position:
        case "convert" | "negate", _:
            found = []
        case ("add" | "subtract" | "multiply", _) | ("divide", 0):
            found = [per_channel(operands[1 - position], channels)]
        case name, 0 if name == BATCH_NORM:
            part = channels.get(op.attribute("feature_index"))
            found = [per_channel(x, {0: part} if part else {}) for x in operands[1:]]
        case _:
            moved = channels_after(op, channels)
            return None if moved is None else Link(op, 0, moved)
    coefficients = tuple(filter(None, found))
    return Link(op, position, channels, coefficients) if len(coefficients) == len(found) else None


@dataclass
class Affine:
    """Builds the scale and the shift in `x * scale + shift`. None is one, or zero."""

    builder: Builder
    channel_shape: Dims
    dtype: DType
    replaces_infinity: bool = False
    """Whether a large factor stands in for an infinite one. `is_infinite` marks its channel."""
    is_infinite: Value | None = None
    scale: Value | None = None
    shift: Value | None = None

    def append(self, link: Link) -> None:
        builder = self.builder
        values = [c.build(builder, self.channel_shape, self.dtype) for c in link.coefficients]
        if link.op.short_name == BATCH_NORM:
            gamma, beta, mean, variance = values
            variance = builder.elementwise("add", variance, link.op.attribute("epsilon"))
            self._add("subtract", mean)
            self._multiply("multiply", gamma)
            self._multiply("divide", builder.elementwise("sqrt", variance))
            self._add("add", beta)
        elif link.op.short_name in ("multiply", "divide"):
            self._multiply(link.op.short_name, *values)
        elif link.scales:
            self._multiply("multiply", self._full(-1))
            if link.is_subtrahend:
                self._add("add", *values)
        elif link.is_arithmetic:
            self._add(link.op.short_name, *values)

    def _multiply(self, name: str, factor: Value) -> None:
        if self.replaces_infinity:
            factor = self._finite(name, factor)
        if self.scale is None and name == "multiply":
            self.scale = factor
        else:
            self.scale = self.builder.elementwise(name, self.scale or self._full(1), factor)
        if self.shift is not None:
            self.shift = self.builder.elementwise(name, self.shift, factor)

    def _finite(self, name: str, factor: Value) -> Value:
        b, divides = self.builder, name == "divide"
        effect = b.elementwise("divide", self._full(1), factor) if divides else factor
        found = b.compare("EQ", b.elementwise("abs", effect), math.inf)
        earlier = self.is_infinite
        self.is_infinite = b.elementwise("or", earlier, found) if earlier else found
        return b.select(
            found, b.elementwise(name, b.elementwise("sign", effect), _FOR_INFINITY), factor
        )

    def _add(self, name: str, term: Value) -> None:
        if self.shift is not None:
            self.shift = self.builder.elementwise(name, self.shift, term)
        else:
            self.shift = term if name == "add" else self.builder.elementwise("negate", term)

    def _full(self, number: float) -> Value:
        return self.builder.full(TensorType(self.channel_shape, self.dtype), number)
