"""What a back end offers for one kind of composite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

from stablehlo_passes.analysis.shardings import Shardings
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

    pass_name: ClassVar[str]
    """The pass that applies it."""
    expansions: ClassVar[Mapping[str, Expansion]] = {}
    """By the target of each custom call that it emits. A CPU runs these instead."""
    samples: ClassVar[Sequence[Sample]] = ()
    """A small program for each kind of call, for `doctor` to try."""

    def __init__(self, context: PassContext) -> None:
        self.context, self.shardings = context, Shardings(context.module)

    @classmethod
    @abstractmethod
    def obstacles(cls, form: FormT, target: Target) -> Iterable[str]:
        """Each reason why it does not support the form on that target."""

    @classmethod
    def obstacles_to_a_gain(cls, form: FormT, target: Target) -> Iterable[str]:
        """Those, and each reason why it would be no faster than XLA's own code."""
        return cls.obstacles(form, target)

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
