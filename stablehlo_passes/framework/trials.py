"""How a lowering asks whether a form of call works on the GPU that will run it.

A lowering describes the form as a `Sample`. `runtime/first_use/` does the trying.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Builder, Value
from stablehlo_passes.ir.types import Array, DType


class Poisoned(NamedTuple):
    """A sample's arguments with one NaN or infinity, and a name such as `nan in q`."""

    name: str
    arguments: list[Array]
    witness: int = 0
    """The result that must then not be finite for the calls, if it is not for the expansion."""


class Sample(Hashable, Protocol):
    """A small program with one form of call. Its `str` names that form for the user."""

    @property
    def dtype(self) -> DType:
        """The type to which the kernel rounds."""

    def obstacles(self, target: Target) -> list[str]:
        """Why no lowering would emit this form for the target."""

    def arguments(self) -> list[Array]:
        """Always the same ones."""

    def poisoned(self) -> Iterable[Poisoned]:
        """The faults in its arguments that programs rely on the calls to show."""

    def emit(self, builder: Builder, target: Target, *arguments: Value) -> Sequence[Value]:
        """Builds the calls, and gives the results to compare."""
