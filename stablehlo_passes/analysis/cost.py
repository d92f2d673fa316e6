"""The cost model: how long a module, or a part that a rewrite would change, takes on one device.

    a kernel's time = launch + max(bytes / bandwidth, operations / rate)

It reads StableHLO and compiles nothing. Communication between devices is not counted.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from graphlib import TopologicalSorter
from typing import NamedTuple

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.evaluation import inputs_of
from stablehlo_passes.analysis.loops import trip_count
from stablehlo_passes.analysis.memory import peak_bytes
from stablehlo_passes.analysis.pricing import fusion
from stablehlo_passes.analysis.pricing.rates import CPU, Rates
from stablehlo_passes.analysis.pricing.schedule import Device, Schedule
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Block, Module, Op, Value, traits, walls
from stablehlo_passes.ir.effects import EXPECTED_TURNS, OWN_REGION
from stablehlo_passes.ir.ops import (
    Broadcast,
    Function,
    While,
    called_function,
)
from stablehlo_passes.ir.sharding import ShardMap
from stablehlo_passes.ir.walks import reach

UNKNOWN_TURNS = 32
"""Assumed for a loop whose length depends on its data."""
_NEIGHBOURS = 96
"""How many ops around a rewrite are priced with it, since XLA may fuse them with the new ones."""
_SMALLER = 64
"""The search for those ends at a value this many times smaller than the rewrite's largest."""
_LAUNCH_IN_A_PLAIN_LOOP = 0.05
"""The share of a launch that XLA:CPU needs for a kernel in a loop that calls no library."""
_WITH_A_BODY = traits.CONTROL_FLOW | {ShardMap.NAME, "func.call", "composite"}

Renames = Mapping[Value, Value]


class Price(NamedTuple):
    """That of one kernel, over all the turns of the loops around it."""

    op: Op
    """The one whose result the kernel writes."""
    seconds: float
    launches: float = 1


class Change(NamedTuple):
    """The time of the kernels that a rewrite does away with, and of those that it brings."""

    removed: float
    added: float
    doubt: float = 0
    """How far the difference between the two may be off."""

    def pays(self, margin: float = 1) -> bool:
        """Whether it saves over `margin` times the doubt."""
        return self.removed - self.added > margin * self.doubt

    def plus(self, other: "Change") -> "Change":
        return Change(self.removed + other.removed, self.added + other.added, self.doubt)

    def __str__(self) -> str:
        old, new = (f"{seconds * 1e6:,.1f} us" for seconds in (self.removed, self.added))
        return f"by the cost model, {new} of kernels would replace {old}"


NO_CHANGE = Change(0, 0)


