"""Estimates the memory of one device at a step's peak, by arithmetic on what the kernels save and allocate.

A forest is a microbatch, and a node is one of its tokens; a node predicts if the loss needs its logits. Blocks that
are alike are of one kind. A rank's share is its pipeline stages and its part of their weights. Sizes are in bytes.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sapwood._kernels.fake_quantize import MAX_CHUNK, MAX_CHUNK_ON_A_CPU
from sapwood._models.causal_lm import Feature
from sapwood._models.costs import FP32, ActivationSizes, BlockMemory
from sapwood._models.nn.formats import WEIGHT_FORMATS
from sapwood._models.vision.tower import DEVICE_CACHE_BYTES, MAX_PREFETCH_BYTES
from sapwood._parallel.schedules import in_flight_by_stage
from sapwood._plan.plan import Plan
from sapwood._planner.cpu_memory import library_bytes, unused_in_heap
from sapwood._planner.hardware import GIB
from sapwood._planner.optimizer_state import MAX_COPY_TO_SAVE_ON_A_CPU, TrainedCounts, optimizer_state_bytes
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.shares import RankShare
from sapwood._planner.workload import ForestLoad
from sapwood._runtime.pinned import offloaded_bytes

UPCAST_AT_A_TIME = 2**22  # elements that the optimizer turns into fp32 at once
_BYTES_WHILE_UPCAST = 36  # for each of those: the weight, gradient and moments in fp32, and their temporaries
_BYTES_WHILE_ROUNDED = 16  # for each value that `qat` rounds at once: a few copies in fp32
_SAVED_BY_A_TOWER_LAYER = 18  # what a layer of the vision tower saves, as a multiple of its hidden size
# This was measured on an H100, and rounded up.
_CUDA_CONTEXT = 0.8 * GIB  # with the code and handles of cuBLAS, cuDNN and Triton
# What the allocator holds beyond the tensors, as a share of them. On one H100 it was at most 2.3%.
_FRAGMENTATION_ALONE = 0.03
_FRAGMENTATION_AMONG_SEVERAL = 0.05


@dataclass(frozen=True)
class Memory:
    """The bytes on one device, by what they hold. `sapwood plan` reports them under these names."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    communication: float
    reserve: float = 0

    @property
    def total(self) -> int:
        """The sum of all the parts."""
        return int(sum(vars(self).values()))


class _Transient(NamedTuple):
    """The parts of `Memory` that come and go within a step, at one moment of it."""

    gradients: float
    activations: float
    logits: float
    communication: float


class _FSDPBuffers(NamedTuple):
    """The bytes of gathered weights and unreduced gradients, at three moments of a step."""

    in_head: float
    in_block: float
    at_end: float


