"""What a pass is: a frozen dataclass whose fields are its options."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeGuard, TypeVar

from stablehlo_passes.analysis.dataflow import Dataflow
from stablehlo_passes.errors import Declined, PipelineError
from stablehlo_passes.framework.report import Entry, Report
from stablehlo_passes.framework.reporting.gains import Gain
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Module, Op, Rewriter, Source
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.locations import layer_at
from stablehlo_passes.ir.precision import Rounding

T = TypeVar("T")
OpT = TypeVar("OpT", bound=Op)


def option(default: T, description: str, *, minimum: float | None = None) -> T:
    """Declare an option. Its type, which is bool, int, float or str, is that of its default."""
    metadata = {"description": description, "minimum": minimum}
    return dataclasses.field(default=default, metadata=metadata)


class BudgetSpent(Exception):
    """Stops a pass between two rewrites."""


class PassContext:
    """What one run of one pass works with."""

    def __init__(
        self,
        module: Module,
        target: Target,
        report: Report,
        running: "Pass",
        budget: float = math.inf,
    ) -> None:
        self.module = module
        self.target = target
        self.rewriter = Rewriter(module)
        self._report = report
        self._pass = running
        self._budget = budget

    def rewritten(
        self,
        message: str,
        source: Source | None = None,
        count: int = 1,
        *,
        rounding: Rounding | None = None,
    ) -> None:
        """Without `rounding`, the rewrite may round no more coarsely than the ops it replaces."""
        if count:
            self._budget -= 1
            name, exact, lowers = self._pass.name, self._pass.exact, self._pass.lowers_precision
            entry = Entry(
                name, "rewritten", message, source, exact, count, rounding, lowers, layer_at(source)
            )
            self._report.entries.append(entry)

    def declined(self, reason: str, source: Source | None) -> None:
        entry = Entry(self._pass.name, "declined", reason, source, layer=layer_at(source))
        self._report.entries.append(entry)

    @contextmanager
    def attempt(self, op: Op) -> Iterator[None]:
        """Build before `op`. `Declined` takes back what was built, and becomes a remark at `op`."""
        if self._budget <= 0:
            raise BudgetSpent
        self.rewriter.insert_before(op)
        try:
            yield
        except Declined as declined:
            self.rewriter.roll_back()
            self.declined(str(declined), op.source)
        else:
            self.rewriter.commit()

    def each_supported(
        self, is_candidate: Callable[[Op], TypeGuard[OpT]], require: Callable[[OpT], None]
    ) -> Iterator[OpT]:
        """The candidates that `require` does not decline.

        All are judged before the first is given, since `Shardings` knows only the original values.
        """
        supported = []
        for op in filter(is_candidate, ops_outside_own_decompositions(self.module)):
            with self.attempt(op):
                require(op)
                supported.append(op)
        return (op for op in supported if not op.is_erased)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Makes a pass a choice for `tune`, which times the program with it and without it."""

    settings: Sequence[Mapping[str, Any]] = ()
    """Other values of its options to time."""
    if_absent: Mapping[str, Any] | None = None
    """The options with which to try it at the end of a pipeline for a GPU that lacks it."""


@dataclasses.dataclass(frozen=True)
class Pass(ABC):
    """The first line of a subclass's docstring is its summary in `--list-passes`."""

    name: ClassVar[str]
    exact: ClassVar[bool]
    """False if the pass changes rounding."""
    lowers_precision: ClassVar[bool] = False
    """True if it also makes results less accurate. Such a pass runs only when it is asked for."""
    lowers: ClassVar[str | None] = None
    """The pass that raises what this one lowers. Its near misses count against `require`."""
    tuned_by: ClassVar[Tuning | None] = None
    gain: ClassVar[Gain | None] = None
    """How the report speaks of it. Without this, the verdict only counts its rewrites."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            minimum = field.metadata.get("minimum")
            if minimum is not None and not getattr(self, field.name) >= minimum:
                name = option_name(field)
                raise PipelineError(f"option '{name}' of '{self.name}' must be at least {minimum}")

    def __str__(self) -> str:
        """The pass as pipeline text."""
        changed = [
            f"{option_name(field)}={format_option(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default
        ]
        return f"{self.name}{{{' '.join(changed)}}}" if changed else self.name

    @abstractmethod
    def run(self, context: PassContext) -> None: ...

    def may_gain(self, survey: Dataflow, target: Target) -> bool:
        """False only if the pass, with the options of a named pipeline, would save no time.

        `enable` leaves a program alone if every pass says so. This must cost far less than `run`.
        """
        return self.lowers is None or survey.has_own_composites


class OpPass(Pass, Generic[OpT]):
    """A pass that tries one rewrite on each op of the view `root`, in every function and region."""

    root: ClassVar[type[Op]]

    def run(self, context: PassContext) -> None:
        self.rewrite_each(context.module.find(self.root), context)

    def rewrite_each(self, ops: Iterable[Any], context: PassContext) -> None:
        for op in ops:
            if not op.is_erased:
                with context.attempt(op):
                    source = op.source
                    if description := self.rewrite(op, context):
                        context.rewritten(description, source)

    @abstractmethod
    def rewrite(self, op: OpT, context: PassContext) -> str | None:
        """Rewrite and say what was done. For a near miss raise `Declined`; otherwise give None."""


def option_name(field: dataclasses.Field[Any]) -> str:
    return field.name.replace("_", "-")


def format_option(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
