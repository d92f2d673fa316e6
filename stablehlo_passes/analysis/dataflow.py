"""A quick look at a module that is only read, to tell whether a pass need run on it at all.

Nothing is inlined or simplified first, so data is followed through calls, loops and branches. The
answers are conservative: one may include too many values, but never misses one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from stablehlo_passes.ir import Module, Op, Value
from stablehlo_passes.ir.effects import OWN_PREFIX
from stablehlo_passes.ir.handovers import HANDING_OVER, handovers
from stablehlo_passes.ir.ops import Composite, Function, Product
from stablehlo_passes.ir.walks import reach

OpT = TypeVar("OpT", bound=Op)


class Dataflow:
    def __init__(self, module: Module, known_arguments: Sequence[Value] = ()) -> None:
        """`known_arguments` are those of `main` that will be replaced with constants."""
        self.module = module
        self._known_arguments = known_arguments
        self._by_name: dict[str, list[Op]] = defaultdict(list)
        for op in module.body.walk():
            self._by_name[op.short_name].append(op)

    def named(self, *short_names: str) -> list[Op]:
        return [op for name in short_names for op in self._by_name.get(name, ())]

    def find(self, view: type[OpT]) -> list[OpT]:
        """Like the module's, but grouped by name, and without a look at the other ops."""
        groups = (ops for ops in self._by_name.values() if isinstance(ops[0], view))
        return [op for ops in groups for op in ops if isinstance(op, view)]

    @cached_property
    def products(self) -> list[Product]:
        return [op for op in self.named("dot_general", "convolution") if isinstance(op, Product)]

    @property
    def has_own_composites(self) -> bool:
        composites = (op for op in self.named("composite") if isinstance(op, Composite))
        return any(op.composite_name.startswith(OWN_PREFIX) for op in composites)

    def downstream(self, makers: Iterable[Op], through: Callable[[Op], bool]) -> set[Value]:
        """The makers' results, and what is computed from them by ops that `through` accepts."""
        return self._spread(_results(makers), lambda op, _: through(op))

    def may_be_constant(self, value: Value) -> bool:
        return value in self._constants

    def may_be_repeated(self, value: Value) -> bool:
        """Whether it may be a tensor, other than a scalar, that is broadcast or is a literal."""
        return value in self._repeated

    @cached_property
    def _constants(self) -> set[Value]:
        seeds = [*_results(self.named("constant", "iota")), *self._known_arguments]
        return self._spread(seeds, lambda op, found: all(x in found for x in op.operands))

    @cached_property
    def _repeated(self) -> set[Value]:
        def is_tensor(value: Value) -> bool:
            return not value.is_static or math.prod(value.shape) > 1

        def only_copies(op: Op) -> bool:
            return len(op.operands) == 1 and not op.has_regions

        broadcasts = [op for op in self.named("broadcast_in_dim") if is_tensor(op.operand)]
        literals = [op for op in self.named("constant") if is_tensor(op.result)]
        return self.downstream(broadcasts + literals, only_copies)

    def _spread(
        self, seeds: Iterable[Value], passes_on: Callable[[Op, Collection[Value]], bool]
    ) -> set[Value]:
        """`passes_on` is given an op, and the values that were visited so far."""
        visited: set[Value] = set()
        links, linking_ops = self._links

        def step(value: Value) -> list[Value]:
            visited.add(value)
            users = (op for op in value.users if op not in linking_ops and passes_on(op, visited))
            return [*links.get(value, ()), *_results(users)]

        return set(reach(seeds, step))

    @cached_property
    def _links(self) -> tuple[dict[Value, list[Value]], set[Op]]:
        """The values to which each value is handed over, and the ops that do nothing else."""
        functions = {f.symbol: f for f in self.named("func.func") if isinstance(f, Function)}
        links: dict[Value, list[Value]] = defaultdict(list)
        linking_ops = set()
        for op in self.named(*HANDING_OVER):
            for giver, receivers in handovers(op, functions):
                linking_ops.add(op)
                for old, new in zip(giver.operands, receivers, strict=True):
                    links[old].append(new)
        return links, linking_ops


def _results(ops: Iterable[Op]) -> Iterator[Value]:
    return (result for op in ops for result in op.results)
