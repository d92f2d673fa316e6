"""Times programs against each other."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from stablehlo_passes.runtime import progress

Key = TypeVar("Key", bound=Hashable)

_MAX_CALLS_PER_ROUND = 1000


@dataclass(frozen=True)
class Timing:
    rounds: tuple[float, ...]
    """Seconds for one call, in each round."""

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """Half the range of the rounds, relative to their median."""
        return (max(self.rounds) - min(self.rounds)) / 2 / self.median

    def __str__(self) -> str:
        return f"{self.median * 1e3:.3f} ms ±{self.spread:.1%}"


def time_interleaved(
    calls: Mapping[Key, Callable[[], Any]], rounds: int = 7, seconds_per_round: float = 0.1
) -> dict[Key, Timing]:
    """Take turns, each round starting with another call, so that a drifting clock favours none."""
    counts = {}
    for key, call in calls.items():
        _seconds_per_call(call, 1)  # It may compile.
        count = round(seconds_per_round / _seconds_per_call(call, 2))
        counts[key] = min(max(count, 2), _MAX_CALLS_PER_ROUND)
    keys = list(calls)
    times: dict[Key, list[float]] = {key: [] for key in keys}
    for turn in range(rounds):
        start = turn % len(keys)
        with progress.step(f"timing, round {turn + 1} of {rounds}"):
            for key in keys[start:] + keys[:start]:
                times[key].append(_seconds_per_call(calls[key], counts[key]))
    return {key: Timing(tuple(seconds)) for key, seconds in times.items()}


def _seconds_per_call(call: Callable[[], Any], count: int) -> float:
    """One call is kept in flight, which hides dispatch without piling up results."""
    start = time.perf_counter()
    previous = None
    for _ in range(count):
        current = call()
        jax.block_until_ready(previous)
        previous = current
    jax.block_until_ready(previous)
    return (time.perf_counter() - start) / count
