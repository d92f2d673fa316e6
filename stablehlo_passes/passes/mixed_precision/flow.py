"""A module's dataflow as one graph, which runs through loops, branches, shards and calls."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from stablehlo_passes.ir import Block, Module, Op, Value, annotations, traits, types
from stablehlo_passes.ir.effects import ops_outside_own_decompositions
from stablehlo_passes.ir.graph import Use
from stablehlo_passes.ir.handovers import handovers
from stablehlo_passes.ir.ops import Compare, Constant, Function, Product, combiner_of
from stablehlo_passes.ir.precision import has_type
from stablehlo_passes.ir.sharding import ShardMap
from stablehlo_passes.ir.traits import BOUNDARIES, PRODUCTS
from stablehlo_passes.ir.types import F32, DType
from stablehlo_passes.ir.walks import reach

SUMS = ("add", "subtract")
SUMS_OVER_DEVICES = ("all_reduce", "reduce_scatter")

_UNCHANGING = traits.REORDERING | {"optimization_barrier"}
_PICKING = traits.MOVING | {annotations.CONSTRAINT, "abs", "clamp", "maximum", "minimum", "negate"}


@dataclass(eq=False)
class Node:
    """A value. A loop's result and the block arguments that carry it are one node."""

    values: list[Value]
    op: Op | None
    """The op that makes it or passes it on. None for a function's or a combiner's argument."""
    block: Block
    """The block of that op."""
    operands: list[Use] = field(default_factory=list)
    """For each of `inputs`, the operand through which it arrives."""
    inputs: list["Node"] = field(default_factory=list)
    users: list["Node"] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    is_generated: bool = False
    """Whether another pass wrote it out, in types that it chose with care."""

    def add_input(self, source: "Node", use: Use) -> None:
        self.operands.append(use)
        self.inputs.append(source)
        source.users.append(self)

    @property
    def maker(self) -> Op:
        assert self.op is not None
        return self.op

    @cached_property
    def kind(self) -> str:
        return self.op.short_name if self.op else "argument"

    @cached_property
    def is_f32(self) -> bool:
        return has_type(self.values[0], F32)

    @cached_property
    def is_float(self) -> bool:
        """Whether it is a float of any width, real or complex."""
        value = self.values[0]
        return value.is_static and (types.is_float(value.dtype) or value.dtype.kind == "c")

    @cached_property
    def size(self) -> int:
        return self.values[0].type.size if self.values[0].is_static else 0

    @cached_property
    def combiner(self) -> str | None:
        """The op that a reduction, a pooling or a collective combines with, such as `add`."""
        return combiner_of(self.op.regions[0]) if self.op and self.op.has_regions else None

    @cached_property
    def is_copy(self) -> bool:
        """Whether each element is one of its inputs', but for the sign.

        Rounding the inputs of such an op is the same as rounding its result.
        """
        if self.kind in ("reduce", "reduce_window"):
            return self.combiner in ("maximum", "minimum")
        return self.kind in _PICKING or self.kind in BOUNDARIES

    @cached_property
    def may_change_type(self) -> bool:
        if self.op is None or self.is_generated or not self.is_f32 or self.op.wall:
            return False
        return all(x.values[0].is_static for x in self.inputs)

    @property
    def floats(self) -> list["Node"]:
        """Its inputs in f32, so without indices and conditions."""
        return [x for x in self.inputs if x.is_f32]

    @cached_property
    def number(self) -> float | None:
        """For a constant whose elements are all one real number, that number."""
        source = self.original
        if source.kind == "convert" and source.is_f32:
            source = source.inputs[0].original
        if isinstance(op := source.op, Constant) and (op.is_splat or source.size == 1):
            array = op.array
            if array is not None and array.size and array.dtype.kind != "c":
                return float(array.flat[0])
        return None

    @property
    def direction(self) -> str | None:
        return self.op.direction if isinstance(self.op, Compare) else None

    @property
    def factors(self) -> list["Node"]:
        """The operands by which it may scale another."""
        return {"multiply": self.inputs, "divide": self.inputs[1:]}.get(self.kind, [])

    @cached_property
    def square_of(self) -> "Node | None":
        """The value of which it is the square, or the Gram matrix."""
        if self.kind == "chlo.square" or (self.kind == "power" and self.inputs[1].number == 2):
            return self.inputs[0]
        if self.kind == "multiply" or self.is_product:
            lhs, rhs = self.inputs
            return lhs if lhs.original is rhs.original else None
        return None

    @property
    def is_scalar(self) -> bool:
        """Whether it is a single number, perhaps broadcast."""
        return self.original.size == 1

    @property
    def is_product(self) -> bool:
        return self.kind in PRODUCTS

    @property
    def converted_from(self) -> DType | None:
        source = self.inputs[0].values[0] if self.kind == "convert" else None
        return source.dtype if source and source.is_static else None

    @property
    def is_repeated(self) -> bool:
        """Whether it is a broadcast that makes a value larger."""
        return self.kind == "broadcast_in_dim" and self.size > self.inputs[0].size

    @property
    def is_invariant(self) -> bool:
        """Whether a loop carries it unchanged."""
        return self.kind == "while" and self.inputs[1] is self

    @property
    def is_carry(self) -> bool:
        """Whether a loop carries it, and changes it from one iteration to the next."""
        return self.kind == "while" and not self.is_invariant

    @cached_property
    def original(self) -> "Node":
        """The value that it is, in another shape or another place."""
        node = self
        while node.kind in _UNCHANGING or node.is_invariant:
            node = node.inputs[0]
        return node


