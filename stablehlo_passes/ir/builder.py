"""Creates ops. Result types are inferred, and an op that would do nothing is not created."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from jaxlib.mlir import ir as mlir

from stablehlo_passes.ir import attributes
from stablehlo_passes.ir.attributes import Assembly
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.graph import Block, Module, Op, Value
from stablehlo_passes.ir.ops import ConvDims, DotDims, Function, Window, precision_config
from stablehlo_passes.ir.types import BOOL, I32, Array, DType, TensorType, with_entry

BodyBuilder = Callable[..., Sequence[Value]]
"""Called with a block's arguments while the builder inserts into it; gives what it returns."""


def spaced(first: int, count: int, step: int) -> range:
    """That many indices, `step` apart. A tap of a strided window reads such a range."""
    return range(first, first + (count - 1) * step + 1, step)


class Builder:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._point: Any = None
        self._location: Any = mlir.Location.unknown(module.context)
        self.created: list[Op] = []
        """Every op made so far, so that a declined rewrite can be taken back."""
        self._suffixes: dict[str, Iterator[int]] = {}

    # Where new ops go.

    def insert_before(self, op: Op) -> None:
        """New ops also take that op's location."""
        self._point = mlir.InsertionPoint(op.raw)
        self.locate_at(op)

    def insert_after(self, op: Op) -> None:
        self._point = mlir.InsertionPoint.after(op.raw)
        self.locate_at(op)

    def insert_where_defined(self, value: Value) -> None:
        """After its producer, or at the start of the block whose argument it is."""
        if value.producer:
            self.insert_after(value.producer)
        else:
            self.insert_before(value.block.first_op)

    def locate_at(self, op: Op) -> None:
        self._location = op.raw.location

    @contextmanager
    def _inside(self, raw_block: Any) -> Iterator[None]:
        saved, self._point = self._point, mlir.InsertionPoint(raw_block)
        try:
            yield
        finally:
            self._point = saved

    # Any op.

    def create(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[TensorType],
        attrs: Mapping[str, Any] | None = None,
        regions: int = 0,
    ) -> Op:
        """`attrs` holds what `attributes.encode` takes. Fill the regions with `fill_region`."""
        context = self.module.context
        raw = mlir.Operation.create(
            name,
            results=[self.module.write_type(result) for result in results],
            operands=[operand.raw for operand in operands],
            attributes={key: attributes.encode(v, context) for key, v in (attrs or {}).items()},
            regions=regions,
            loc=self._location,
            ip=self._point,
        )
        return self._adopt(raw)

    def fill_region(
        self,
        op: Op,
        index: int,
        arguments: Sequence[TensorType],
        body: BodyBuilder,
        terminator: str = "stablehlo.return",
    ) -> Block:
        raw = mlir.Block.create_at_start(
            op.raw.regions[index],
            [self.module.write_type(argument) for argument in arguments],
            [self._location] * len(arguments),
        )
        block = Block(self.module, raw)
        with self._inside(raw):
            self.create(terminator, body(*block.arguments), [])
        return block

    def clone(
        self,
        op: Op,
        operands: Sequence[Value],
        results: Sequence[TensorType] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> Op:
        """A copy of `op` and its regions, with these operands, result types and attributes."""
        raw = op.raw.clone(ip=self._point).operation
        for index, operand in enumerate(operands):
            raw.operands[index] = operand.raw
        for index, result in enumerate(results or ()):
            raw.results[index].set_type(self.module.write_type(result))
        for name, value in (attrs or {}).items():
            raw.attributes[name] = attributes.encode(value, self.module.context)
        return self._adopt(raw)

    def replay(self, ops: Iterable[Op], value: Value) -> Value:
        """Those shape ops, one after another, on a value of any element type."""
        for op in ops:
            value = self.clone(op, [value], [op.result.type.with_dtype(value.dtype)]).result
        return value

    def clone_with(self, op: Op, renames: Mapping[Value, Value]) -> Op:
        """A copy of `op` that reads other values, also inside its regions."""
        copy = self.clone(op, ())
        for reader in (copy, *copy.nested_ops()):
            for position, operand in enumerate(reader.operands):
                if operand in renames:
                    reader.raw.operands[position] = renames[operand].raw
        return copy

    def _adopt(self, raw: Any) -> Op:
        self.module.changed(raw.block)
        self.created.append(self.module.op(raw))
        return self.created[-1]

    def _emit(
        self, name: str, operands: Sequence[Value], result: TensorType, **attrs: Any
    ) -> Value:
        return self.create(f"stablehlo.{name}", operands, [result], attrs).result

    # Constants.

    def constant(self, array: Array) -> Value:
        return self._emit("constant", [], TensorType(array.shape, array.dtype), value=array)

    def scalar(self, number: float, dtype: DType) -> Value:
        return self.constant(np.asarray(number).astype(dtype))

    def full(self, tensor: TensorType, number: float) -> Value:
        return self.broadcast(self.scalar(number, tensor.dtype), tensor.shape, ())

    def iota(self, tensor: TensorType, dim: int) -> Value:
        return self._emit("iota", [], tensor, iota_dimension=dim)

    # Elementwise ops. A number stands for a tensor that is filled with it.

    def elementwise(self, name: str, first: Value, *others: Value | float) -> Value:
        """A StableHLO op whose operands and result have one type, such as `add`."""
        return self._emit(name, [first, *(self._like(first, x) for x in others)], first.type)

    def compare(self, direction: str, lhs: Value, rhs: Value | float) -> Value:
        return self._emit(
            "compare",
            [lhs, self._like(lhs, rhs)],
            lhs.type.with_dtype(BOOL),
            comparison_direction=Assembly(f"#stablehlo<comparison_direction {direction}>"),
        )

    def select(self, condition: Value, on_true: Value | float, on_false: Value | float) -> Value:
        model = next(branch for branch in (on_true, on_false) if isinstance(branch, Value))
        branches = [self._like(model, on_true), self._like(model, on_false)]
        return self._emit("select", [condition, *branches], model.type)

    def convert(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self._emit("convert", [x], x.type.with_dtype(dtype))

    def bitcast(self, x: Value, dtype: DType) -> Value:
        """To a type of the same width."""
        return self._emit("bitcast_convert", [x], x.type.with_dtype(dtype))

    def reduce_precision(self, x: Value, mantissa_bits: int, exponent_bits: int = 8) -> Value:
        """Rounds an f32 tensor. By default it keeps f32's range."""
        bits = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}
        attrs = {name: Assembly(f"{count} : i32") for name, count in bits.items()}
        return self._emit("reduce_precision", [x], x.type, **attrs)

    def _like(self, model: Value, x: Value | float) -> Value:
        return x if isinstance(x, Value) else self.full(model.type, x)

    # Shapes.

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        result = x.type.with_shape(shape)
        return x if result == x.type else self._emit("reshape", [x], result)

    def transpose(self, x: Value, permutation: Iterable[int]) -> Value:
        permutation = tuple(permutation)
        if permutation == tuple(range(x.rank)):
            return x
        result = x.type.with_shape(x.shape[dim] for dim in permutation)
        return self._emit("transpose", [x], result, permutation=permutation)

    def untranspose(self, x: Value, permutation: Sequence[int]) -> Value:
        """Undoes `transpose` with that permutation."""
        return self.transpose(x, map(permutation.index, range(x.rank)))

    def broadcast(self, x: Value, shape: Iterable[int], dims: Iterable[int] | None = None) -> Value:
        """Without `dims`, the rank stays and dimensions of size one grow."""
        unmoved = tuple(range(x.rank))
        result, dims = x.type.with_shape(shape), unmoved if dims is None else tuple(dims)
        if result == x.type and dims == unmoved:
            return x
        return self._emit("broadcast_in_dim", [x], result, broadcast_dimensions=dims)

    def slice(
        self,
        x: Value,
        starts: Sequence[int],
        limits: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> Value:
        strides = strides or (1,) * x.rank
        result = x.type.with_shape(len(r) for r in map(range, starts, limits, strides))
        if result == x.type:
            return x
        bounds = {"start_indices": tuple(starts), "limit_indices": tuple(limits)}
        return self._emit("slice", [x], result, **bounds, strides=tuple(strides))

    def slice_along(self, x: Value, kept: Mapping[int, range]) -> Value:
        """Keep those indices of some dimensions, and all of the others."""
        ranges = [kept.get(dim, range(size)) for dim, size in enumerate(x.shape)]
        starts, limits = [r.start for r in ranges], [r.stop for r in ranges]
        return self.slice(x, starts, limits, [r.step for r in ranges])

    def slice_to(self, x: Value, shape: Sequence[int]) -> Value:
        """Keep the start of each dimension."""
        return self.slice(x, (0,) * x.rank, shape)

    def dynamic_slice(self, x: Value, starts: Sequence[Value | int], shape: Sequence[int]) -> Value:
        operands, result = [x, *self._indices(starts)], x.type.with_shape(shape)
        return self._emit("dynamic_slice", operands, result, slice_sizes=result.shape)

    def update(self, x: Value, part: Value, starts: Sequence[Value | int]) -> Value:
        """`x`, with `part` written over it from those indices on."""
        return self._emit("dynamic_update_slice", [x, part, *self._indices(starts)], x.type)

    def part_at(self, x: Value, dim: int, start: Value, count: int) -> Value:
        """A `dynamic_slice` of one dimension."""
        starts = with_entry([self.scalar(0, start.dtype)] * x.rank, dim, start)
        return self.dynamic_slice(x, starts, with_entry(x.shape, dim, count))

    def update_at(self, x: Value, part: Value, dim: int, start: Value) -> Value:
        """The mirror of `part_at`."""
        return self.update(x, part, with_entry([self.scalar(0, start.dtype)] * x.rank, dim, start))

    def take(self, x: Value, indices: Value, dim: int) -> Value:
        """Indexes one dimension. Those before it are batch dimensions, in both tensors."""
        batch, rest = list(range(dim)), x.shape[dim + 1 :]
        numbers = Assembly(
            f"#stablehlo.gather<offset_dims = {[indices.rank + i for i in range(len(rest))]}, "
            f"collapsed_slice_dims = [{dim}], operand_batching_dims = {batch}, "
            f"start_indices_batching_dims = {batch}, start_index_map = [{dim}], "
            f"index_vector_dim = {indices.rank}>"
        )
        result, sizes = x.type.with_shape(indices.shape + rest), (1,) * (dim + 1) + rest
        return self._emit(
            "gather", [x, indices], result, dimension_numbers=numbers, slice_sizes=sizes
        )

    def put(
        self, x: Value, indices: Value, updates: Value, dim: int, combiner: str | None
    ) -> Value:
        """The mirror of `take`. Without a `combiner` it overwrites, and no index may repeat."""
        batch = list(range(dim))
        numbers = Assembly(
            f"#stablehlo.scatter<update_window_dims = {list(range(indices.rank, updates.rank))}, "
            f"inserted_window_dims = [{dim}], input_batching_dims = {batch}, "
            f"scatter_indices_batching_dims = {batch}, scatter_dims_to_operand_dims = [{dim}], "
            f"index_vector_dim = {indices.rank}>"
        )
        attrs = {"scatter_dimension_numbers": numbers, "unique_indices": not combiner}
        op = self.create("stablehlo.scatter", [x, indices, updates], [x.type], attrs, regions=1)
        scalars = [x.type.with_shape(())] * 2
        self.fill_region(
            op, 0, scalars, lambda a, b: [self.elementwise(combiner, a, b) if combiner else b]
        )
        return op.result

    def reverse(self, x: Value, dim: int | tuple[int, ...]) -> Value:
        return self._emit(
            "reverse", [x], x.type, dimensions=(dim,) if isinstance(dim, int) else dim
        )

    def _indices(self, starts: Sequence[Value | int]) -> list[Value]:
        return [x if isinstance(x, Value) else self.scalar(x, I32) for x in starts]

    def concatenate(self, parts: Sequence[Value], dim: int) -> Value:
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        joined = parts[0].type.with_shape(shape)
        return (
            parts[0] if len(parts) == 1 else self._emit("concatenate", parts, joined, dimension=dim)
        )

    def stack(self, parts: Iterable[Value], dim: int) -> Value:
        """Along a new dimension."""
        rows = [self.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:])) for x in parts]
        return self.concatenate(rows, dim)

    def pad(
        self,
        x: Value,
        low: Sequence[int],
        high: Sequence[int],
        interior: Sequence[int] | None = None,
        fill: Value | float = 0,
    ) -> Value:
        interior = interior or (0,) * x.rank
        if not any((*low, *high, *interior)):
            return x
        shape = (
            before + size + max(size - 1, 0) * between + after
            for size, before, after, between in zip(x.shape, low, high, interior, strict=True)
        )
        return self._emit(
            "pad",
            [x, fill if isinstance(fill, Value) else self.scalar(fill, x.dtype)],
            x.type.with_shape(shape),
            edge_padding_low=tuple(low),
            edge_padding_high=tuple(high),
            interior_padding=tuple(interior),
        )

    def pad_along(self, x: Value, amounts: Mapping[int, tuple[int, int, int]]) -> Value:
        """Put zeros before, after and between the elements of some dimensions."""
        low, high, interior = zip(*(amounts.get(d, (0, 0, 0)) for d in range(x.rank)), strict=True)
        return self.pad(x, low, high, interior)

    def pad_to(self, x: Value, shape: Sequence[int], fill: Value | float = 0) -> Value:
        """Pad the end of each dimension."""
        high = [new - old for new, old in zip(shape, x.shape, strict=True)]
        return self.pad(x, (0,) * x.rank, high, fill=fill)

    # Reductions and products.

    def reduce(self, combiner: str, x: Value, dims: Iterable[int]) -> Value:
        """Reduce with `add`, `or`, `and` or `maximum`."""
        dims = tuple(sorted(dims))
        if not dims:
            return x
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        init = self.scalar({"add": 0, "or": 0, "and": 1, "maximum": lowest}[combiner], x.dtype)
        result = x.type.with_shape(size for dim, size in enumerate(x.shape) if dim not in dims)
        op = self.create("stablehlo.reduce", [x, init], [result], {"dimensions": dims}, regions=1)
        self.fill_region(op, 0, [init.type] * 2, lambda a, b: [self.elementwise(combiner, a, b)])
        return op.result

    def cumulative_sum(self, x: Value) -> Value:
        """Along the last dimension, in the form that XLA turns into a tree of sums."""
        zero, length = self.scalar(0, x.dtype), x.shape[-1]
        attrs = {
            "window_dimensions": (1,) * (x.rank - 1) + (length,),
            "padding": np.array([(0, 0)] * (x.rank - 1) + [(length - 1, 0)], np.int64),
        }
        op = self.create("stablehlo.reduce_window", [x, zero], [x.type], attrs, regions=1)
        self.fill_region(op, 0, [zero.type] * 2, lambda a, b: [self.elementwise("add", a, b)])
        return op.result

    def top_k(self, x: Value, k: int) -> Sequence[Value]:
        """The values and indices of the largest along the last dimension, the first of equals."""
        values = x.type.with_shape((*x.shape[:-1], k))
        return self.create("chlo.top_k", [x], [values, values.with_dtype(I32)], {"k": k}).results

    def dot(
        self, lhs: Value, rhs: Value, dims: DotDims, dtype: DType, precision_of: Op | None = None
    ) -> Value:
        asked = precision_config(precision_of) if precision_of else ()
        precisions = [Assembly(f"#stablehlo<precision {name}>") for name in asked]
        shape = [lhs.shape[dim] for dim in dims.lhs_batch + dims.lhs_free(lhs.rank)]
        shape += [rhs.shape[dim] for dim in dims.rhs_free(rhs.rank)]
        return self._emit(
            "dot_general",
            [lhs, rhs],
            TensorType(tuple(shape), dtype),
            dot_dimension_numbers=dims.to_attribute(self.module.context),
            **({"precision_config": precisions} if asked else {}),
        )

    def convolution_like(
        self,
        model: Op,
        lhs: Value,
        rhs: Value,
        result: TensorType,
        dims: ConvDims | None = None,
        window: Window | None = None,
    ) -> Value:
        """A convolution with the groups and precision of `model`, and whatever is not given."""
        attrs: dict[str, Any] = {}
        if dims is not None:
            attrs["dimension_numbers"] = dims.to_attribute(self.module.context)
        if window is not None:
            attrs |= {
                "window_strides": window.strides,
                "padding": np.array(window.padding, np.int64).reshape(-1, 2),
                "lhs_dilation": window.lhs_dilation,
                "rhs_dilation": window.rhs_dilation,
                "window_reversal": mlir.DenseBoolArrayAttr.get(
                    list(window.reversal), self.module.context
                ),
            }
        return self.clone(model, [lhs, rhs], [result], attrs).result

    # Control flow and functions.

    def barrier(self, *values: Value, attrs: Mapping[str, Any] | None = None) -> Sequence[Value]:
        """An optimization barrier: the same values, but XLA can't see how they were made."""
        types = [value.type for value in values]
        return self.create("stablehlo.optimization_barrier", values, types, attrs).results

    def if_else(
        self,
        condition: Value,
        results: Sequence[TensorType],
        on_true: BodyBuilder,
        on_false: BodyBuilder,
        attrs: Mapping[str, Any] | None = None,
    ) -> Sequence[Value]:
        op = self.create("stablehlo.if", [condition], results, attrs, regions=2)
        self.fill_region(op, 0, [], on_true)
        self.fill_region(op, 1, [], on_false)
        return op.results

    def while_loop(
        self,
        initial: Sequence[Value],
        condition: BodyBuilder,
        body: BodyBuilder,
        attrs: Mapping[str, Any] | None = None,
    ) -> Sequence[Value]:
        types = [value.type for value in initial]
        op = self.create("stablehlo.while", initial, types, attrs, regions=2)
        self.fill_region(op, 0, types, condition)
        self.fill_region(op, 1, types, body)
        return op.results

    def counted_loop(
        self,
        turns: Value | int,
        initial: Sequence[Value],
        body: BodyBuilder,
        attrs: Mapping[str, Any] | None = None,
    ) -> Sequence[Value]:
        """`body` takes the turn's index and then the state, and gives the next state."""

        def turn(index: Value, *state: Value) -> list[Value]:
            following = body(index, *state)
            return [self.elementwise("add", index, 1), *following]

        start = [self.scalar(0, I32), *initial]
        return self.while_loop(start, lambda i, *_: [self.compare("LT", i, turns)], turn, attrs)[1:]

    def tiled_loop(
        self, shape: Sequence[int], tile: Sequence[int], initial: Sequence[Value], body: BodyBuilder
    ) -> Sequence[Value]:
        """A turn for each tile of a shape. `body` takes the tile's starts, and then the state."""
        counts = [math.ceil(size / part) for size, part in zip(shape, tile, strict=True)]

        def start(index: Value, dim: int) -> Value:
            if counts[dim] == 1:
                return self.scalar(0, I32)
            place = self.elementwise("divide", index, math.prod(counts[dim + 1 :]))
            place = self.elementwise("remainder", place, counts[dim])
            return self.elementwise("multiply", place, tile[dim])

        def turn(index: Value, *state: Value) -> Sequence[Value]:
            return body([start(index, dim) for dim in range(len(shape))], *state)

        return self.counted_loop(math.prod(counts), initial, turn, {OWN_REGION: True})

    def function(self, name: str, arguments: Sequence[TensorType], body: BodyBuilder) -> str:
        """Add a private function. Gives its symbol, which is `name` made unique."""
        return self._function(name, arguments, body)[0]

    def _function(
        self, name: str, arguments: Sequence[TensorType], body: BodyBuilder
    ) -> tuple[str, Block]:
        taken = mlir.SymbolTable(self.module.raw.operation)
        suffixes = self._suffixes.setdefault(name, itertools.count())
        candidates = (f"{name}_{n}" if n else name for n in suffixes)
        symbol = next(candidate for candidate in candidates if candidate not in taken)
        with self._inside(self.module.raw.body):
            attrs = {"sym_name": symbol, "sym_visibility": "private"}
            op = self.create("func.func", [], [], attrs, regions=1)
        block = self.fill_region(op, 0, arguments, body, "func.return")
        assert isinstance(op, Function)
        op.update_signature()
        return symbol, block

    def call(self, symbol: str, operands: Sequence[Value], results: Sequence[TensorType]) -> Op:
        return self.create("func.call", operands, results, {"callee": attributes.symbol(symbol)})

    def composite(
        self,
        name: str,
        version: int,
        operands: Sequence[Value],
        options: Mapping[str, Any],
        decomposition: BodyBuilder,
    ) -> Sequence[Value]:
        symbol, body = self._function(name, [operand.type for operand in operands], decomposition)
        results = [value.type for value in body.returned]
        attrs = {
            "name": name,
            "version": Assembly(f"{version} : i32"),
            "composite_attributes": options,
            "decomposition": attributes.symbol(symbol),
        }
        return self.create("stablehlo.composite", operands, results, attrs).results