class MemoryModel:
    """Estimates one rank's memory under a plan.

    The model says what a block saves, and the rest follows from the rank's share.
    """

    def __init__(
        self, stats: ParamStats, optimizer: str, plan: Plan, load: ForestLoad, share: RankShare, is_cpu: bool = False
    ) -> None:
        layout = plan.layout
        self._is_cpu = is_cpu
        self._stats = stats
        self._optimizer = optimizer
        self._plan = plan
        self._load = load
        self._share = share
        self._model = stats.model
        self._config = stats.model.config
        self._layout = layout
        self._itemsize = plan.itemsize
        self._accumulates = load.forests > 1  # whether gradients accumulate over several forests
        self._uses_fsdp = layout.replicas * layout.weight_shards > 1
        self._head_numel = self._config.vocab_size * self._config.hidden_size / layout.tensor
        self._sizes = ActivationSizes(
            nodes=plan.rounded(load.nodes),
            hidden_size=self._config.hidden_size,
            itemsize=self._itemsize,
            context=layout.context,
            tensor=layout.tensor,
            splits=stats.splits,
            mlp_chunk=plan.mlp_chunk,
            overlaps_tensor=plan.overlaps_tensor,
            streams=self._config.stream_count,
        )
        self._block_memory = stats.block_memory(self._sizes)
        # For each of the rank's stages, the most forests that await their backward pass there.
        self._in_flight = in_flight_by_stage(share.rank, layout.pipeline, layout.interleave, load.forests)

    def on_device(self, communicator_bytes: float = 0) -> Memory:
        """Returns the peak on the device: the tensors, and a reserve for all that isn't a tensor."""
        tensors = self.tensors()
        if self._is_cpu:
            return replace(
                tensors, reserve=library_bytes(self._config) + self._unused_in_heap(tensors) + self.on_host()
            )

        kernel_arguments = (self._sizes, self._load.longest, self._plan.attention == "flash")
        scratch = self._stats.cached(kernel_arguments, lambda: self._model.kernel_scratch(*kernel_arguments))
        fragmentation = _FRAGMENTATION_ALONE if self._layout.devices == 1 else _FRAGMENTATION_AMONG_SEVERAL
        return replace(tensors, reserve=_CUDA_CONTEXT + communicator_bytes + fragmentation * tensors.total + scratch)

    def _unused_in_heap(self, tensors: Memory) -> float:
        at_peak = tensors.total - tensors.weights - tensors.optimizer
        if not self._load.has_backward:
            return unused_in_heap(at_peak, at_peak, 0)
        forward = max(moment.activations + moment.logits + moment.communication for moment in self._moments())
        gradients = self._gradients() + self._working_at_end()
        if self._share.blocks.has_head and not self._uses_fsdp:
            gradients -= self._table_gradient()  # which is made beside the logits
        return unused_in_heap(at_peak, forward, gradients + self._rounded_weights())

    def on_host(self) -> int:
        """Returns the bytes on the host: what is offloaded, the copy that a background save writes from, and images."""
        state = self._optimizer_state()
        offloaded = state if self._plan.offloads("optimizer") else 0
        if self._plan.offloads("activations"):
            offloaded += offloaded_bytes(int(self._sizes.residual)) * sum(self._blocks_in_flight().values())
        decoded_images = 2 * MAX_PREFETCH_BYTES if self._load.images.largest else 0
        copy_to_save = state + self._gradients()  # the weights that train are as large as their gradients
        if self._is_cpu and copy_to_save > MAX_COPY_TO_SAVE_ON_A_CPU:
            copy_to_save = 0
        return int(offloaded + copy_to_save + decoded_images)

    def frozen_model_bytes(self) -> float:
        """Returns the bytes that this model adds to a run that only scores with it, as with a teacher.

        Its activations are gone before the run's own are made.
        """
        return self._share.whole.stored + self._fsdp_buffers().in_head

    def tensors(self) -> Memory:
        """Returns the tensors at the fullest moment of a step."""
        if not self._load.has_backward:
            return self._tensors_while_scoring()
        peak = max(self._moments(), key=sum)
        state = 0 if self._plan.offloads("optimizer") else self._optimizer_state()
        activations = peak.activations + self._rounded_weights()
        return Memory(self._share.whole.stored, peak.gradients, state, activations, peak.logits, peak.communication)

    def _moments(self) -> list[_Transient]:
        """Returns the tensors in the last and the first block's backward pass, as the step ends, and in the head."""
        share = self._share
        hidden = self._sizes.residual
        buffers = self._fsdp_buffers()
        saved = self._saved_by_blocks() + self._saved_beside_blocks()
        working = max((self._working_in_block(self._block_memory[kind]) for kind in share.counts), default=0)
        saved_by_other_forests = saved * (1 - 1 / sum(self._in_flight))

        gradients = self._gradients()
        if self._plan.keep_gathered and self._accumulates:
            # Gradients that FSDP keeps whole are among its buffers until the last forest.
            gradients -= self._gradients_in_fsdp()
        earlier_gradients = gradients if self._accumulates else 0
        # A tied or sharded head's gradient waits until the backward pass ends.
        head_gradient_waits = share.blocks.has_head and (self._config.tie_word_embeddings or self._uses_fsdp)
        waiting = self._table_gradient() if head_gradient_waits else 0

        in_last_block = _Transient(earlier_gradients + waiting, saved + working, 0, buffers.in_block)
        in_first_block = _Transient(gradients + waiting, saved_by_other_forests + working + hidden, 0, buffers.in_block)
        at_end = _Transient(gradients + self._working_at_end(), saved_by_other_forests, 0, buffers.at_end)
        moments = [in_last_block, in_first_block, at_end]
        if share.blocks.has_head:
            around_head = 3 * hidden + self._sizes.gathered_hidden
            moments.append(_Transient(earlier_gradients, saved + around_head, self._logits(), buffers.in_head))
        return moments

    def _tensors_while_scoring(self) -> Memory:
        """Returns the tensors of a forward pass that saves nothing: one sublayer's at a time, and then the head's."""
        share = self._share
        sublayers = [sublayer for kind in share.counts for sublayer in self._block_memory[kind]]
        in_block = max((sublayer.saved for sublayer in sublayers), default=0)
        activations = in_block + 3 * self._sizes.residual + self._rounded_weights()
        logits = self.logit_chunk() if self._model.supports(Feature.CHUNKED_LOSS) else self._logits() / 2
        state = 0 if self._plan.offloads("optimizer") else self._optimizer_state()
        return Memory(share.whole.stored, 0, state, activations, logits, self._fsdp_buffers().in_head)

    # Gradients and the optimizer

    def _gradients(self) -> float:
        return self._share.whole.trained * self._plan.trained_itemsize

    def _gradients_in_fsdp(self) -> float:
        """Returns the bytes of those gradients that FSDP reduces."""
        parts = (self._share.dense, self._share.experts)
        return sum(part.trained for part in parts if part.reduced) * self._plan.trained_itemsize

    def _table_gradient(self) -> float:
        """Returns the bytes of the head's or the embedding's gradient, as the backward pass first makes it."""
        if not self._stats.trains_all:
            return 0
        itemsize = self._itemsize if self._uses_fsdp else self._plan.trained_itemsize
        return self._head_numel * itemsize

    def _optimizer_state(self) -> float:
        share = self._share
        trained = TrainedCounts(
            total=share.whole.trained,
            in_matrices=share.whole.trained_matrices,
            outside_blocks=share.root.trained + share.embedding.trained,
        )
        return optimizer_state_bytes(self._optimizer, self._plan.trained_itemsize, trained)

    def _working_at_end(self) -> float:
        """Returns the temporaries at a step's end.

        They are the embedding's gradient before it is added to the rest, or else the optimizer's fp32 copies.
        """
        share = self._share
        embedding_gradient = 0.0
        if share.blocks.has_embedding:
            copies = int(self._accumulates) + int(self._config.tie_word_embeddings)
            embedding_gradient = self._table_gradient() * copies

        # With two fp32 moments on the device, the optimizer needs no copies.
        if not self._plan.offloads("optimizer") and self._optimizer_state() == 2 * FP32 * share.whole.trained:
            return embedding_gradient
        head_shard = self._head_numel / self._layout.weight_shards if self._stats.trains_all else 0.0
        largest_weight = max(head_shard, share.whole.trained / max(share.layers, 1) / 4)
        upcast_copies = min(largest_weight, UPCAST_AT_A_TIME) * _BYTES_WHILE_UPCAST
        return max(embedding_gradient, upcast_copies)

    # Activations

    def _blocks_in_flight(self) -> dict[int, int]:
        """Counts the blocks of each kind, each once for every forest that awaits its backward pass there."""
        counts = dict.fromkeys(self._share.counts, 0)
        for forests, stage in zip(self._in_flight, self._share.blocks.by_stage, strict=True):
            for kind, count in stage:
                counts[kind] += forests * count
        return counts

    def _saved_by_blocks(self) -> float:
        """Returns the bytes that the blocks have saved for the backward pass when the forward pass ends."""
        layout = self._layout
        blocks = [(count, self._block_memory[kind]) for kind, count in self._blocks_in_flight().items()]

        # The last block's MLP may see only the nodes that predict.
        last_mlp = self._block_memory[self._stats.kind_of_layer[-1]].mlp
        prunes = layout.pipeline == 1 and self._model.prunes_last_block(layout.tensor, layout.expert)
        pruned_fraction = 1 - self._load.predicting if prunes else 0

        if self._plan.recompute == "none":
            saved = sum(count * (block.mixer.saved + block.mlp.saved) for count, block in blocks)
            return saved - pruned_fraction * last_mlp.saved + self._saved_casts()
        if self._plan.recompute == "selective":
            kept = sum(count * (self._sizes.residual + block.mixer.kept + block.mlp.kept) for count, block in blocks)
            return kept - pruned_fraction * last_mlp.kept
        # With full recomputation, a block saves only its input.
        if self._plan.offloads("activations"):
            return 0
        return sum(count for count, _ in blocks) * self._sizes.residual

    def _saved_beside_blocks(self) -> float:
        """Returns the bytes that the stages save outside their blocks.

        A pipeline's stage also keeps what it sent on, and the messages that are under way.
        """
        beside_blocks = self._model.memory_beside_blocks(self._sizes) + self._saved_for_images()
        if self._layout.pipeline == 1:
            return beside_blocks
        hidden = self._sizes.residual
        # If the blocks' inputs are offloaded, what a stage received is kept for its own sake.
        boundary_copies = 2 if self._plan.offloads("activations") else 1
        per_forest = beside_blocks + hidden * boundary_copies
        return sum(self._in_flight) * per_forest + 2 * hidden

    def _saved_for_images(self) -> float:
        """Returns the vision tower's bytes, roughly, since its code is transformers'.

        One image's working memory counts as if it lasted through the step.
        """
        vision = self._config.vision
        if not vision or not self._share.blocks.has_embedding:
            return 0
        image_fraction, largest_image = self._load.images
        layers, hidden_size = vision.tower_size
        parameters, trained = self._stats.tower
        per_token_and_layer = vision.patches_per_token * hidden_size * _SAVED_BY_A_TOWER_LAYER * self._itemsize
        working = largest_image * per_token_and_layer
        if not trained:
            return working + DEVICE_CACHE_BYTES

        tokens: float = largest_image
        if self._plan.recompute == "none":
            tokens = max(largest_image, min(2 * image_fraction, 1) * self._sizes.rows)
        saving_layers = layers if trained == parameters else 0.1
        return tokens * per_token_and_layer * saving_layers + working

    def _saved_casts(self) -> float:
        """Returns the bytes of trained weights that compiled blocks keep in half precision.

        An eager block casts them again instead.
        """
        if not self._plan.compile or self._plan.is_fp8:
            return 0
        kinds = self._share.kinds
        cast_numel = sum(count * kinds[kind].dense.cast for kind, count in self._blocks_in_flight().items())
        return self._itemsize * cast_numel

    def _rounded_weights(self) -> float:
        """Returns the bytes of the weights that `qat` has rounded, and of its temporaries while it rounds one.

        Unless all are kept for the step, they are those of one block and of the head.
        """
        share = self._share
        if not share.rounded:
            return 0
        blocks = [share.kinds[kind] for kind in share.counts]
        in_one_block = max((dense.rounded + experts.rounded for dense, experts in blocks), default=0)
        values = share.rounded if self._plan.keeps_rounded else in_one_block + share.root.rounded
        chunk = MAX_CHUNK_ON_A_CPU if self._is_cpu else MAX_CHUNK
        at_once = min(max(self._largest_projection(), share.root.rounded), chunk)
        return values * self._itemsize + at_once * _BYTES_WHILE_ROUNDED

    def _working_in_block(self, block: BlockMemory) -> float:
        """Returns the bytes that a block's backward pass needs besides what is saved.

        They are what it recomputes, its temporaries, and the other forms of a weight.
        """
        mixer, mlp = block
        hidden = self._sizes.residual
        if self._plan.recompute == "none":
            recomputed = 0.0
        elif self._plan.recompute == "full":
            recomputed = mixer.saved + mlp.saved
        else:
            recomputed = max(mixer.saved + mlp.saved - mixer.kept - mlp.kept, 0)

        fp32_copies = 2 if self._itemsize == FP32 else 4
        in_norm = hidden / self._itemsize * FP32 * fp32_copies + hidden
        freed_by_mlp = mlp.saved - hidden
        temporaries = max(mlp.working, max(mixer.working, in_norm) - freed_by_mlp)
        return recomputed + hidden + temporaries + self._projection_copies()

    def _projection_copies(self) -> float:
        """Returns the bytes in the copies and the new gradient of the largest projection, while it is in use."""
        plan = self._plan
        bytes_per_element = WEIGHT_FORMATS[plan.weight_format].working_itemsize(self._itemsize)
        if self._stats.trains_all:
            gradient_itemsize = self._itemsize
            if self._share.whole.cast:
                gradient_itemsize += plan.trained_itemsize
            bytes_per_element += gradient_itemsize
        return self._largest_projection() * bytes_per_element

    def _largest_projection(self) -> float:
        ranks = (self._layout.tensor, self._layout.expert)
        return self._stats.cached(ranks, lambda: self._stats.largest_projection(*ranks))

    def _logits(self) -> float:
        """Returns the bytes of the logits, with the copies and the gradient of the head that exist beside them."""
        if self._config.labels:
            return 0
        if not self._model.supports(Feature.CHUNKED_LOSS):
            return self._sizes.rows * self._config.vocab_size * 4 * FP32
        chunk = self.logit_chunk()
        if len(self._stats.embedding) > 1:  # for new tokens' sake, the table is put together and has a gradient
            return chunk + self._head_numel * (FP32 + 2 * self._itemsize)
        if not self._stats.trains_all:
            return chunk
        head_gradient = FP32 * self._head_numel
        head_in_half = 0 if self._itemsize == FP32 else self._head_numel * self._itemsize
        cast_head = head_in_half if self._share.root.cast else 0
        return head_gradient + cast_head + max(chunk, chunk / 3 + head_in_half)

    def logit_chunk(self) -> float:
        """Returns the bytes of one chunk of logits, or zero on a rank without the head."""
        if not self._share.blocks.has_head:
            return 0.0
        predicting = max(self._sizes.gathered_rows * self._load.predicting, 1)
        rows = min(predicting, self._plan.logit_chunk)  # chunks are even, so fewer targets can make a larger one
        is_fp32 = self._itemsize == FP32
        bytes_per_logit = FP32 if is_fp32 else FP32 + 2
        chunk = rows * self._config.vocab_size / self._layout.tensor * bytes_per_logit
        if self._config.logit_cap:
            chunk *= 1 + 0.7 * (2 if is_fp32 else 1)
        return chunk

    # Communication

    def _fsdp_buffers(self) -> _FSDPBuffers:
        share = self._share
        if not share.whole.gathered:
            return _FSDPBuffers(0, 0, 0)
        blocks = [share.kinds[kind] for kind in share.counts]
        block_weights = max((dense.gathered + experts.gathered for dense, experts in blocks), default=0)
        block_gradient = FP32 * max((dense.reduced + experts.reduced for dense, experts in blocks), default=0)
        last_gradients = FP32 * (share.root.reduced + share.embedding.reduced)

        if self._plan.keep_gathered:
            always = share.whole.gathered
            if self._accumulates:
                always += FP32 * share.whole.reduced
                at_end = always
            else:
                at_end = always + last_gradients
            return _FSDPBuffers(always, always + block_gradient, at_end)

        always = share.root.gathered
        if self._accumulates and self._layout.replicas > 1:
            always += FP32 * share.whole.trained  # gradients that await the all-reduce among replicas
        if self._layout.pipeline > 1:
            always += len(share.blocks.last) * block_weights  # these stay gathered while other forests pass
        after_embedding = share.root.gathered if share.tied.gathered else block_weights
        at_start = 2 * share.embedding.gathered + after_embedding
        prefetched = max((dense.travelling + experts.travelling for dense, experts in blocks), default=0)
        in_head = always + block_weights + prefetched
        return _FSDPBuffers(in_head, in_head + block_gradient, always + max(at_start, last_gradients))