class Flow:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.nodes: list[Node] = []
        """Every node, in the order of the program."""
        self.returned: list[Node] = []
        """What a function returns."""
        self._nodes: dict[Value, Node] = {}
        self._starts_of_loops: dict[Op, list[Node]] = {}
        self._functions = {f.symbol: f for f in module.body.ops if isinstance(f, Function)}
        bodies = [body for function in self._functions.values() for body in function.regions]
        for body in bodies:
            for argument in body.arguments:
                self._add([argument], None, body)
        ops = [op for function in self._functions.values() for op in function.nested_ops()]
        for op in ops:
            self._add_results(op)
        for op in ops:
            self._connect(op)
        given = set(ops_outside_own_decompositions(module))
        for node in self.nodes:
            node.is_generated = node.op is not None and node.op not in given
        self.products = [x for x in self.nodes if x.is_product and not x.is_generated]
        self.static_products = {
            x: x.op for x in self.products if isinstance(x.op, Product) and x.op.is_static
        }

    def __getitem__(self, value: Value) -> Node:
        return self._nodes[value]

    def of_kind(self, *kinds: str) -> list[Node]:
        return [node for node in self.nodes if node.kind in kinds]

    def computed_before(self, node: Node) -> list[Node]:
        """Its inputs. A loop's result depends on all that the loop is started with."""
        if node.is_carry:
            return self._starts_of_loops[node.maker]
        return [x for x in node.inputs if x is not node]

    @cached_property
    def in_dataflow_order(self) -> list[Node]:
        """Each node after its inputs, but for those that come round a loop."""
        ordered, seen = [], set()
        pending = [(node, False) for node in reversed(self.nodes)]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                ordered.append(node)
            elif node not in seen:
                seen.add(node)
                pending += [(node, True), *((x, False) for x in self.computed_before(node))]
        return ordered

    def most_on_a_path(self, counts: Callable[[Node], bool]) -> dict[Node, int]:
        """For each node, the most nodes that `counts` accepts on a path to it, ignoring cycles."""
        found: dict[Node, int] = {}
        for node in self.in_dataflow_order:
            found[node] = max((found.get(x, 0) for x in node.inputs), default=0) + counts(node)
        return found

    @cached_property
    def products_before(self) -> dict[Node, int]:
        return self.most_on_a_path(lambda node: node.is_product)

    def _add(self, values: list[Value], op: Op | None, block: Block) -> None:
        self.nodes.append(Node(values, op, block))
        self._nodes.update(dict.fromkeys(values, self.nodes[-1]))

    def _add_results(self, op: Op) -> None:
        block, arguments = op.block, [region.arguments for region in op.regions]
        if op.short_name == "while":
            for values in zip(op.results, *arguments, strict=True):
                self._add(list(values), op, block)
            return
        for result in op.results:
            self._add([result], op, block)
        for argument in (x for each in arguments for x in each):
            self._add([argument], op if op.name == ShardMap.NAME else None, block)

    def _connect(self, op: Op) -> None:
        operands = [self[x] for x in op.operands]
        for position, operand in enumerate(operands):
            operand.uses.append(Use(op, position))
        if op.name == "func.return":
            self.returned += operands
        elif op.short_name == "while":
            self._starts_of_loops[op] = operands
        # A loop hands each value to three places, which are one node here.
        ways = dict.fromkeys(
            (giver, tuple(self[x] for x in receivers))
            for giver, receivers in handovers(op, self._functions)
        )
        for giver, nodes in ways:
            for position, (value, node) in enumerate(zip(giver.operands, nodes, strict=True)):
                node.add_input(self[value], Use(giver, position))
        for result in () if ways else op.results:
            for position, source in enumerate(operands):
                self[result].add_input(source, Use(op, position))


def is_linear(node: Node) -> bool:
    """Whether it only copies, adds, or scales by a number. A broadcast does not count."""
    if node.is_copy:
        return not node.is_repeated
    return node.kind in ("add", "subtract", "scatter", "convert") or any(
        x.is_scalar or x.number is not None for x in node.factors
    )


def downstream(starts: Iterable[Node], enters: Callable[[Node], bool] | None = None) -> set[Node]:
    return set(reach(starts, lambda node: filter(enters, node.users)))


def upstream(starts: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """The starts and all behind them, up to and including the nodes that `passes` rejects."""
    return set(reach(starts, lambda node: node.inputs if passes(node) else ()))


def all_floats_behind(nodes: Iterable[Node]) -> set[Node]:
    """All that they are computed from, also behind products, but not behind an index or a mask."""
    return upstream(nodes, lambda node: node.is_float)


def float_inputs(nodes: Iterable[Node]) -> list[Node]:
    return [x for node in nodes for x in node.inputs if x.is_float]
