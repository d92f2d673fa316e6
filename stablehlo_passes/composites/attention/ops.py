"""Writes an `Attention` as a composite, and reads it back. See docs/internals/cudnn-calls.md."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stablehlo_passes.analysis.axes import Labelled, Layout, flatten, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.composites.attention import doubts
from stablehlo_passes.composites.attention.description import (
    Attention,
    EmptyRows,
    Form,
    Gradients,
    Options,
    Outputs,
    Residuals,
    operand_layouts,
)
from stablehlo_passes.composites.attention.formula import Formula
from stablehlo_passes.composites.attention.roles import Roles, Sizes, labelled, smallest
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Module, Value
from stablehlo_passes.ir.effects import OWN_PREFIX
from stablehlo_passes.ir.ops import Composite
from stablehlo_passes.ir.types import BOOL, F32, DType

FORWARD = f"{OWN_PREFIX}attention"
BACKWARD = f"{OWN_PREFIX}attention_backward"
VERSION = 3

_REQUIRED = ("q", "k", "v")


def composites_in(module: Module) -> list[Composite]:
    return [op for op in module.find(Composite) if op.composite_name in (FORWARD, BACKWARD)]


def forward(
    b: LabelledBuilder, attention: Attention, is_training: bool, with_lse: bool
) -> tuple[Labelled, Labelled | None, Labelled | None]:
    """Gives `out`, `lse` and `doubt`. If that is true, the others won't do.

    Training always has `lse`. Inference can have it only beside a bias.
    """
    has_doubt = doubts.can_be_doubted(attention, is_backward=False)
    instance = Instance(attention, None, with_lse or is_training, is_training, has_doubt)
    results, doubt = _emit(b, instance)
    return results["out"], results.get("lse"), doubt


def backward(
    b: LabelledBuilder, attention: Attention, residuals: Residuals, with_d_bias: bool
) -> tuple[Gradients, Labelled | None]:
    """With the doubt, which is also true if the forward op's was."""
    has_doubt = doubts.can_be_doubted(attention, is_backward=True)
    results, doubt = _emit(b, Instance(attention, residuals, with_d_bias, True, has_doubt))
    return Gradients(**results), doubt


@dataclass(frozen=True)
class Instance:
    """One composite op."""

    attention: Attention
    residuals: Residuals | None
    """Those of a backward op."""
    has_optional_result: bool
    """`lse` of a forward op, or the bias's gradient of a backward op."""
    is_training: bool
    has_doubt: bool
    """Whether it has a last result that says if the others won't do."""

    @staticmethod
    def read(op: Composite) -> "Instance":
        if op.version > VERSION:
            raise Declined(f"version {op.version} of {op.composite_name} is from a later release")
        is_backward = op.composite_name == BACKWARD
        try:
            attention, residuals = _read(op.operands, op.options, is_backward)
        except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            raise Declined(f"this {op.composite_name} is malformed: {error}") from None
        always = 3 + bool(attention.sink) if is_backward else 1
        has_doubt = bool(op.results) and op.results[-1].dtype == BOOL
        has_optional_result = len(op.results) - has_doubt > always
        # Before version 3, only training had `lse`.
        is_training = is_backward or bool(op.options.get("is_training", has_optional_result))
        return Instance(attention, residuals, has_optional_result, is_training, has_doubt)

    @property
    def form(self) -> Form:
        a = self.attention
        return Form(
            a.roles.sizes,
            a.dtype,
            a.options,
            is_training=self.is_training,
            has_bias=bool(a.bias),
            has_bias_gradient=bool(self.residuals) and self.has_optional_result,
            has_sink=bool(a.sink),
            dropout_size=a.keep.value.type.size if a.keep else 0,
        )

    @property
    def result_types(self) -> dict[str, tuple[Layout, DType]]:
        """By name and in order, without the doubt."""
        a, roles = self.attention, self.attention.roles
        if not self.residuals:
            lse = {"lse": (roles.rows, F32)} if self.has_optional_result else {}
            return {"out": (roles.out, a.dtype), **lse}
        types = {"q": (roles.q, a.dtype), "k": (roles.k, a.dtype), "v": (roles.v, a.dtype)}
        if self.has_optional_result and a.bias:
            types["bias"] = smallest(roles.scores, a.bias.axes), a.bias.value.dtype
        return types | ({"sink": (roles.rows, F32)} if a.sink else {})

    def results(self, b: LabelledBuilder, found: Outputs | Gradients) -> list[Value]:
        """In the op's layouts and types, without the doubt."""
        results = []
        for name, (layout, dtype) in self.result_types.items():
            x = getattr(found, name)
            if name == "bias":
                x = b.reduce("add", b.convert(x, F32), without(x.axes, flatten(layout)))
            results.append(b.arrange(b.convert(x, dtype), layout))
        return results

    def results_with_doubt(self, b: LabelledBuilder, found: Outputs | Gradients) -> list[Value]:
        """All the op's results, for a back end that adds no doubt of its own."""
        a, results, tests = self.attention, self.results(b, found), []
        if a.bias and isinstance(found, Outputs):
            tests.append(doubts.hidden_key_got_through(b, found.lse))
        if a.bias and isinstance(found, Gradients) and self.residuals:
            tests.append(doubts.gradient_got_through(b, a, found.q))
            tests.append(doubts.hidden_key_got_through(b, self.residuals.lse))
        return [*results, b.either(*tests).value] if self.has_doubt else results


