"""Works out a rank's share of a model under a plan: its pipeline stages, and its part of their weights.

Blocks that are alike are of one kind, which is named by the index of its first layer. The root is FSDP's outermost
unit, which has the weights that no block has.
"""

from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._parallel.shard import is_gathered_in_fp8, sharded_dim
from sapwood._parallel.stages import stages_of
from sapwood._plan.plan import Plan
from sapwood._planner.param_stats import Param, Params, ParamStats


class WeightSizes(NamedTuple):
    """The sizes of some weights on one rank."""

    stored: float = 0  # bytes between steps
    used: float = 0  # bytes as they are multiplied by
    gathered: float = 0  # those of the bytes in use that FSDP gathers, with its padding
    reduced: float = 0  # parameters in the gradient that FSDP reduces
    cast: float = 0  # parameters that train, and that their modules cast since FSDP doesn't
    trained: float = 0  # parameters that train, in this rank's shard
    trained_matrices: float = 0  # those of them that are in matrices
    trained_unsplit: float = 0  # those of them whose gradients tensor-parallel ranks sum
    rounded: float = 0  # values that `qat` rounds in each step
    travelling: float = 0  # bytes in FSDP's all-gather, which are fewer than `gathered` if it is in FP8
    fp8_scales: float = 0  # how many scales the shards then agree on

    def times(self, count: float) -> "WeightSizes":
        """Returns the sizes of `count` such sets of weights."""
        return WeightSizes(*(count * size for size in self))


def _total(parts: Iterable[WeightSizes]) -> WeightSizes:
    """Adds sizes up, field by field."""
    return WeightSizes(*map(sum, zip(*parts, strict=True)))


class BlockWeights(NamedTuple):
    """A block's weights, in the two units that FSDP gathers, each from its own ranks."""

    dense: WeightSizes
    experts: WeightSizes  # empty without expert parallelism


class RankBlocks(NamedTuple):
    """The blocks in one pipeline rank's stages."""

    by_stage: tuple[tuple[tuple[int, int], ...], ...]  # for each stage, pairs of a kind and its number of blocks
    last: tuple[int, ...]  # the kind of each stage's last block
    has_embedding: bool
    has_head: bool


class RankShare(NamedTuple):
    """All that one pipeline rank has of a model."""

    rank: int
    blocks: RankBlocks
    counts: dict[int, int]  # the number of blocks of each kind
    kinds: dict[int, BlockWeights]  # the weights of one block of each kind
    embedding: WeightSizes  # empty if it is tied, since it is then with the root
    tied: WeightSizes
    root: WeightSizes  # all else that lies outside the blocks
    dense: WeightSizes  # all but the experts that expert parallelism divides
    experts: WeightSizes
    whole: WeightSizes  # `dense` and `experts` together

    @property
    def layers(self) -> int:
        """The number of blocks on this rank."""
        return sum(self.counts.values())

    @property
    def rounded(self) -> float:
        """The values that `qat` rounds in each step. Of an embedding it rounds only the few rows in use."""
        return self.whole.rounded - self.embedding.rounded


def shares_of(stats: ParamStats, plan: Plan) -> list[RankShare]:
    """Returns the shares of the pipeline's ranks.

    A rank that has the same blocks as an earlier one holds fewer microbatches at once, and is left out.
    """
    layout = plan.layout
    fp8_uses = (plan.gathers_fp8, plan.fp8_experts)
    formats = (plan.precision, plan.trained_dtype, plan.quantize, plan.keep_gathered, *fp8_uses)

    def compute() -> list[RankShare]:
        pipeline_key = (layout.pipeline, layout.interleave, plan.usual_length)
        ranks = stats.cached(pipeline_key, lambda: _distinct_ranks(stats, plan))
        sharding_key = (layout.tensor, layout.weight_shards, layout.expert, layout.replicas > 1)
        parts = stats.cached((sharding_key, formats), lambda: _ModelParts.of(stats, plan))
        is_tied = stats.model.config.tie_word_embeddings
        return [parts.share(rank, blocks, is_tied) for blocks, rank in ranks.items()]

    return stats.cached((layout, formats, plan.usual_length), compute)


def _distinct_ranks(stats: ParamStats, plan: Plan) -> dict[RankBlocks, int]:
    """Returns each different set of blocks in the pipeline, with the first rank that has it."""
    stages = stages_of(stats.flops, plan.layout.stages, plan.usual_length)
    first_ranks: dict[RankBlocks, int] = {}
    for rank in range(plan.layout.pipeline):
        local_stages = stages[rank :: plan.layout.pipeline]
        by_stage = []
        last_kinds = []
        for stage in local_stages:
            kinds = [stats.kind_of_layer[layer] for layer in stage.layers or ()]
            by_stage.append(tuple(Counter(kinds).items()))
            if kinds:
                last_kinds.append(kinds[-1])
        blocks = RankBlocks(tuple(by_stage), tuple(last_kinds), local_stages[0].is_first, local_stages[-1].is_last)
        first_ranks.setdefault(blocks, rank)
    return first_ranks


