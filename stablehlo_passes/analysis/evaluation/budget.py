"""Limits on the memory and the time that an evaluation takes."""

import math
from collections.abc import Iterable

from stablehlo_passes.errors import Declined

STEP_COST = 1 << 13
"""Interpreting one op takes about as long as computing this many elements."""


class Budget:
    """Work is counted in elements computed. An op pays before it computes."""

    def __init__(self, max_elements: int, max_work: int) -> None:
        self.max_elements = max_elements
        self.work_left = max_work

    def allocate(self, shape: Iterable[int], cost: int = 1) -> None:
        """Pay for an array in which each element takes `cost` units of work."""
        size = math.prod(shape)
        if size > self.max_elements:
            raise Declined(f"it needs an array of {size:,} elements, over {self.max_elements:,}")
        self.spend(size * cost)

    def spend(self, work: int) -> None:
        if work > self.work_left:
            raise Declined("it is over the budget for work")
        self.work_left -= work