def _emit(b: LabelledBuilder, instance: Instance) -> tuple[dict[str, Labelled], Labelled | None]:
    """Gives the results by name, and the doubt apart."""
    attention, residuals, roles = instance.attention, instance.residuals, instance.attention.roles
    operands = {
        name: b.arrange(x, layout if name in _REQUIRED else smallest(layout, x.axes))
        for name, layout in operand_layouts(roles).items()
        if (x := getattr(attention, name))
    }
    attributes = dataclasses.asdict(attention.options) | {
        "optional_operands": [name for name in operands if name not in _REQUIRED],
        "is_training": instance.is_training,
    }
    saved = map(b.arrange, residuals or (), _residual_layouts(roles))

    def decomposition(*values: Value) -> Sequence[Value]:
        own, own_residuals = _read(values, attributes, bool(residuals))
        inner = dataclasses.replace(instance, attention=own, residuals=own_residuals)
        return _decomposition(LabelledBuilder(b.plain), inner)

    name, values = BACKWARD if residuals else FORWARD, [*operands.values(), *saved]
    results = list(b.plain.composite(name, VERSION, values, attributes, decomposition))
    doubt = Labelled(results.pop(), ()) if instance.has_doubt else None
    pairs = zip(instance.result_types.items(), results, strict=True)
    return {name: Labelled(x, layout) for (name, (layout, _)), x in pairs}, doubt


def _decomposition(b: LabelledBuilder, instance: Instance) -> list[Value]:
    formula, residuals = Formula(b, instance.attention), instance.residuals
    found = formula.backward(residuals) if residuals else formula.forward()
    return instance.results_with_doubt(b, found)


def _read(
    values: Sequence[Value], attributes: Mapping[str, Any], is_backward: bool
) -> tuple[Attention, Residuals | None]:
    """Version 1 lists no operands: its only optional one is the bias."""
    roles, attributes = Roles.of(Sizes.of(values[0], values[2])), dict(attributes)
    values, saved = (values[:-3], values[-3:]) if is_backward else (values, ())
    names = [*_REQUIRED, *attributes.pop("optional_operands", ["bias"] * (len(values) > 3))]
    attributes.pop("is_training", None)
    attributes["empty_rows"] = EmptyRows(attributes.get("empty_rows", EmptyRows.ZERO))
    layouts = operand_layouts(roles)
    operands = {name: labelled(x, layouts[name]) for name, x in zip(names, values, strict=True)}
    residuals = Residuals(*map(Labelled, saved, _residual_layouts(roles))) if saved else None
    return Attention(roles, Options(**attributes), **operands), residuals


def _residual_layouts(roles: Roles) -> tuple[Layout, ...]:
    return roles.out, roles.rows, roles.out
