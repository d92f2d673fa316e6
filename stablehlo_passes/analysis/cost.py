"""The cost model: how long a module, or a part that a rewrite would change, takes on one device.

    a kernel's time = launch + max(bytes / bandwidth, operations / rate)

It reads StableHLO and compiles nothing. Communication between devices is not counted.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from stablehlo_passes.analysis.constant_values import ConstantValues
from stablehlo_passes.analysis.convolutions import is_filter_gradient
from stablehlo_passes.analysis.evaluation import inputs_of
from stablehlo_passes.analysis.loops import trip_count
from stablehlo_passes.analysis.pricing import fusion, libraries
from stablehlo_passes.analysis.pricing.fusion import ALIASES, Kernel
from stablehlo_passes.analysis.pricing.rates import CPU, Rates
from stablehlo_passes.analysis.shardings import Shardings
from stablehlo_passes.errors import Declined
from stablehlo_passes.ir import Block, Module, Op, Value, traits, walls
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.ops import (
    Broadcast,
    Convolution,
    CustomCall,
    Dot,
    Function,
    Reduce,
    While,
    called_function,
)
from stablehlo_passes.ir.types import long_axes
from stablehlo_passes.ir.walks import reach

UNKNOWN_TURNS = 32
"""Assumed for a loop whose length depends on its data."""
_NEIGHBOURS = 96
"""How many ops around a rewrite are priced with it, since XLA may fuse them with the new ones."""
_SMALLER = 64
"""The search for those ends at a value this many times smaller than the rewrite's largest."""
_LONGEST_FUSED_ROW = 1 << 14
_NO_WORK = ("constant", "optimization_barrier", "tuple", "get_tuple_element", "create_token")
_WITH_A_BODY = traits.CONTROL_FLOW | {"sdy.manual_computation", "func.call", "composite"}
_LAYOUT_ONLY = ALIASES | {"transpose", "reverse"}
_EPILOGUE = ALIASES | {"add", "maximum", "broadcast_in_dim", "constant"}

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
        self._sizes: dict[Value, float] = {}
        self._fixed: Collection[Value] = ()
        self._callees: dict[str, list[Price]] = {}

    def whole(self) -> list[Price]:
        """Every kernel of the program. Declines if a shape is symbolic."""
        functions = (op for op in self._module.body.ops if isinstance(op, Function))
        roots = (op for op in functions if op.is_public or op.symbol == "main")
        try:
            return [x for op in roots for body in op.regions for x in self._of_block(body, {})]
        except RecursionError:
            raise Declined("its calls are nested too deeply to be priced") from None

    def change(
        self, replacements: Renames, built: Iterable[Op], fixed: Collection[Value] = ()
    ) -> Change:
        """For new ops that are `built`, and whose results would replace those values.

        The work on `fixed` values and constants alone is taken to be done beforehand.
        """
        built, self._fixed = dict.fromkeys(op for op in built if not op.is_erased), fixed
        dying = walls.dying(replacements, built)
        before, launch = Counter[float](), 0.0
        for block in dict.fromkeys(x.block for x in replacements if x.producer not in built):
            changed = [op for op in (*dying, *built) if op.block == block]
            readers = (op for x in replacements for op in x.users if _is_priced_with(op, block))
            ops = self._with_neighbours([*changed, *readers], block)
            old, turns = [op for op in ops if op not in built], self._turns_of(block)
            inside, launch = {*ops, *built}, turns * self.rates.launch_seconds
            outputs = [x for op in old for x in op.results if not inside.issuperset(x.users)]
            before.update(turns * each.seconds for each in self._of_part(old, outputs, {}))
            after = self._of_part(ops, outputs, replacements)
            before.subtract(turns * each.seconds for each in after)
        self._fixed = ()
        # A kernel that is there both before and after is in no doubt, and so is left out.
        removed, added = sum((+before).elements()), sum((-before).elements())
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
        return self._turns_of(op.block) * total(self._of_part(ops, outputs, {}))

    def bytes_of(self, value: Value) -> float:
        """On one device."""
        if value not in self._sizes:
            has_bytes = value.is_static or value.element_type is not None  # A token has none.
            whole = value.type.nbytes if has_bytes else 0
            self._sizes[value] = whole / self._shardings.shard_count([value])
        return self._sizes[value]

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
        self, ops: Sequence[Op], outputs: Sequence[Value], renames: Renames
    ) -> list[Price]:
        inputs = {op: _inputs(op, renames) for op in ops}
        sorter = TopologicalSorter(
            {op: [x.producer for x in each if x.producer in inputs] for op, each in inputs.items()}
        )
        ordered = {op: inputs[op] for op in sorter.static_order() if op}
        return self._of_ops(ordered, [_renamed(x, renames) for x in outputs], renames)

    def _of_block(self, block: Block, renames: Renames) -> list[Price]:
        *ops, last = block.ops
        inputs = {op: _inputs(op, renames) for op in ops}
        return self._of_ops(inputs, _inputs(last, renames), renames)

    def _of_ops(
        self, inputs: dict[Op, list[Value]], outputs: Sequence[Value], renames: Renames
    ) -> list[Price]:
        needed = set(outputs)
        for op in reversed(list(inputs)):
            if needed.isdisjoint(op.results) and op.results:
                del inputs[op]
            else:
                needed.update(inputs[op])
        kernels = fusion.kernels_of(inputs, outputs, self.rates, self.bytes_of)
        schedule = _Schedule(kernels, outputs)
        prices = []
        for kernel in kernels:
            op = kernel.root
            if _has_body(op):
                prices += self._of_body(op, renames)
            elif not self._is_free(kernel, schedule):
                prices += (Price(op, x) for x in self._seconds(kernel, inputs[op], schedule))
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
            # XLA copies the small values that a loop carries, as they can't be updated in place.
            turn = [*bodies[1], Price(op, self.rates.launch_seconds)]
            count = self._turns(op)
            return [Price(x.op, count * x.seconds, count * x.launches) for x in turn]
        choosing = [Price(op, self.rates.launch_seconds)] if len(bodies) > 1 else []
        return (min if op.attribute(OWN_REGION) else max)(bodies, key=total) + choosing

    def _is_free(self, kernel: Kernel, schedule: "_Schedule") -> bool:
        op, names = kernel.root, {x.short_name for x in (kernel.root, *kernel.fused)}
        if op.short_name in _NO_WORK or op.is_marker or names <= ALIASES or not op.results:
            return True
        readers = [reader.root for reader in schedule.readers.get(op.result, ())]
        if names <= _LAYOUT_ONLY and self.rates is not CPU and op.result not in schedule.outputs:
            # XLA chooses layouts, and a library reads most of them.
            return all(isinstance(x, Dot | Convolution | CustomCall) for x in readers)
        # XLA folds constants, but no broadcast of one.
        is_no_larger = self.bytes_of(op.result) <= 2 * sum(map(self.bytes_of, kernel.reads))
        return is_no_larger and all(map(self._is_known, kernel.reads))

    def _is_known(self, value: Value) -> bool:
        return value in self._fixed or self._constants.is_from_constants(value)

    def _seconds(
        self, kernel: Kernel, operands: Sequence[Value], schedule: "_Schedule"
    ) -> Iterator[float]:
        """With those of the copies that XLA makes for it."""
        op, rates = kernel.root, self.rates
        reads = {x: min(times, 1) * self.bytes_of(x) for x, times in kernel.reads.items()}
        written = sum(map(self.bytes_of, op.results))
        launch = rates.launch_seconds
        if fusion.is_generated_by_xla(op):
            if op.short_name in fusion.IN_PLACE:
                written = self.bytes_of(operands[-1 if op.short_name == "scatter" else 1])
            if self._is_epilogue(kernel, schedule):
                return
            if rates is not CPU and (shared := schedule.merge(kernel, self.bytes_of)):
                launch, reads = 0, {x: n for x, n in reads.items() if x not in shared}
            arithmetic = kernel.instructions / rates.instructions_per_second
        else:
            arithmetic = libraries.arithmetic_seconds(op, operands, rates)
            arithmetic /= self._shardings.shard_count([*operands, *op.results])
            for x in _transposed_by_xla(op, operands) if rates is not CPU else ():
                writer = schedule.writers.get(x)
                if not (writer and _can_transpose(writer)) and not self._is_known(x):
                    yield launch + 2 * self.bytes_of(x) / rates.bytes_per_second
        yield launch + max((sum(reads.values()) + written) / rates.bytes_per_second, arithmetic)

    def _is_epilogue(self, kernel: Kernel, schedule: "_Schedule") -> bool:
        """Whether cuDNN or cuBLAS does it while writing: a bias, a residual and a ReLU."""
        ops = [kernel.root, *kernel.fused]
        large = [x for x in ops if x.results and x.result.type.size == kernel.root.result.type.size]
        if self.rates is CPU or not {x.short_name for x in large} <= _EPILOGUE:
            return False
        products = (x.producer for x in kernel.reads if schedule.readers[x] == [kernel])
        biases = [len(long_axes(x.operand.shape)) for x in large if isinstance(x, Broadcast)]
        # With Triton's matmuls on, XLA has fixed its fusions before cuBLAS could take a bias.
        takes_bias = not (biases and self._triton_gemm)
        return max(biases, default=0) <= 1 and any(
            not x.is_grouped if isinstance(x, Convolution) else isinstance(x, Dot) and takes_bias
            for x in products
        )

    def _turns(self, loop: While) -> int:
        count = trip_count(loop, self._values)
        return UNKNOWN_TURNS if count is None else count

    def _turns_of(self, block: Block) -> float:
        around = (block.owner, *block.owner.ancestors())
        return math.prod(self._turns(op) for op in around if isinstance(op, While))