class _ModelParts(NamedTuple):
    """The size that each part of the model has on a rank that holds it."""

    kinds: dict[int, BlockWeights]
    embedding: WeightSizes
    before_blocks: WeightSizes
    after_blocks: WeightSizes

    @classmethod
    def of(cls, stats: ParamStats, plan: Plan) -> "_ModelParts":
        def dense(params: Params) -> WeightSizes:
            return _total(local_sizes(param, plan) for param in params if not _is_expert_parallel(param, plan))

        def experts(params: Params) -> WeightSizes:
            return _total(local_sizes(param, plan) for param in params if _is_expert_parallel(param, plan))

        kinds = {kind: BlockWeights(dense(params), experts(params)) for kind, params in stats.kinds.items()}
        return cls(kinds, dense(stats.embedding), dense(stats.before_blocks), dense(stats.after_blocks))

    def share(self, rank: int, blocks: RankBlocks, is_tied: bool) -> RankShare:
        """Adds up the parts that a rank with these blocks holds."""
        counts = Counter[int]()
        for stage in blocks.by_stage:
            for kind, count in stage:
                counts[kind] += count

        embedding = self.embedding if blocks.has_embedding and not is_tied else WeightSizes()
        tied = self.embedding if is_tied and (blocks.has_embedding or blocks.has_head) else WeightSizes()
        in_root = [tied]
        if blocks.has_embedding:
            in_root.append(self.before_blocks)
        if blocks.has_head:
            in_root.append(self.after_blocks)
        root = _total(in_root)

        dense_in_blocks = [self.kinds[kind].dense.times(count) for kind, count in counts.items()]
        dense = _total([embedding, root, *dense_in_blocks])
        experts = _total(self.kinds[kind].experts.times(count) for kind, count in counts.items())
        whole = _total([dense, experts])
        return RankShare(rank, blocks, counts, self.kinds, embedding, tied, root, dense, experts, whole)


def _is_expert_parallel(param: Param, plan: Plan) -> bool:
    return param.is_of_experts and plan.layout.expert > 1


def itemsize_in_use(param: Param, plan: Plan) -> float:
    """Returns the bytes that each value of a weight takes as it is multiplied by."""
    if not param.is_packed:
        return plan.itemsize
    is_stack = len(param.shape) > 2
    return WEIGHT_FORMATS[plan.weight_format].packed_itemsize(plan.itemsize, is_stack, plan.gathers_frozen_weights)


def local_sizes(param: Param, plan: Plan) -> WeightSizes:
    """Returns a weight's sizes on the first rank, which has the most where a length doesn't divide evenly."""
    layout = plan.layout

    # Expert or tensor parallelism splits the weight first.
    split_dim: int | None
    if _is_expert_parallel(param, plan):
        split_dim = 0
        split_ranks = layout.expert
        shards = layout.expert_shards
    else:
        split_dim = param.split_dim
        split_ranks = layout.tensor
        shards = layout.weight_shards
    shape = list(param.shape or (1,))
    if split_dim is not None:
        shape[split_dim] = -(-shape[split_dim] // split_ranks)
    numel = prod(shape)

    # FSDP then shards what that leaves, with padding to make the shards equal.
    in_fsdp = layout.replicas * shards > 1 and (param.trains or not plan.keep_gathered) and not param.is_in_the_tower
    if not in_fsdp:
        shards = 1
    length = shape[sharded_dim(tuple(shape), shards)]
    shard_numel = numel // length * -(-length // shards)
    gathered_numel = shard_numel * shards if in_fsdp else 0

    itemsize = itemsize_in_use(param, plan)
    trained = shard_numel if param.trains else 0
    is_cast_by_module = not in_fsdp and plan.trained_itemsize != plan.itemsize
    in_fp8 = plan.gathers_fp8 and plan.is_fp8 and shards > 1 and param.is_a_projection
    in_fp8 = in_fp8 and is_gathered_in_fp8(param.trains, len(shape) > 2, plan.fp8_experts)
    return WeightSizes(
        stored=shard_numel * (plan.trained_itemsize if param.trains else itemsize),
        used=numel * itemsize,
        gathered=gathered_numel * itemsize,
        reduced=gathered_numel if param.trains else 0,
        cast=trained if is_cast_by_module else 0,
        trained=trained,
        trained_matrices=trained if len(shape) > 1 else 0,
        trained_unsplit=trained if split_dim is None else 0,
        rounded=numel if param.is_rounded else 0,
        travelling=gathered_numel * (1 if in_fp8 else itemsize),
        fp8_scales=prod(shape[:-2]) if in_fp8 else 0,
    )
