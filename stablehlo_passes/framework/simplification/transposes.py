"""Cancels transposes across the ops that lie between them.

    transpose(relu(transpose(x, p)), inverse(p))  ==  relu(x)

A whole region is rebuilt in a better order of axes, and wrapped in transposes that the local rules
then merge with those on its border.
"""

import graphlib
from collections.abc import Iterable, Iterator

from stablehlo_passes.framework.simplification import reordering
from stablehlo_passes.framework.simplification.regions import Plan, Region
from stablehlo_passes.ir import Op, Rewriter, Value
from stablehlo_passes.ir.ops import Reduce, Transpose


def cancel_transposes(transposes: Iterable[Transpose], rewriter: Rewriter) -> tuple[int, bool]:
    """Gives the number of regions rebuilt, and whether one of those tried ends at a wall.

    Run the local rules before calling this again.
    """
    unmerged: set[Op] = set()
    rebuilt, met_a_wall = 0, False
    for region in _regions_beside(transposes, through_walls=False):
        met_a_wall |= bool(region.walls)
        if unmerged.isdisjoint(region.border) and (plan := region.best_plan()):
            _rebuild(plan, rewriter)
            unmerged.update(region.border, rewriter.created)
            rewriter.commit()
            rebuilt += 1
    return rebuilt, met_a_wall


def walls_between(transposes: Iterable[Transpose]) -> Iterator[Op]:
    """For each region whose transposes would cancel but for its walls, the first of those."""
    for region in _regions_beside(transposes, through_walls=True):
        if region.walls and region.best_plan():
            yield next(iter(region.walls))


def _regions_beside(transposes: Iterable[Transpose], through_walls: bool) -> Iterator[Region]:
    seen: set[Value] = set()
    for transpose in transposes:
        for seed in () if transpose.is_erased else (transpose.operand, transpose.result):
            if seed not in seen and not transpose.is_erased and transpose.is_static:
                region = Region(seed, transpose.block, through_walls)
                seen.update(region.users)
                yield region


def _rebuild(plan: Plan, rewriter: Rewriter) -> None:
    moved: dict[Value, Value] = {}
    restored: dict[Value, Value] = {}
    inputs = {op: [x.producer for x in op.operands if x.producer in plan] for op in plan}
    for op in graphlib.TopologicalSorter(inputs).static_order():
        orders = plan[op]
        rewriter.insert_before(op)
        operands = [
            moved.get(x) or (rewriter.transpose(x, orders.operands) if x.rank else x)
            for x in op.operands
        ]
        results = reordering.rebuild(rewriter, op, operands, orders)
        for old, new in zip(op.results, results, strict=True):
            restored[old] = rewriter.untranspose(new, orders.results)
            if not isinstance(op, Reduce):
                moved[old] = new
    rewriter.replace_values(restored)