class _Schedule:
    """Who writes and reads each value, and which of XLA's own kernels run as one."""

    def __init__(self, kernels: Sequence[Kernel], outputs: Sequence[Value]) -> None:
        self.outputs = set(outputs)
        self.writers = {x: kernel for kernel in kernels for x in kernel.root.results}
        self.readers: dict[Value, list[Kernel]] = {}
        self._stages: dict[Kernel, int] = {}
        """How many kernels that must have finished lie on the longest path to each."""
        for kernel in kernels:
            for x in kernel.reads:
                self.readers.setdefault(x, []).append(kernel)
            earlier = (self.writers[x] for x in kernel.reads if x in self.writers)
            self._stages[kernel] = max(
                (self._stages[x] + _must_finish_first(x) for x in earlier), default=0
            )
        self._in_registers: set[tuple[Value, int]] = set()

    def merge(self, kernel: Kernel, size: fusion.Bytes) -> set[Value]:
        """The large values that another kernel of its stage has at hand, so that they merge."""
        stage, tensors = self._stages[kernel], [*kernel.reads, *kernel.root.results]
        largest = max(map(size, tensors))
        large = [
            x for x in tensors if 4 * size(x) >= largest and round(kernel.reads.get(x, 1), 1) == 1
        ]
        shared = {x for x in large if (x, stage) in self._in_registers}
        self._in_registers.update((x, stage) for x in large)
        return shared


