"""Computes an attention a chunk at a time, so that the scores are never stored whole.

The chunks are written out one after the other, because a loop inside the guard would make the host
wait. Only scores that no GPU could hold, and that `jax.jit` therefore can't run, get a loop.
"""

import math
from collections.abc import Callable, Sequence

from stablehlo_passes.analysis.axes import Axis, Labelled, flatten
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder, spread
from stablehlo_passes.composites.attention.roles import Roles
from stablehlo_passes.ir import Value
from stablehlo_passes.ir.effects import OWN_REGION
from stablehlo_passes.ir.ops import Function
from stablehlo_passes.ir.types import F32, I32

_FEW_SCORES = 1 << 21
"""Up to this many take too little memory to be worth the compile time of several chunks."""
_USUAL_CHUNKS = 4
"""A chunk has up to four tensors of f32 scores, so with four it needs less than the original."""
_MOST_CHUNKS_BESIDE_A_LARGE_RESULT = 12
_MOST_SCORES_IN_A_CHUNK = 1 << 28
_MOST_CHUNKS_WRITTEN_OUT = 32

Part = Callable[[Labelled], Labelled]
"""Takes a chunk's part of any tensor."""
Compute = Callable[[LabelledBuilder, Part], Sequence[Labelled]]
"""Gives a chunk's part of each result that has the axis, and its share of the sum of any other."""


def in_chunks(
    b: LabelledBuilder, roles: Roles, like: Sequence[Labelled], compute: Compute
) -> Sequence[Labelled]:
    """The results have the axes of those in `like`."""
    scores = b.size(flatten(roles.scores))
    if scores <= _FEW_SCORES or not roles.queries:
        return compute(b, lambda x: x)
    wanted = max(_fewest_chunks(b, scores, like), math.ceil(scores / _MOST_SCORES_IN_A_CHUNK))
    axis, plain = _axis_to_cut(b, roles, wanted), b.plain
    length = b.size((axis,))
    size = math.ceil(length / wanted)
    count, rest = divmod(length, size)
    layouts = [spread(x.axes) for x in like]

    def advance(size: int, start: Value, *so_far: Value) -> Sequence[Value]:
        inner = b.resized({axis: size})
        parts = compute(inner, lambda x: b.part(x, {axis: start}, inner))
        updated = []
        for old, part, layout in zip(so_far, parts, layouts, strict=True):
            new = inner.arrange(inner.convert(part, old.dtype), layout)
            if axis in flatten(layout):
                updated.append(plain.update(old, new, [start if axis in d else 0 for d in layout]))
            else:
                updated.append(plain.elementwise("add", old, new))
        # Without the barrier, XLA could work on all chunks at once.
        return plain.barrier(plain.elementwise("add", start, size), *updated)

    state: Sequence[Value] = [
        *plain.barrier(plain.scalar(0, I32)),  # The guard allows no copy to a known offset.
        *(
            plain.full(b.tensor_type(layout, x.value.dtype if axis in x.axes else F32), 0)
            for x, layout in zip(like, layouts, strict=True)
        ),
    ]
    if count > _MOST_CHUNKS_WRITTEN_OUT:
        state = plain.while_loop(
            state,
            lambda start, *_: [plain.compare("LT", start, count * size)],
            lambda *carried: advance(size, *carried),
            {OWN_REGION: True},
        )
    else:
        for _ in range(count):
            state = advance(size, *state)
    state = advance(rest, *state) if rest else state
    return list(map(Labelled, state[1:], layouts))


def _axis_to_cut(b: LabelledBuilder, roles: Roles, count: int) -> Axis:
    """The batch or the heads if they give that many chunks, since each chunk of the queries needs
    copies of all of k and v, and adds to all of their gradients.
    """
    for axis in (*roles.batch, *roles.key_heads):
        if (length := b.size((axis,))) % count == 0 or length >= count * count:
            return axis
    return max(roles.queries, key=lambda axis: axis.size)


def _fewest_chunks(b: LabelledBuilder, scores: int, like: Sequence[Labelled]) -> int:
    """XLA may have kept the original's scores in the buffer of a result, such as the logits.

    A branch can't borrow that buffer. So there, a chunk's scores are about as large as the output.
    """
    functions = (op for op in b.plain.module.body.ops if isinstance(op, Function) and op.is_public)
    returned = (x for op in functions for body in op.regions for x in body.returned if x.is_static)
    if len(like) > 1 or all(
        x.type.nbytes < scores * like[0].value.dtype.itemsize for x in returned
    ):
        return _USUAL_CHUNKS
    wanted = scores // max(like[0].value.type.size, 1)
    return min(max(wanted, _USUAL_CHUNKS), _MOST_CHUNKS_BESIDE_A_LARGE_RESULT)
