"""Chooses which collectives run beside matmuls and what is in FP8, and lists what that affects in a block."""

from dataclasses import replace
from typing import NamedTuple

from sapwood._config.values import Auto
from sapwood._models.causal_lm import Feature
from sapwood._models.nn.layers import Projection
from sapwood._parallel.tensor import gathers_in_halves, scatters_in_halves
from sapwood._plan.plan import Plan
from sapwood._planner.hardware import Hardware
from sapwood._planner.param_stats import ParamStats


class BlockOverlaps(NamedTuple):
    """What the overlaps and the experts' precision affect in one block. FLOPs are a node's, forward and backward."""

    halved_collectives: int = 0  # how many of tensor parallelism's in a forward pass can be taken in halves
    ends_in_halves: bool = False  # whether the last of them ends the block
    halved_flops: float = 0  # of the projections beside those
    shared_flops: float = 0  # of the shared expert
    routed_flops: float = 0  # of the routed experts


def block_overlaps(stats: ParamStats, kind: int) -> BlockOverlaps:
    """Returns what the overlaps affect in a block of this kind."""
    if not stats.model.supports(Feature.DIVIDED_LAYERS):
        return BlockOverlaps()
    return stats.cached((BlockOverlaps, kind), lambda: _describe_block(stats, kind))


def _describe_block(stats: ParamStats, kind: int) -> BlockOverlaps:
    block = stats.model.blocks[kind]
    halved = []  # for each collective, the projections beside it
    for sublayer in block.sublayers:
        if sublayer.is_split_by(stats.splits) and gathers_in_halves(sublayer):
            halved.append(sublayer.colwise)
        if sublayer.is_split_by(stats.splits) and scatters_in_halves(sublayer):
            halved.append(sublayer.rowwise)
    ends_in_halves = stats.block_traffic[kind].ends_with_a_scatter and scatters_in_halves(block.sublayers[-1])
    overlaps = BlockOverlaps(len(halved), ends_in_halves, sum(map(_flops, halved)))

    moe = block.layer.moe
    if not moe:
        return overlaps
    mixture = block.child("moe")
    overlaps = overlaps._replace(routed_flops=moe.top_k * _flops(mixture.stacks))
    if not moe.shared_size:
        return overlaps
    shared = mixture.child("shared_experts")
    return overlaps._replace(shared_flops=_flops(shared.colwise + shared.rowwise))


def _flops(projections: list[Projection]) -> int:
    return sum(projection.flops(needs_grad=True) for projection in projections)


def with_overlaps(plan: Plan, asked: bool | Auto, hardware: Hardware, stats: ParamStats) -> Plan:
    """Returns the plan with the overlaps and the uses of FP8 that its layout and the hardware allow.

    `asked` is `parallel.overlap`. On a CPU, collectives take the same cores as matmuls, so `auto` overlaps nothing.
    """
    layout = plan.layout
    is_cpu = hardware.kind == "cpu"
    overlaps = not is_cpu if asked == "auto" else asked
    blocks = [block_overlaps(stats, kind) for kind in stats.kinds]
    # PyTorch's grouped FP8 kernel is built for Hopper alone. A CPU emulates it.
    has_grouped_fp8 = is_cpu or hardware.architecture == "Hopper"
    is_sharded = layout.weight_shards > 1 or (layout.expert > 1 and layout.expert_shards > 1)
    # Rowwise scales need two casts of a weight, which are as many bytes as bf16.
    gathers_fp8 = plan.precision == "fp8" and stats.trains_all and is_sharded
    return replace(
        plan,
        overlaps_tensor=overlaps and layout.tensor > 1 and any(block.halved_collectives for block in blocks),
        overlaps_experts=overlaps and layout.expert > 1 and any(block.shared_flops for block in blocks),
        is_overlap_required=asked is True,
        gathers_fp8=gathers_fp8,
        fp8_experts=plan.is_fp8 and stats.model.config.has_experts and has_grouped_fp8,
    )
