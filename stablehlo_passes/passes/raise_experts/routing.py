"""Gives each token a fixed number of slots for its chosen experts, and sorts the slots by expert.

A token that has chosen fewer gets some others too. Computing those is harmless, since the original
program did. So no choice needs care for repeated indices, or for those that are out of range.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from stablehlo_passes.analysis.axes import Axes, Axis, Labelled, size_of, without
from stablehlo_passes.analysis.labelled_builder import LabelledBuilder
from stablehlo_passes.analysis.slots import Slots, unravelled
from stablehlo_passes.ir import Builder
from stablehlo_passes.ir.sharding import shard_count
from stablehlo_passes.ir.types import F32, I32
from stablehlo_passes.passes.raise_experts.mixture import Level, Mixture
from stablehlo_passes.recognition.placement import Placement


@dataclass(frozen=True)
class Routing:
    """On a mesh, each device has slots for its own tokens and experts, and indices are local."""

    placement: Placement
    slots: Slots
    shards: Axis
    """One index for each device's share of the tokens."""
    starts: Labelled
    ends: Labelled
    """For each shard and expert, its slots."""
    picks: Axes
    """These number one token's slots."""
    slot_of_pick: Labelled
    slot_of_pair: Labelled
    """For a pair that is not chosen, it means nothing."""
    has_too_many: Labelled | None
    """Whether a token has chosen more than its slots hold. None if none ever can."""

    def on_one_device(self, bounds: Labelled) -> Labelled:
        """A device's share of `starts` or `ends`, which has only one shard."""
        return Labelled(bounds.value, tuple(without(dim, [self.shards]) for dim in bounds.layout))


def route(builder: Builder, mixture: Mixture, placement: Placement) -> Routing:
    outer, tokens, experts = LabelledBuilder(builder), mixture.tokens, mixture.experts
    by_token, by_expert = (
        tuple(mesh_axis for axis in axes for mesh_axis in placement.sharded.get(axis, ()))
        for axes in (tokens, experts)
    )
    numbers = {level.axes: outer.positions(level.axes) for level in mixture.levels}
    tensors = {choice: choice.x.in_window(builder) for choice in mixture.choices}

    def mask_of(b: LabelledBuilder, level: Level, local: Mapping[Labelled, Labelled]) -> Labelled:
        own = local[numbers[level.axes]]
        return b.either(*(choice.mask(b, local[tensors[choice]], own) for choice in level.choices))

    counts = [level.count for level in mixture.levels]
    counts[0] = min(counts[0], size_of(experts) // shard_count(by_expert))
    picks = (
        Axis(counts[0] * shard_count(by_expert), "pick"),
        *(Axis(n, "pick") for n in counts[1:]),
    )
    slot, shards = Axis(size_of(tokens + picks), "slot"), Axis(shard_count(by_token), "shard")
    added = {slot: by_token + by_expert, shards: by_token, picks[0]: by_expert}
    placement = replace(
        placement, sharded=placement.sharded | {a: m for a, m in added.items() if m}
    )

    def of_a_shard(b: LabelledBuilder, local: Mapping[Labelled, Labelled]) -> list[Labelled]:
        chosen: dict[Axes, Labelled] = {}
        for level, pick in zip(mixture.levels, picks, strict=True):
            mask = mask_of(b, level, local)
            for axes, index in chosen.items():
                mask = b.take(mask, axes, index)
            chosen[level.axes] = _top(b, mask, tokens + picks[: len(chosen)], level.axes, pick)
        return _sorted(b, chosen, tokens, picks, slot)

    inputs = [*tensors.values(), *numbers.values()]
    results = [(slot,)] * len(mixture.axes) + [(shards, *experts)] * 2
    results += [tokens + picks, tokens + experts]
    *coordinates, starts, ends, slot_of_pick, slot_of_pair = placement.per_shard(
        builder, inputs, [(axes, I32) for axes in results], of_a_shard
    )
    excesses = [
        _exceeds(outer, mask_of(outer, level, {x: x for x in inputs}), level)
        for level in mixture.levels
        if any(choice.may_be_more for choice in level.choices)
    ]
    has_too_many = outer.either(*excesses) if excesses else None
    slots = Slots(slot, dict(zip(mixture.axes, coordinates, strict=True)))
    return Routing(
        placement, slots, shards, starts, ends, picks, slot_of_pick, slot_of_pair, has_too_many
    )


def _exceeds(b: LabelledBuilder, mask: Labelled, level: Level) -> Labelled:
    count = b.reduce("add", b.convert(mask, I32), level.axes)
    return b.anywhere(b.compare("GT", count, level.count))


def _top(b: LabelledBuilder, mask: Labelled, given: Axes, among: Axes, pick: Axis) -> Labelled:
    """Different indices, among which are all where the mask holds."""
    scores = b.arrange(b.convert(mask, F32), (given, among))
    return Labelled(b.plain.top_k(scores, b.size((pick,)))[1], (given, (pick,)))


def _sorted(
    b: LabelledBuilder, chosen: Mapping[Axes, Labelled], tokens: Axes, picks: Axes, slot: Axis
) -> list[Labelled]:
    """A counting sort: each expert's slots follow those of the experts before it."""
    experts, expert = next(iter(chosen.items()))
    is_picked = b.reduce("or", b.compare("EQ", expert, b.positions(experts)), picks[:1])
    taken = b.multiply(b.convert(is_picked, I32), b.size(picks[1:]))
    sizes = b.reduce("add", taken, tokens)
    ends = b.cumulative_sum(sizes, experts)
    starts = b.subtract(ends, sizes)
    slot_of_pair = b.add(starts, b.subtract(b.cumulative_sum(taken, tokens), taken))
    slot_of_pick = b.add(b.take(slot_of_pair, experts, expert), b.positions(picks[1:]))
    every_pick = tokens + picks
    pick = b.put(b.positions(every_pick), (slot,), slot_of_pick, every_pick, combiner=None)
    coordinates = unravelled(b, b.divide(pick, b.size(picks)), tokens)
    for axes, index in chosen.items():
        coordinates |= unravelled(
            b, b.take(b.arranged(index, (every_pick,)), every_pick, pick), axes
        )
    in_order = (*tokens, *(axis for axes in chosen for axis in axes))
    return [*(coordinates[axis] for axis in in_order), starts, ends, slot_of_pick, slot_of_pair]