class CostModel:
    def __init__(
        self,
        module: Module,
        rates: Rates,
        shardings: Shardings,
        triton_gemm: bool = True,
        freezes: bool = True,
    ) -> None:
        """If it `freezes`, the work on the module's frozen arguments alone is free."""
        self.rates, self._triton_gemm = rates, triton_gemm
        self._module, self._shardings = module, shardings
        self._values = ConstantValues(given=module.frozen_arguments, through_walls=True)
        self._constants = self._values if freezes else ConstantValues(through_walls=True)
        self.bytes_of = cache(partial(_bytes_of, shardings))
        """Those of a value on one device."""
        self._fixed: Collection[Value] = ()
        self._branch: Callable[..., list[Price]] = max
        self._callees: dict[str, list[Price]] = {}

    def whole(self, branch: Callable[..., list[Price]] = max) -> list[Price]:
        """Every kernel of the program. Declines if a shape is symbolic.

        With `min`, each conditional takes its cheapest branch.
        """
        self._branch = branch
        functions = (op for op in self._module.body.ops if isinstance(op, Function))
        roots = (op for op in functions if op.is_public or op.symbol == "main")
        try:
            return [x for op in roots for body in op.regions for x in self._of_block(body, {})]
        except RecursionError:
            raise Declined("its calls are nested too deeply to be priced") from None
        finally:
            self._branch = max

    def of(self, ops: Sequence[Op], outputs: Sequence[Value]) -> float:
        """The time of the ops that give the outputs, over all turns of the loops around those."""
        block = outputs[0].block
        own = [op for op in ops if op.block == block]
        return self._turns_of(block) * total(self._of_part(own, outputs, {}, {}))

    def change(
        self,
        replacements: Renames,
        built: Iterable[Op],
        fixed: Collection[Value] = (),
        foreseen: Mapping[Op, float] | None = None,
    ) -> Change:
        """For new ops that are `built`, and whose results would replace those values.

        The work on `fixed` values and constants alone is taken to be done beforehand. `foreseen`
        has the seconds that some of the new composites will take once they are lowered.
        """
        built, self._fixed = dict.fromkeys(op for op in built if not op.is_erased), fixed
        dying = walls.dying(replacements, built)
        difference, launch = Counter[float](), 0.0
        replaced = {old: new for old, new in replacements.items() if old.producer not in built}
        # A new value that stands outside the old one's loop must be stored, and is computed less.
        outside = [
            new for old, new in replaced.items() if new.producer in built and new.block != old.block
        ]
        for block in dict.fromkeys(x.block for x in (*outside, *replaced)):
            changed = [op for op in (*dying, *built) if op.block == block]
            readers = (op for x in replacements for op in x.users if _is_priced_with(op, block))
            ops = self._with_neighbours([*changed, *readers], block)
            old, turns = [op for op in ops if op not in built], self._turns_of(block)
            inside, launch = {*ops, *built}, turns * self.rates.launch_seconds
            outputs = [x for op in old for x in op.results if not inside.issuperset(x.users)]
            difference.update(turns * each.seconds for each in self._of_part(old, outputs, {}, {}))
            stored = [x for x in outside if x.block == block]
            after = self._of_part(ops, outputs + stored, replacements, foreseen or {})
            difference.subtract(turns * each.seconds for each in after)
        self._fixed = ()
        # A kernel that is there both before and after is in no doubt, and so is left out.
        removed, added = sum((+difference).elements()), sum((-difference).elements())
        return Change(removed, added, self.rates.doubt * added + launch / 2)

    def spent_after(self, op: Op) -> float:
        """The time of XLA's own kernels on the op's result, and on what is as large behind it."""

        def readers(current: Op) -> Iterator[Op]:
            for x in current.results:
                is_large = x.is_static and 2 * x.type.size >= op.result.type.size
                if is_large and (current is op or fusion.is_generated_by_xla(current)):
                    yield from (user for user in x.users if user.block == op.block)

        ops = [x for x in reach([op], readers, 4 * _NEIGHBOURS) if fusion.is_generated_by_xla(x)]
        outputs = [x for each in ops for x in each.results if not set(x.users) <= set(ops)]
        return self.of(ops, outputs) if outputs else 0

    @cached_property
    def peak_bytes(self) -> float:
        """That of the module as it was at the first question. Declines if a shape is symbolic."""
        return peak_bytes(self._module, self.bytes_of)

    def _with_neighbours(self, ops: Sequence[Op], block: Block) -> list[Op]:
        """With what XLA may fuse with them, up to and including the next library calls."""

        def is_large(x: Value) -> bool:
            return _SMALLER * self.bytes_of(x) >= largest

        def neighbours(op: Op) -> Iterator[Op]:
            if op in given or fusion.is_generated_by_xla(op):
                # The readers of a constant or a broadcast are all over the model.
                operands = op.operands
                is_shared = not operands or isinstance(op, Broadcast)
                read = () if is_shared else filter(is_large, op.results)
                made = operands if op in given else filter(is_large, operands)
                nearby = (*(x.producer for x in made), *(user for x in read for user in x.users))
                yield from (x for x in nearby if x and _is_priced_with(x, block))

        given = set(ops)
        largest = max((self.bytes_of(x) for op in ops for x in op.results), default=0)
        return reach(ops, neighbours, len(given) + _NEIGHBOURS)

    def _of_part(
        self,
        ops: Sequence[Op],
        outputs: Sequence[Value],
        renames: Renames,
        foreseen: Mapping[Op, float],
    ) -> list[Price]:
        inputs, renames = _inputs_by_op(ops, renames)
        sorter = TopologicalSorter(
            {op: [x.producer for x in each if x.producer in inputs] for op, each in inputs.items()}
        )
        ordered = {op: inputs[op] for op in sorter.static_order() if op}
        return self._of_ops(ordered, [_renamed(x, renames) for x in outputs], renames, foreseen)

    def _of_block(self, block: Block, renames: Renames) -> list[Price]:
        *ops, last = block.ops
        inputs, renames = _inputs_by_op(ops, renames)
        return self._of_ops(inputs, _inputs(last, renames), renames, {})

    def _of_ops(
        self,
        inputs: dict[Op, list[Value]],
        outputs: Sequence[Value],
        renames: Renames,
        foreseen: Mapping[Op, float],
    ) -> list[Price]:
        needed = set(outputs)
        for op in reversed(list(inputs)):
            if needed.isdisjoint(op.results) and op.results:
                del inputs[op]
            else:
                needed.update(inputs[op])
        kernels = fusion.kernels_of(inputs, outputs, self.rates, self.bytes_of)
        count = self._shardings.shard_count
        is_plain = bool(kernels) and self._is_plain_loop(kernels[-1].root.block)
        device = Device(
            self.rates, self._triton_gemm, self.bytes_of, count, self._is_known, is_plain
        )
        schedule = Schedule(kernels, outputs, device)
        prices = []
        for kernel in kernels:
            op = kernel.root
            if op in foreseen:
                prices.append(Price(op, foreseen[op]))
            elif _has_body(op):
                prices += self._of_body(op, renames)
            else:
                prices += (Price(op, x) for x in schedule.seconds(kernel, inputs[op]))
        return prices

    def _of_body(self, op: Op, renames: Renames) -> list[Price]:
        """A guard takes its fast branch, and any other conditional its costliest."""
        if name := called_function(op):
            if name not in self._callees:
                self._callees[name] = []  # In case it calls itself.
                blocks = self._module.symbols[name].regions
                prices = (x for block in blocks for x in self._of_block(block, renames))
                self._callees[name] = _by_op(prices)
            return self._callees[name]
        bodies = [self._of_block(body, renames) for body in op.regions]
        if isinstance(op, While):
            # One more kernel counts the turns.
            turn = [*bodies[1], Price(op, self.rates.launch_seconds)]
            count = self._turns(op)
            if self._is_plain_loop(op.regions[1]):
                saved = (1 - _LAUNCH_IN_A_PLAIN_LOOP) * self.rates.launch_seconds
                turn = [x._replace(seconds=x.seconds - saved) for x in turn]
            return [Price(x.op, count * x.seconds, count * x.launches) for x in turn]
        choosing = [Price(op, self.rates.launch_seconds)] if len(bodies) > 1 else []
        return (min if op.attribute(OWN_REGION) else self._branch)(bodies, key=total) + choosing

    def _is_plain_loop(self, block: Block) -> bool:
        """Whether it is part of a loop on a CPU, and has no library call, loop or branch."""
        if self.rates is not CPU or not isinstance(block.owner, While):
            return False
        return all(fusion.is_generated_by_xla(op) for op in block.ops if op.operands and op.results)

    def _is_known(self, value: Value) -> bool:
        return value in self._fixed or self._constants.is_from_constants(value)

    def _turns(self, loop: While) -> int:
        count = trip_count(loop, self._values)
        return loop.attribute(EXPECTED_TURNS, UNKNOWN_TURNS) if count is None else count

    def _turns_of(self, block: Block) -> float:
        around = (block.owner, *block.owner.ancestors())
        return math.prod(self._turns(op) for op in around if isinstance(op, While))


