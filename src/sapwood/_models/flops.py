"""Counts the useful FLOPs of the tuned decoder's forward and backward pass."""

import math
from collections import Counter
from typing import NamedTuple

from torch import Tensor

from sapwood._models.costs import Flops, LayerFlops
from sapwood._models.nn.blocks import Block
from sapwood._models.nn.mtp import MTPBlock
from sapwood._models.nn.sublayer import Mixer


def count_flops(
    before_blocks: int, blocks: list[Block], before_head: int, head_weight: Tensor, needs_grad: bool
) -> Flops:
    """Returns a model's FLOPs, given a node's before and after the blocks, and whether their input needs a gradient."""
    total = before_blocks
    per_key_by_window = Counter[float]()
    layers = []
    for block in blocks:
        block_flops, needs_grad = _count_block_flops(block, needs_grad)
        per_node = block_flops.through_mixing + block_flops.after_mixing
        window = block.layer.window or math.inf
        layers.append(LayerFlops(per_node, block_flops.per_key, window))
        per_key_by_window[window] += block_flops.per_key
        total += per_node

    head_matmuls = 3 if head_weight.requires_grad else 2
    head = before_head + 2 * head_weight.numel() * head_matmuls
    has_mtp = isinstance(blocks[-1], MTPBlock)
    if has_mtp:  # it has the head run again, without the weight's gradient
        head += 4 * head_weight.numel()
    pruned = block_flops.after_mixing  # the last block does this only for the nodes that predict
    return Flops(
        per_node=total - pruned,
        per_predicting_node=pruned + head,
        per_key=dict(per_key_by_window),
        layers=tuple(layers),
        head=head,
        has_mtp=has_mtp,
    )


class _BlockFlops(NamedTuple):
    """The FLOPs of one block's forward and backward pass."""

    through_mixing: int  # for a node: all up to the mixer's input projections, and its recurrence if it has one
    after_mixing: int  # for a node: the mixer's output projection, and the other sublayers
    per_key: int  # for each key that a query sees


def _count_block_flops(block: Block, needs_grad: bool) -> tuple[_BlockFlops, bool]:
    """Returns a block's FLOPs and whether its output needs a gradient, given whether its input does."""
    through_mixing = after_mixing = per_key = 0
    for sublayer in block.sublayers:
        flops_in = sublayer.flops_in(needs_grad)
        for path in sublayer.active_paths:
            needs_grad = needs_grad or any(projection.rank for projection in (*path.in_projections, *sublayer.colwise))
        if isinstance(sublayer, Mixer):
            per_key = sublayer.flops_per_key(needs_grad)
            through_mixing = after_mixing + flops_in + sublayer.flops_of_state(needs_grad)
            after_mixing = 0  # what had been counted comes before the mixer
        else:
            after_mixing += flops_in
        after_mixing += sublayer.flops_out(needs_grad)
        needs_grad = needs_grad or any(projection.rank for projection in sublayer.rowwise)
    return _BlockFlops(through_mixing, after_mixing, per_key), needs_grad
