"""Counts the host memory that a rank's weights and moments take once they are carved from pinned slabs."""

from collections import Counter
from typing import NamedTuple

from sapwood._plan.plan import Plan
from sapwood._planner.optimizer_state import TrainedCounts, optimizer_state_bytes
from sapwood._planner.param_stats import Params, ParamStats
from sapwood._planner.shares import RankShare, local_sizes
from sapwood._runtime.pinned import slabs_for


class _TensorCounts(NamedTuple):
    """How many tensors a rank has of each size in bytes."""

    weights: Counter[int]  # that train
    moments: Counter[int]


def unused_in_slabs(stats: ParamStats, optimizer: str, plan: Plan, share: RankShare) -> int:
    """Returns the pinned bytes that no tensor fills, in the slabs of a save's copy and of offloaded moments."""
    layout = plan.layout
    offloads = plan.offloads("optimizer")

    def compute() -> int:
        weights, moments = _tensor_counts(stats, optimizer, plan, share)
        if offloads:  # a save's copy of moments that are on the host already isn't pinned
            return _unused(weights) + _unused(moments)
        return _unused(weights + moments)

    sharding = (layout.tensor, layout.weight_shards, layout.expert)
    return stats.cached(("slabs", share.blocks, sharding, optimizer, plan.trained_dtype, offloads), compute)


def _unused(counts: Counter[int]) -> int:
    filled = sum(size * count for size, count in counts.items())
    return sum(slab.size for slab in slabs_for(counts)) - filled


def _tensor_counts(stats: ParamStats, optimizer: str, plan: Plan, share: RankShare) -> _TensorCounts:
    """Lists a rank's tensors. An 8-bit moment's codes and scales count as one."""
    counts = _TensorCounts(Counter(), Counter())

    def add(params: Params, copies: int, is_in_a_block: bool) -> None:
        moments = 1 if optimizer == "muon" and is_in_a_block else 2
        for param in params:
            sizes = local_sizes(param, plan)
            trained = TrainedCounts(sizes.trained, sizes.trained_matrices, 0 if is_in_a_block else sizes.trained)
            state_bytes = optimizer_state_bytes(optimizer, plan.trained_itemsize, trained)
            counts.weights[int(sizes.trained * plan.trained_itemsize)] += copies
            counts.moments[int(state_bytes / moments)] += copies * moments

    for kind, count in share.counts.items():
        add(stats.kinds[kind], count, is_in_a_block=True)
    if share.embedding.trained or share.tied.trained:
        add(stats.embedding, 1, is_in_a_block=False)
    if share.blocks.has_embedding:
        add(stats.before_blocks, 1, is_in_a_block=False)
    if share.blocks.has_head:
        add(stats.after_blocks, 1, is_in_a_block=False)
    return counts