def total(prices: Iterable[Price]) -> float:
    return sum(price.seconds for price in prices)


def _by_op(prices: Iterable[Price]) -> list[Price]:
    """So that functions which each call the next twice make no list of exponential length."""
    sums: dict[Op, Price] = {}
    for op, seconds, launches in prices:
        earlier = sums.get(op, Price(op, 0, 0))
        sums[op] = Price(op, earlier.seconds + seconds, earlier.launches + launches)
    return list(sums.values())


def _must_finish_first(kernel: Kernel) -> bool:
    """A sum over short rows need not, which is why a softmax or a layer norm is one kernel."""
    op = kernel.root
    if isinstance(op, Reduce) and op.dims == (op.operand.rank - 1,):
        return op.operand.shape[-1] > _LONGEST_FUSED_ROW
    return not fusion.is_fusible(op)


def _can_transpose(kernel: Kernel) -> bool:
    """Whether it does some work anyway, and so can write its result in any layout."""
    names = {x.short_name for x in (kernel.root, *kernel.fused)}
    return fusion.is_fusible(kernel.root) and not names <= ALIASES


def _transposed_by_xla(op: Op, operands: Sequence[Value]) -> Iterator[Value]:
    """cuDNN wants a filter's output channels first, and cuBLAS an operand's batch dimensions."""
    if isinstance(op, Convolution) and op.dims.kernel_output and not is_filter_gradient(op):
        yield operands[1]
    if isinstance(op, Dot):
        for x, batch in zip(operands, (op.dims.lhs_batch, op.dims.rhs_batch), strict=True):
            long = long_axes(x.shape)
            places = [long.index(dim) for dim in batch if dim in long]
            if places and max(places) >= len(places):
                yield x


def _is_priced_with(op: Op, block: Block) -> bool:
    """Whether a rewrite beside it may change its price, unlike that of a loop or a return."""
    return bool(op.results) and not _has_body(op) and op.block == block and op.is_static


def _has_body(op: Op) -> bool:
    return op.short_name in _WITH_A_BODY


def _inputs(op: Op, renames: Renames) -> list[Value]:
    found = inputs_of(op) if _has_body(op) else op.operands
    return [_renamed(x, renames) for x in found] if renames else found


def _renamed(value: Value, renames: Renames) -> Value:
    while value in renames:
        value = renames[value]
    return value
