"""What a back end offers for one kind of composite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import PassContext
from stablehlo_passes.framework.target import Target
from stablehlo_passes.framework.trials import Sample
from stablehlo_passes.ir import Builder, Op, Value
from stablehlo_passes.ir.ops import CustomCall

FormT = TypeVar("FormT")

Expansion = Callable[[CustomCall, Builder], Sequence[Value]]
"""Builds portable StableHLO that does what a call does."""


class Lowering(ABC, Generic[FormT]):
    """One way to run a composite. An instance is one run over a module.

    A form describes a composite without its values, so that a recognizer can ask before it emits.
    """

    by_kind: ClassVar[dict[str, list[type["Lowering[Any]"]]]] = {}
    """Through this a recognizer asks the back ends, without knowing any. The first is preferred."""
    pass_name: ClassVar[str]
    """The pass that applies it."""
    expansions: ClassVar[Mapping[str, Expansion]] = {}
    """By the target of each custom call that it emits. A CPU runs these instead."""
    samples: ClassVar[Sequence[Sample]] = ()
    """A small program for each kind of call, for `doctor` to try."""
    keeps_f32: ClassVar[bool] = False
    """Whether its matmuls keep all the digits of f32 operands, where a GPU's keep those of TF32."""
    keeps_extremes: ClassVar[bool] = False
    """Whether values at the edge of overflow must keep their results too, at a cost in time."""

    def __init_subclass__(cls, kind: str, **others: Any) -> None:
        super().__init_subclass__(**others)
        Lowering.by_kind.setdefault(kind, []).append(cls)

    def __init__(self, context: PassContext) -> None:
        self.context, self.shardings = context, context.shardings

    @classmethod
    def is_for(cls, target: Target) -> bool:
        """Whether a named pipeline may use it there. Its pass still runs for any target."""
        return True

    @classmethod
    @abstractmethod
    def obstacles(cls, form: FormT, target: Target) -> Iterable[str]:
        """Each reason why it does not support the form on that target."""

    @classmethod
    def require_gain(cls, form: FormT, values: Mapping[Value, Value], context: PassContext) -> None:
        """Declines unless what a recognizer has built for those values pays, once it is lowered."""
        context.require_gain(values)

    @abstractmethod
    def composites(self) -> Sequence[Op]:
        """The module's ops of this kind, in order."""

    @abstractmethod
    def emit(self, op: Op) -> None:
        """Replace one of those and report that, or raise `Declined`."""

    def run(self) -> None:
        for op in self.composites():
            if not op.is_erased:
                with self.context.attempt(op):
                    self.emit(op)
        self.context.rewriter.erase_unused_functions()

    def require_local(self, op: Op) -> None:
        """Declines unless each device can compute its own part of the op."""
        op.require_no_wall()
        if self.shardings.automatic_axes(op):
            raise Declined("XLA would gather the shards: the op is not manually sharded")


def lowerings_for(kind: str, target: Target) -> list[type[Lowering[Any]]]:
    return [lowering for lowering in Lowering.by_kind.get(kind, ()) if lowering.is_for(target)]


def lowering_for(kind: str, form: object, target: Target) -> type[Lowering[Any]]:
    """The first that supports the form. Declines with the obstacles of all, if none does."""
    obstacles: list[str] = []
    for lowering in lowerings_for(kind, target):
        if not (found := list(lowering.obstacles(form, target))):
            return lowering
        obstacles += found
    raise Declined(*obstacles)