def total(prices: Iterable[Price]) -> float:
    return sum(price.seconds for price in prices)


def _bytes_of(shardings: Shardings, value: Value) -> float:
    if not value.is_static and value.element_type is None:  # A token, for one.
        return 0
    return value.type.nbytes / shardings.shard_count([value])


def _by_op(prices: Iterable[Price]) -> list[Price]:
    """So that functions which each call the next twice make no list of exponential length."""
    sums: dict[Op, Price] = {}
    for op, seconds, launches in prices:
        earlier = sums.get(op, Price(op, 0, 0))
        sums[op] = Price(op, earlier.seconds + seconds, earlier.launches + launches)
    return list(sums.values())


def _is_priced_with(op: Op, block: Block) -> bool:
    """Whether a rewrite beside it may change its price, unlike that of a loop or a return."""
    return bool(op.results) and not _has_body(op) and op.block == block and op.is_static


def _has_body(op: Op) -> bool:
    return op.short_name in _WITH_A_BODY


def _inputs_by_op(ops: Sequence[Op], renames: Renames) -> tuple[dict[Op, list[Value]], Renames]:
    """A `shard_map` gives way to its body, since XLA fuses across its borders."""
    found, pending, renames = [], list(ops)[::-1], dict(renames)
    while pending:
        if (op := pending.pop()).name == ShardMap.NAME:
            [body] = op.regions
            passed = zip(
                (*body.arguments, *op.results), (*op.operands, *body.returned), strict=True
            )
            renames.update((old, new) for old, new in passed if old not in renames)
            pending += body.ops[-2::-1]
        else:
            found.append(op)
    return {op: _inputs(op, renames) for op in found}, renames


def _inputs(op: Op, renames: Renames) -> list[Value]:
    found = inputs_of(op) if _has_body(op) else op.operands
    return [_renamed(x, renames) for x in found] if renames else found


def _renamed(value: Value, renames: Renames) -> Value:
    while value in renames:
        value = renames[value]
    return value
