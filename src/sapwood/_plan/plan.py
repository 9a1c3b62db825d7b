"""The plan: every speed and memory choice, resolved once. Nothing downstream probes hardware or guesses.

A forest is a microbatch in which equal prefixes are merged, and a node is one of its tokens.
"""

from dataclasses import dataclass
from pathlib import Path

from sapwood._plan.parallel_dims import ParallelDims


def weight_format_name(precision: str, quantize: str) -> str:
    """Returns the name of the weight format that `precision` asks for, with `lora.quantize` or `qat`."""
    if quantize != "none":
        return quantize
    return precision if precision.startswith("fp8") else "plain"


@dataclass(frozen=True)
class SamplingPlan:
    """The speed and memory choices with which a device generates. None of them changes a reply."""

    rows: int  # the most sequences that are decoded together
    bytes: int  # for the cache and working memory
    micro_tokens: int  # the most tokens that are prefilled in one pass
    tokens: int = 2**16  # the most that the KV cache holds, unless one sequence alone needs more
    idle_tokens: int = 4096  # the most of those that stay cached while no sequence uses them
    graphs: bool = False  # whether decoding replays as CUDA graphs
    steps_at_once: int = 1  # replays between two waits for the device
    # The cost of a forward pass apart from its tokens, in units of one more token's cost. It decides how much is
    # drafted: nothing at zero.
    pass_overhead: float = 0.0
    mtp_cost: float = 0.0  # of a pass through a multi-token prediction layer and the head, as a share of a whole one
    # Whether the weights stay whole and in the compute dtype for a round. If not, one block at a time is gathered.
    holds_weights: bool = True
    # Whether matrices are copied into their fastest form for a round: panels on a CPU, or unpacked from NF4 or FP8.
    copies_base: bool = True
    weight_bytes: int = 0  # for those copies of the weights, besides the weights as they train
    unused_bytes: int = 0  # of `total_bytes`: room that isn't needed unless sequences are longer than was assumed
    idle_bytes: int = 0  # of `weight_bytes`, which an engine may keep after its round
    records_experts: bool = False  # whether each token's chosen experts are kept, for `grpo.replay_experts`
    # Whether a CPU gives a reply the same bits in any batch, which a run needs if its batches depend on the clock.
    is_invariant: bool = False

    @property
    def total_bytes(self) -> int:
        """All the memory that sampling may add on a device."""
        return self.bytes + self.weight_bytes

    @property
    def expected_bytes(self) -> int:
        """The memory that sampling adds on a device if no sequence is longer than was assumed."""
        return self.total_bytes - self.unused_bytes


@dataclass(frozen=True)
class FeatureCachePlan:
    """The place on disk where a frozen vision tower's features are kept."""

    folder: Path
    max_bytes: int  # for all that the folder holds, from any run


@dataclass(frozen=True)
class Plan:
    """The choices of how a run is carried out. Only `precision`, `trained_dtype` and `quantize` change its result."""

    layout: ParallelDims
    precision: str
    micro_tokens: int
    attention: str = "tiled"
    compile: bool = False  # whether the blocks are compiled
    compile_loss: bool = False
    # If the user asked for one of these two, a fault in it is refused and not worked around.
    is_compile_required: bool = False
    is_flash_required: bool = False
    grouped_experts: bool = False
    fused_recurrence: bool = False  # whether recurrent layers run on fla-core's kernels
    overlaps_tensor: bool = False  # whether tensor parallelism's collectives run beside its matmuls
    overlaps_experts: bool = False  # whether the exchange of tokens runs beside the shared expert
    is_overlap_required: bool = False  # if so, a fault in either is refused
    gathers_fp8: bool = False  # under `fp8`: whether FSDP gathers the projections that train in FP8
    fp8_experts: bool = False  # under FP8: whether the routed experts' matmuls are in FP8 too, and not in bf16
    recompute: str = "none"
    offload: str = "none"
    mlp_chunk: int | None = None
    logit_chunk: int = 512
    keep_gathered: bool = False  # weights that train are gathered and reduced once a step; frozen ones aren't sharded
    usual_length: int = 1024  # the sequence length that a pipeline's stages are balanced for
    shares_prefixes: bool = True
    trained_dtype: str = "fp32"  # the dtype of the weights that train
    quantize: str = "none"  # how the projections are quantized, as `lora.quantize` or `qat` says
    keeps_rounded: bool = False  # under `qat`: whether the weights are rounded once a step, and not for each forest
    peak_flops: float | None = None  # FLOP/s of one device in this precision, if it is known
    sampling: SamplingPlan | None = None  # None unless the run generates
    feature_cache: FeatureCachePlan | None = None  # only a frozen vision tower uses it

    @property
    def gathers_frozen_weights(self) -> bool:
        """Whether FSDP manages the weights that don't train."""
        return self.layout.replicas * self.layout.weight_shards > 1 and not self.keep_gathered

    @property
    def weight_format(self) -> str:
        """The name of the format in which the projections' weights are held."""
        return weight_format_name(self.precision, self.quantize)

    @property
    def is_fp8(self) -> bool:
        """Whether the projections' matmuls run in FP8."""
        return self.precision.startswith("fp8")

    @property
    def dtype(self) -> str:
        """The dtype of the activations."""
        return "bf16" if self.is_fp8 else self.precision

    @property
    def itemsize(self) -> int:
        """The bytes in one element of an activation or a frozen weight."""
        return 4 if self.precision == "fp32" else 2

    @property
    def trained_itemsize(self) -> int:
        """The bytes in one element of a weight that trains."""
        return 4 if self.trained_dtype == "fp32" else 2

    @property
    def mlp_pieces(self) -> int | None:
        """The fixed number of MLP chunks under expert parallelism, or None if the number may vary.

        Ranks that exchange tokens need as many MLP chunks as each other, whatever their forests.
        """
        if not self.mlp_chunk or self.layout.expert == 1:
            return None
        rows = self.micro_tokens // self.layout.ranks_per_forest
        return max(-(-rows // self.mlp_chunk), 1)

    def offloads(self, what: str) -> bool:
        """Returns whether "optimizer" or "activations" is offloaded to the host."""
        return self.offload in (what, "all")

    def rounded(self, nodes: int) -> int:
        """Returns the size that a forest of this many nodes is padded to.

        Fused kernels work on blocks of 128 nodes. Each device gets at least two, as one would need its own graph.
        """
        if not self.compile and self.attention != "flash":
            return nodes
        multiple = 128 * self.layout.tensor
        if self.layout.ranks_per_forest > 1:
            multiple *= 2 * self.layout.context
        return max(-(-nodes // multiple) * multiple, 256)
