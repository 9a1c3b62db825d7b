"""Counts the bytes that a rank sends in one step, by the dimension of the layout that they cross.

A forest is a microbatch, and a node is one of its tokens. Blocks that are alike are of one kind.

Experts are taken to be loaded evenly. A step's last small sums, of its loss and norm and the experts' loads, are left
out, and so is what layers hand to later stages besides the hidden states.
"""

from collections import defaultdict
from dataclasses import dataclass

from sapwood._models.costs import FP32
from sapwood._plan.plan import Plan
from sapwood._planner.overlaps import block_overlaps
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.shares import RankShare, WeightSizes

_INT32 = 4  # bytes


@dataclass
class Sent:
    """What a rank sends across one dimension of the layout in a step."""

    bytes: float = 0
    calls: float = 0
    beside_matmuls: float = 0  # those of the bytes that travel while the blocks' matmuls run


class Traffic:
    """What one rank sends in a step. The result is `sent`, by dimension.

    The rank has `share` of the model, and the step has `forests` forests of `nodes` nodes each. `predicting` is the
    fraction of the nodes that need logits.
    """

    def __init__(
        self, stats: ParamStats, plan: Plan, share: RankShare, forests: int, nodes: float, predicting: float = 1.0
    ) -> None:
        layout = plan.layout
        self._stats = stats
        self._plan = plan
        self._layout = layout
        self._share = share
        self._forests = forests
        self._nodes = nodes
        self._rows = nodes / layout.ranks_per_forest  # a forest's nodes on one rank
        self._streams = stats.model.config.stream_count
        self._row_bytes = stats.model.config.hidden_size * plan.itemsize
        self._forward_passes = 1 if plan.recompute == "none" else 2

        self.sent = defaultdict[str, Sent](Sent)
        self._add_fsdp()
        if layout.tensor > 1:
            self._add_tensor_parallel(predicting)
        if layout.ranks_per_forest > 1:
            self._add_sequence_mixing()
        if layout.expert > 1:
            self._add_expert_parallel()
        if layout.pipeline > 1:
            self._add_pipeline()

    def _add(self, dimension: str, ranks: int, size: float, calls: float, beside_matmuls: float = 0) -> None:
        """Counts all-gathers, reduce-scatters or all-to-alls of `size` bytes in all. An all-reduce counts as two.

        `beside_matmuls` is the fraction of them that overlaps matmuls.
        """
        if ranks > 1 and size and calls:
            sent = self.sent[dimension]
            sent_bytes = calls * size * (ranks - 1) / ranks
            sent.bytes += sent_bytes
            sent.beside_matmuls += beside_matmuls * sent_bytes
            sent.calls += calls

    def _add_fsdp(self) -> None:
        """Counts the gathering of weights and the reduction of their gradients."""
        share = self._share
        shards = self._layout.weight_shards
        # FSDP prefetches the embedding for the backward pass even if it is frozen.
        self._add_fsdp_units(share.embedding, "shards", shards, count=1, staying=0)
        self._add_fsdp_units(share.root, "shards", shards, count=1, staying=1)
        for kind, count in share.counts.items():
            block = share.kinds[kind]
            staying = share.blocks.last.count(kind)
            self._add_fsdp_units(block.dense, "shards", shards, count, staying)
            self._add_fsdp_units(block.experts, "expert_shards", self._layout.expert_shards, count, staying)
        self._add("shards", shards, FP32 * share.dense.fp8_scales, 2)
        self._add("expert_shards", self._layout.expert_shards, FP32 * share.experts.fp8_scales, 2)

    def _add_fsdp_units(self, weights: WeightSizes, dimension: str, shards: int, count: int, staying: int) -> None:
        """Counts `count` FSDP units of one size.

        `staying` of them stay gathered after their forward pass, and so need no second all-gather.
        """
        if self._plan.keep_gathered:
            gathers = count
            reductions = count
        else:
            gathers = self._forests * (2 * count - staying)
            reductions = self._forests * count
        gradient_bytes = weights.reduced * FP32
        self._add(dimension, shards, weights.travelling, gathers)
        self._add(dimension, shards, gradient_bytes, reductions)
        self._add("replicas", self._layout.replicas, gradient_bytes / shards, 2 * count)

    def _add_tensor_parallel(self, predicting: float) -> None:
        """Counts the collectives around split sublayers and in the loss, and the sums of unsplit weights' gradients."""
        tensor = self._layout.tensor
        share = self._share
        forests = self._forests

        calls = 0
        if share.blocks.has_head:
            calls += 2
        if share.blocks.has_embedding and self._stats.trains_all:
            calls += 2
        for kind, count in share.counts.items():
            block = self._stats.block_traffic[kind]
            calls += count * (4 * block.split_sublayers)
            if self._plan.recompute != "none":
                # Recomputation has no need of the reduce-scatter that ends a block.
                skipped = 1 if block.ends_with_a_scatter else 0
                calls += count * (2 * block.split_sublayers - skipped)
        size = self._rows * tensor * self._row_bytes
        halved_calls, extra_halves = self._halved_calls()
        self._add("tensor", tensor, size, forests * (calls - halved_calls))
        self._add("tensor", tensor, size / 2, forests * (2 * halved_calls + extra_halves), beside_matmuls=0.5)

        if share.blocks.has_head:  # for each chunk of logits: its rows' maxima and sums, and all targets' logits
            rows = max(self._rows * tensor * predicting, 1)
            chunks = -(-rows // self._plan.logit_chunk)
            self._add("tensor", tensor, FP32 * (2 * rows / chunks + rows) / 2, 4 * forests * chunks)
        self._add("tensor", tensor, share.whole.trained_unsplit * self._plan.trained_itemsize, 2)

    def _halved_calls(self) -> tuple[int, int]:
        """Returns how many of a forest's tensor-parallel collectives go in halves, and how many halves that adds.

        Eager recomputation starts the first half of the reduce-scatter that ends a block, before it can stop.
        """
        if not self._plan.overlaps_tensor:
            return 0, 0
        calls = 0
        skipped = 0
        for kind, count in self._share.counts.items():
            block = block_overlaps(self._stats, kind)
            calls += count * block.halved_collectives * (self._forward_passes + 1)
            if self._plan.recompute != "none" and block.ends_in_halves:
                skipped += count
        return calls - skipped, 0 if self._plan.compile else skipped

    def _add_sequence_mixing(self) -> None:
        """Counts what attention and recurrent layers exchange when a forest's nodes are divided among ranks."""
        layout = self._layout
        itemsize = self._plan.itemsize
        for kind, count in self._share.counts.items():
            block = self._stats.block_traffic[kind]
            passes = self._forests * count * (self._forward_passes + 1)

            key_value_bytes = self._nodes * block.keys_and_values * itemsize
            if self._stats.splits.attention:
                key_value_bytes /= layout.tensor
            else:
                self._add("tensor", layout.tensor, key_value_bytes / layout.context, passes)
            self._add("context", layout.context, key_value_bytes, passes)

            recurrent_bytes = self._rows * block.recurrent * itemsize
            self._add("tensor", layout.tensor, recurrent_bytes, passes)
            self._add("context", layout.context, recurrent_bytes, passes)

    def _add_expert_parallel(self) -> None:
        """Counts the all-to-alls that take tokens to their experts and back, and those that say how many come."""
        plan = self._plan
        ranks = self._layout.expert
        forward_passes = self._forward_passes
        if plan.mlp_chunk:
            forward_passes += 1
        pieces = plan.mlp_pieces or 1
        for kind, count in self._share.counts.items():
            if routed := self._stats.block_traffic[kind].routed:
                calls = self._forests * count * pieces
                size = self._rows * routed * plan.itemsize / pieces
                self._add("expert", ranks, size, 2 * calls * (forward_passes + 1), float(plan.overlaps_experts))
                self._add("expert", ranks, self._stats.model.config.num_experts * _INT32, calls * forward_passes)

    def _add_pipeline(self) -> None:
        """Counts the hidden states and gradients that go between stages, and the sum of a tied weight's gradient."""
        blocks = self._share.blocks
        sends_per_forest = 2 * self._layout.interleave
        if blocks.has_embedding:
            sends_per_forest -= 1
        if blocks.has_head:
            sends_per_forest -= 1
        calls = self._forests * sends_per_forest
        self.sent["pipeline"] = Sent(calls * self._rows * self._row_bytes * self._streams, calls)
        self._add("pipeline", 2, self._share.tied.trained * self._plan.trained_itemsize, 2)
