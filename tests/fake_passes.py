"""Passes that exist to test the machinery around passes."""

from dataclasses import dataclass
from typing import ClassVar

from stablehlo_passes.errors import Declined
from stablehlo_passes.framework.passes import OpPass, Pass, option
from stablehlo_passes.io import writing
from stablehlo_passes.ir.ops import Elementwise


@dataclass(frozen=True)
class SineToCosine(OpPass):
    """A wrong rewrite, which declines a tangent."""

    name, exact, root = "sine-to-cosine", True, Elementwise

    def rewrite(self, op, context):
        if op.short_name == "tan":
            raise Declined("a tangent is no sine")
        if op.short_name != "sine":
            return None
        context.rewriter.replace(op, context.rewriter.elementwise("cosine", op.operand))
        return "swapped a sine"


@dataclass(frozen=True)
class Record(Pass):
    """Keeps the text of each module that it sees."""

    name, exact, lowers = "record", True, "sine-to-cosine"
    recorded: ClassVar[list[str]] = []

    flag: bool = option(False, "a boolean")
    size: int = option(8, "an integer", minimum=1)
    ratio: float = option(1.5, "a number")

    def run(self, context):
        self.recorded.append(writing.to_text(context.module))
        context.rewritten("recorded the module")


@dataclass(frozen=True)
class Crash(Pass):
    """Fails."""

    name, exact = "crash", True

    def run(self, context):
        raise KeyError("a bug")
