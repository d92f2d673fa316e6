"""Times the kernels of one block, given what XLA does between them: merging, epilogues, copies."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stablehlo_passes.analysis.convolutions import is_filter_gradient
from stablehlo_passes.analysis.pricing import fusion, libraries
from stablehlo_passes.analysis.pricing.fusion import ALIASES, Kernel
from stablehlo_passes.analysis.pricing.rates import CPU, Rates
from stablehlo_passes.ir import Op, Value
from stablehlo_passes.ir.ops import Broadcast, Convolution, CustomCall, Dot, Reduce
from stablehlo_passes.ir.types import long_axes
from stablehlo_passes.ir.walks import by_key

_LONGEST_FUSED_ROW = 1 << 14
_CACHED_BYTES, _CACHE_SPEED_UP = 1 << 19, 4
"""A CPU's core keeps this much of a value at hand, and reads it at least this much faster."""
_NO_WORK = ("constant", "optimization_barrier", "tuple", "get_tuple_element", "create_token")
_LAYOUT_ONLY = ALIASES | {"transpose", "reverse"}
_EPILOGUE = ALIASES | {"add", "maximum", "broadcast_in_dim", "constant"}


class Device(NamedTuple):
    """One device, and its view of the module."""

    rates: Rates
    triton_gemm: bool
    bytes_of: fusion.Bytes
    shard_count: Callable[[Sequence[Value]], int]
    is_known: Callable[[Value], bool]
    """Whether a value is computed before the program runs."""
    stays_on_one_core: bool
    """XLA:CPU runs a loop that calls no library so, and its tiles stay in that core's cache."""


class Schedule:
    def __init__(self, kernels: Sequence[Kernel], outputs: Sequence[Value], device: Device) -> None:
        self._device = device
        self._outputs = set(outputs)
        self._writers = {x: kernel for kernel in kernels for x in kernel.root.results}
        self._readers = by_key((x, kernel) for kernel in kernels for x in kernel.reads)
        self._stages: dict[Kernel, int] = {}
        """How many kernels that must have finished lie on the longest path to each."""
        for kernel in kernels:
            earlier = (self._writers[x] for x in kernel.reads if x in self._writers)
            self._stages[kernel] = max(
                (self._stages[x] + _must_finish_first(x) for x in earlier), default=0
            )
        self._in_registers: set[tuple[Value, int]] = set()
        self._in_cache: set[Value] = set()

    def seconds(self, kernel: Kernel, operands: Sequence[Value]) -> Iterator[float]:
        """The time of each launch for it: none, its own, and any of a copy that XLA makes.

        Ask for the kernels in order, since one may merge with an earlier one.
        """
        if self._is_free(kernel):
            return
        op, rates = kernel.root, self._device.rates
        reads = {x: min(times, 1) * self._device.bytes_of(x) for x, times in kernel.reads.items()}
        written = sum(map(self._device.bytes_of, op.results))
        launch = rates.launch_seconds
        if fusion.is_generated_by_xla(op):
            if op.short_name in fusion.IN_PLACE:
                written = self._device.bytes_of(operands[-1 if op.short_name == "scatter" else 1])
            if self._is_epilogue(kernel):
                return
            if rates is not CPU and (shared := self._merge(kernel)):
                launch, reads = 0, {x: n for x, n in reads.items() if x not in shared}
            arithmetic = kernel.instructions / rates.instructions_per_second
            if rates is CPU and (reducing := libraries.cpu_reduction_seconds(op)):
                arithmetic += reducing / self._device.shard_count([*op.operands, *op.results])
        else:
            arithmetic = libraries.arithmetic_seconds(op, operands, rates)
            arithmetic /= self._device.shard_count([*op.operands, *op.results])
            for x in _transposed_by_xla(op, operands) if rates is not CPU else ():
                writer = self._writers.get(x)
                if not (writer and _can_transpose(writer)) and not self._device.is_known(x):
                    yield launch + 2 * self._device.bytes_of(x) / rates.bytes_per_second
        moved = sum(self._traffic(x, n) for x, n in (*reads.items(), (op.results[0], written)))
        yield launch + max(moved / rates.bytes_per_second, arithmetic)

    def _traffic(self, value: Value, touched: float) -> float:
        """The bytes from memory that take as long. A large value's tile is fetched once a turn."""
        if not self._device.stays_on_one_core or touched > _CACHED_BYTES:
            return touched
        is_cached = value in self._in_cache or self._device.bytes_of(value) <= _CACHED_BYTES
        self._in_cache.add(value)
        return touched / _CACHE_SPEED_UP if is_cached else touched

    def _is_epilogue(self, kernel: Kernel) -> bool:
        """Whether cuDNN or cuBLAS does it while writing: a bias, a residual and a ReLU."""
        if kernel.root.short_name not in _EPILOGUE:
            return False
        ops = [kernel.root, *kernel.fused]
        large = [x for x in ops if x.results and x.result.type.size == kernel.root.result.type.size]
        if self._device.rates is CPU or not {x.short_name for x in large} <= _EPILOGUE:
            return False
        products = (x.producer for x in kernel.reads if self._readers[x] == [kernel])
        biases = [len(long_axes(x.operand.shape)) for x in large if isinstance(x, Broadcast)]
        # With Triton's matmuls on, XLA has fixed its fusions before cuBLAS could take a bias.
        takes_bias = not (biases and self._device.triton_gemm)
        return max(biases, default=0) <= 1 and any(
            not x.is_grouped if isinstance(x, Convolution) else isinstance(x, Dot) and takes_bias
            for x in products
        )

    def _is_free(self, kernel: Kernel) -> bool:
        op, names = kernel.root, {x.short_name for x in (kernel.root, *kernel.fused)}
        if op.short_name in _NO_WORK or op.is_marker or names <= ALIASES or not op.results:
            return True
        readers = [reader.root for reader in self._readers.get(op.result, ())]
        if (
            names <= _LAYOUT_ONLY
            and self._device.rates is not CPU
            and op.result not in self._outputs
        ):
            # XLA chooses layouts, and a library reads most of them.
            return all(isinstance(x, Dot | Convolution | CustomCall) for x in readers)
        # XLA folds constants, but no broadcast of one.
        is_no_larger = self._device.bytes_of(op.result) <= 2 * sum(
            map(self._device.bytes_of, kernel.reads)
        )
        return is_no_larger and all(map(self._device.is_known, kernel.reads))

    def _merge(self, kernel: Kernel) -> set[Value]:
        """The large values that another kernel of its stage has at hand, so that they merge."""
        size = self._device.bytes_of
        stage, tensors = self._stages[kernel], [*kernel.reads, *kernel.root.results]
        largest = max(map(size, tensors))
        large = [
            x for x in tensors if 4 * size(x) >= largest and round(kernel.reads.get(x, 1), 1) == 1
        ]
        shared = {x for x in large if (x, stage) in self._in_registers}
        self._in_registers.update((x, stage) for x in large)
        return shared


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
        for x, batch in zip(operands, op.batch_dims, strict=True):
            long = long_axes(x.shape)
            places = [long.index(dim) for dim in batch if dim in long]
            if places and max(places) >= len(places):
                yield x
