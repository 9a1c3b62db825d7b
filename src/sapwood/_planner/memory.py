"""What one device holds at a step's fullest moment, by arithmetic on what the kernels save and allocate."""

from collections import Counter
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from sapwood._config.plan import Plan
from sapwood._models.causal_lm import Feature
from sapwood._models.costs import ActivationSizes, BlockMemory
from sapwood._planner.hardware import GIB
from sapwood._planner.param_stats import EMBEDDING, ROOT, ParamKind, ParamStats
from sapwood._planner.sampling import WeightCopies

UPCAST_AT_A_TIME = 2**22  # elements that the optimizer turns into fp32 at once
_BYTES_WHILE_UPCAST = 36  # for each of those: the weight, gradient and moments in fp32, and their temporaries
_FP32 = 4


@dataclass(frozen=True)
class ForestLoad:
    """The largest forest that the data can make, and whether a step has several on a device."""

    nodes: int
    longest: int
    predicting: float = 1.0  # the share of its nodes that have targets
    accumulates: bool = True


@dataclass(frozen=True)
class Memory:
    """Bytes on one device. `plan` reports them under these names."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    communication: float
    reserve: float = 0

    @property
    def total(self) -> int:
        return int(sum(astuple(self)))


class _Moment(NamedTuple):
    """The parts of `Memory` that come and go within a step."""

    gradients: float
    activations: float
    logits: float
    communication: float


class _FSDPBuffers(NamedTuple):
    """Gathered weights and unreduced gradients, at three moments."""

    in_head: float
    in_block: float
    at_end: float


class MemoryModel:
    """One plan's memory. The model says what a block saves, and the rest follows from the parameters and the layout."""

    def __init__(self, stats: ParamStats, optimizer: str, plan: Plan, load: ForestLoad) -> None:
        self._stats, self._optimizer, self._plan, self._load = stats, optimizer, plan, load
        self._model, self._config, self._layout = stats.model, stats.model.config, plan.layout
        self._itemsize = 4 if plan.dtype == "fp32" else 2  # of an activation or a frozen weight
        self._trained_itemsize = 4 if plan.trained_dtype == "fp32" else 2
        self._uses_fsdp = plan.layout.replicas * plan.layout.weight_shards > 1
        self._head_size = self._config.vocab_size * self._config.hidden_size / plan.layout.tensor
        self._sizes = ActivationSizes(
            nodes=plan.rounded(load.nodes),
            hidden_size=self._config.hidden_size,
            itemsize=self._itemsize,
            context=plan.layout.context,
            tensor=plan.layout.tensor,
            splits=stats.splits,
            mlp_chunk=plan.mlp_chunk,
        )
        self._blocks = stats.model.block_memory(self._sizes)

    def on_device(self, kind: str) -> Memory:
        """The tensors, and a reserve for what isn't one."""
        tensors = self.tensors()
        if kind == "cpu":
            libraries, heap = 0.8 * GIB, 0.25 * tensors.total + 0.25 * tensors.activations  # which is never given back
            return replace(tensors, reserve=libraries + heap + self.on_host())
        scratch = self._model.kernel_scratch(self._sizes, self._load.longest, self._plan.attention == "flash")
        driver, fragmentation = (0.5 if self._layout.devices == 1 else 1.0) * GIB, 0.05 * tensors.total
        return replace(tensors, reserve=driver + fragmentation + scratch)

    def on_host(self) -> int:
        """For one rank: what is offloaded, and the copy that a background save writes from."""
        state, block_inputs = self._optimizer_state(), self._sizes.hidden * len(self._config.layers)
        offloaded = state * self._plan.offloads("optimizer") + block_inputs * self._plan.offloads("activations")
        return int(offloaded + state + self._gradients())

    def as_a_frozen_model(self) -> float:
        """What it adds to a run that scores with it. Its activations are gone before the run's own are made."""
        return self._weights() + self._fsdp_buffers().in_head

    def weight_copies(self) -> WeightCopies:
        """For sampling. Those that are streamed aren't cast, and a block is in pieces before it is whole."""
        layout, by_unit, is_sharded = self._layout, Counter[int](), False
        for kind, count in self._stats.kinds.items():
            is_cut = layout.weight_shards > 1 and (kind.trains or not self._plan.keep_gathered)
            is_cut = is_cut or (kind.is_split and layout.tensor > 1)
            if is_cut or (kind.trains and self._trained_itemsize != self._itemsize):
                by_unit[kind.unit] += int(count * self._gathered_itemsize(kind))
            is_sharded = is_sharded or is_cut
        largest_block = max((size for unit, size in by_unit.items() if unit >= 0), default=0)
        tables = by_unit[ROOT] + by_unit[EMBEDDING]
        return WeightCopies(by_unit.total(), 2 * (tables + 2 * largest_block) * is_sharded)

    def tensors(self) -> Memory:
        """At the fullest moment: in the head, in the last or the first block's backward pass, or as the step ends."""
        hidden, buffers = self._sizes.hidden, self._fsdp_buffers()
        saved = self._saved_by_blocks() + self._model.memory_beside_blocks(self._sizes)
        working = max(map(self._working_in_block, self._blocks))
        earlier_forests = self._gradients() if self._load.accumulates else 0
        # A tied or sharded head's gradient waits until the backward pass ends.
        waiting = self._table_gradient() if self._config.tie_word_embeddings or self._uses_fsdp else 0

        around_head = 3 * hidden + self._sizes.gathered_hidden
        in_head = _Moment(earlier_forests, saved + around_head, self._logits(), buffers.in_head)
        in_last_block = _Moment(earlier_forests + waiting, saved + working, 0, buffers.in_block)
        in_first_block = _Moment(self._gradients() + waiting, working + hidden, 0, buffers.in_block)
        at_end = _Moment(self._gradients() + self._working_at_end(), 0, 0, buffers.at_end)
        fullest = max(in_head, in_last_block, in_first_block, at_end, key=sum)
        state = 0 if self._plan.offloads("optimizer") else self._optimizer_state()
        return Memory(
            self._weights(), fullest.gradients, state, fullest.activations, fullest.logits, fullest.communication
        )

    # Weights, gradients and the optimizer

    def _after_tensor_split(self, kind: ParamKind, count: int) -> float:
        return count / (self._layout.tensor if kind.is_split else 1)

    def _gathered_itemsize(self, kind: ParamKind) -> float:
        if self._plan.is_nf4 and kind.suits_nf4:
            return (32 + self._itemsize) / 64  # a block of 64 codes, and its scale
        if self._plan.is_fp8 and kind.suits_frozen_fp8:
            return 2 if self._plan.precision == "fp8_rowwise" and not kind.is_stack else 1
        return self._itemsize

    def _weights(self) -> float:
        def itemsize(kind: ParamKind) -> float:
            shards = self._layout.weight_shards if kind.trains or not self._plan.keep_gathered else 1
            return (self._trained_itemsize if kind.trains else self._gathered_itemsize(kind)) / shards

        return sum(self._after_tensor_split(kind, count) * itemsize(kind) for kind, count in self._stats.kinds.items())

    def _trained(self, matrices_only: bool = False) -> float:
        """The parameters that this rank trains."""
        counts = (
            self._after_tensor_split(kind, count)
            for kind, count in self._stats.kinds.items()
            if kind.trains and (kind.is_matrix or not matrices_only)
        )
        return sum(counts) / self._layout.weight_shards

    def _gradients(self) -> float:
        return self._trained() * self._trained_itemsize

    def _table_gradient(self) -> float:
        """Of the head or the embedding, as the backward pass first makes it."""
        itemsize = self._itemsize if self._uses_fsdp else self._trained_itemsize
        return self._head_size * itemsize if self._model.trains_all else 0

    def _optimizer_state(self) -> float:
        if self._optimizer == "muon":  # one moment, and AdamW's second for what lies outside the blocks
            outside = sum(count for kind, count in self._stats.kinds.items() if kind.trains and kind.unit < 0)
            return _FP32 * (self._trained() + outside / self._layout.tensor / self._layout.weight_shards)
        matrices, two_moments = self._trained(matrices_only=True), 2 * self._trained_itemsize
        for_matrices = 2 * (1 + _FP32 / 64) if self._optimizer == "adamw8bit" else two_moments
        return matrices * for_matrices + (self._trained() - matrices) * two_moments

    def _working_at_end(self) -> float:
        """The embedding's gradient before it is added to the rest, or else the optimizer's fp32 copies."""
        embedding = self._table_gradient() * (self._load.accumulates + self._config.tie_word_embeddings)
        if not self._plan.offloads("optimizer") and self._optimizer_state() == 2 * _FP32 * self._trained():
            return embedding
        head = self._head_size * self._model.trains_all / self._layout.weight_shards
        largest = max(head, self._trained() / len(self._config.layers) / 4)
        return max(embedding, min(largest, UPCAST_AT_A_TIME) * _BYTES_WHILE_UPCAST)

    # Activations

    def _saved_by_blocks(self) -> float:
        """When the forward pass ends. The last block's MLP sees only the nodes that predict."""
        blocks, last, layers = self._blocks, self._blocks[0].mlp, len(self._config.layers)
        pruned = 1 - self._load.predicting if self._layout.tensor == 1 else 0
        if self._plan.recompute == "none":
            saved = sum(count * (mixer.saved + mlp.saved) for count, mixer, mlp in blocks)
            return saved - pruned * last.saved + self._saved_casts()
        if self._plan.recompute == "selective":
            kept = sum(count * (self._sizes.hidden + mixer.kept + mlp.kept) for count, mixer, mlp in blocks)
            return kept - pruned * last.kept
        return 0 if self._plan.offloads("activations") else layers * self._sizes.hidden

    def _saved_casts(self) -> float:
        """A compiled block keeps its trained weights in half precision, where an eager one casts them again."""
        if not self._plan.compile or not self._casts_weights or self._plan.is_fp8:
            return 0
        kinds = [(kind, count) for kind, count in self._stats.kinds.items() if kind.trains and kind.unit >= 0]
        return self._itemsize * sum(self._after_tensor_split(kind, count) for kind, count in kinds)

    def _working_in_block(self, block: BlockMemory) -> float:
        """Besides what is saved: a recomputed block, its backward pass's temporaries, and a weight's other forms."""
        mixer, mlp, hidden = block.mixer, block.mlp, self._sizes.hidden
        recomputed = {
            "none": 0.0,
            "full": mixer.saved + mlp.saved,
            "selective": max(mixer.saved + mlp.saved - mixer.kept - mlp.kept, 0),
        }
        fp32_copies = 2 if self._itemsize == _FP32 else 4
        in_norm = hidden / self._itemsize * _FP32 * fp32_copies + hidden
        freed_by_mlp = mlp.saved - hidden
        temporaries = max(mlp.working, max(mixer.working, in_norm) - freed_by_mlp)
        return recomputed[self._plan.recompute] + hidden + temporaries + self._weight_copies()

    def _weight_copies(self) -> float:
        """Of the largest projection, while it is multiplied by."""
        unpacked = (2 + self._itemsize) * self._plan.is_nf4
        cast_to_fp8 = 6 * self._plan.is_fp8
        new_gradient = self._itemsize + self._casts_weights * self._trained_itemsize if self._model.trains_all else 0
        return self._stats.largest_projection / self._layout.tensor * (unpacked + cast_to_fp8 + new_gradient)

    @property
    def _casts_weights(self) -> bool:
        """Whether each module casts its own. FSDP does so as it gathers them."""
        return self._trained_itemsize != self._itemsize and not self._uses_fsdp

    def _logits(self) -> float:
        """With the copies and the gradient of the head that exist beside them."""
        if self._config.labels:
            return 0
        if not self._model.supports(Feature.CHUNKED_LOSS):
            return self._sizes.rows * self._config.vocab_size * 4 * _FP32
        chunk = self.logit_chunk()
        if self._model.embeddings[0].new_rows:  # the table is put together, and has a gradient, for their sake
            return chunk + self._head_size * (_FP32 + 2 * self._itemsize)
        if not self._model.trains_all:
            return chunk
        in_half = 0 if self._itemsize == _FP32 else self._head_size * self._itemsize
        return _FP32 * self._head_size + in_half * self._casts_weights + max(chunk, chunk / 3 + in_half)

    def logit_chunk(self) -> float:
        predicting = max(self._sizes.gathered_rows * self._load.predicting, 1)
        rows = predicting / -(-predicting // self._plan.logit_chunk)
        is_fp32 = self._itemsize == _FP32
        chunk = rows * self._config.vocab_size / self._layout.tensor * (_FP32 if is_fp32 else _FP32 + 2)
        return chunk * (1 + 0.7 * bool(self._config.logit_cap) * (2 if is_fp32 else 1))

    # Communication

    def _fsdp_buffers(self) -> _FSDPBuffers:
        if not self._uses_fsdp:
            return _FSDPBuffers(0, 0, 0)
        gathered, trained = Counter[int](), Counter[int]()  # bytes and parameters, by unit
        for kind, count in self._stats.kinds.items():
            gathered[kind.unit] += int(self._after_tensor_split(kind, count) * self._gathered_itemsize(kind))
            trained[kind.unit] += int(self._after_tensor_split(kind, count)) * kind.trains
        if self._plan.keep_gathered:
            adapters = (_FP32 + self._itemsize) * trained.total()
            return _FSDPBuffers(adapters, adapters, adapters)
        last = len(self._config.layers) - 1
        awaiting_replicas = _FP32 * self._trained() * self._load.accumulates * (self._layout.replicas > 1)
        always = gathered[ROOT] + awaiting_replicas
        two_blocks, leaving_gradient = 2 * gathered[last], _FP32 * trained[last]
        at_start = 2 * gathered[EMBEDDING] + gathered[ROOT if self._config.tie_word_embeddings else last]
        last_gradients = _FP32 * (trained[ROOT] + trained[EMBEDDING])
        return _FSDPBuffers(
            always + two_blocks, always + two_blocks + leaving_gradient, always + max(at_start, last_gradients)
        )
