"""Finds the line whose lower precision has changed a result."""

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from stablehlo_passes.framework.report import Entry, Report
from stablehlo_passes.framework.target import Target
from stablehlo_passes.ir import Module
from stablehlo_passes.runtime import primitive, progress
from stablehlo_passes.runtime.for_cpu import adapt_for
from stablehlo_passes.runtime.session import Session


class Bisection:
    def __init__(self) -> None:
        # Every search starts with the same program, and ends there if another pass is at fault.
        self._program = functools.lru_cache(1)(_PartlyRewritten)

    def first_to_differ(
        self,
        jaxpr: Any,
        operands: Sequence[Any],
        report: Report,
        differs: Callable[[Sequence[Any]], bool],
    ) -> Entry | None:
        """Of the rewrites that lower precision, the first with which the results differ."""
        last_entries: dict[int, Entry] = {}

        def differs_after(count: int) -> bool:
            program = self._program(jaxpr, report.pipeline, report.target, count)
            with progress.step(f"looking for the cause, with {count} rewrite(s)"):
                results = program.run(*operands)
            last_entries[count] = program.rewrites[:count][-1] if program.rewrites else entries[0]
            return differs(results)

        entries = report.rewrites()
        counts = [count for count, entry in enumerate(entries, start=1) if _lowers_an_op(entry)]
        if not counts or not differs_after(counts[-1]):
            return None
        first = bisect.bisect_left(counts, True, hi=len(counts) - 1, key=differs_after)
        return last_entries[counts[first]]


def cause_in_words(entry: Entry, result: str) -> str:
    return (
        f"{entry.place or entry.pass_name}: note: {result} goes wrong with this {entry.message}; "
        'to keep it in f32, put it under jax.default_matmul_precision("highest")'
    )


class _PartlyRewritten:
    def __init__(self, jaxpr: Any, pipeline: str, target: str, count: int) -> None:
        self.rewrites: list[Entry] = []

        def transform(copy_module: Callable[[], Module], site: primitive.Site) -> Module:
            session = Session(pipeline, Target.parse(target), max_rewrites=count, estimates=False)
            module, report = session.rewrite(copy_module)
            adapt_for(site.platforms, module)
            self.rewrites = report.rewrites()
            return module

        self.run = jax.jit(lambda *operands: primitive.call_in_place_of(jaxpr, operands, transform))


def _lowers_an_op(entry: Entry) -> bool:
    """Unlike the entries that count stored values, which follow from these."""
    return entry.lowers_precision and bool(entry.rounding and entry.rounding.operands_of)
