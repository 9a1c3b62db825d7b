"""Estimates how long a step takes, from its FLOPs and bytes, its traffic between ranks, and a pipeline's bubble.

A forest is a microbatch, and a node is one of its tokens. Blocks that are alike are of one kind. The rates of a GPU's
kernels and of its host are fitted to compiled runs on one H100. The rest are round figures. `plan --measure` corrects
each part by what it finds on the hardware at hand. See docs/planning.md.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from sapwood._models.costs import ActivationSizes
from sapwood._plan.plan import Plan
from sapwood._planner.corrections import Corrections
from sapwood._planner.hardware import Hardware, matmul_flops
from sapwood._planner.overlaps import block_overlaps
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.shares import RankShare, shares_of
from sapwood._planner.traffic import Sent, Traffic
from sapwood._planner.workload import Workload

# The fractions of a GPU's peak that kernels reach.
_MATMUL_EFFICIENCY = 0.74
_FP8_MATMUL_EFFICIENCY = 0.72
_FLASH_EFFICIENCY = 0.33
_TILED_EFFICIENCY = 0.08

_FLOPS_PER_BYTE = 300  # a GPU's peak FLOP/s, over the bytes a second that its memory moves
_LINK_EFFICIENCY = 0.75  # the fraction of a link's speed that a collective gets
_HOST_BANDWIDTH = 25e9  # bytes a second between a device and the host
# Seconds for each rank that a collective passes, within a machine and when it leaves the machine.
_LINK_LATENCY = 2e-6
_NETWORK_LATENCY = 6e-6
# Stand-ins where no peak is known. Choices then rest on proportions alone, and don't vary from one start to the next.
_NOMINAL_CPU_FLOPS = 1e11
_NOMINAL_GPU_FLOPS = 1e14

# Seconds that the host spends on a block, forward and backward, and the factors that recomputation puts on them.
_COMPILED_DISPATCH = 4e-3
_EAGER_DISPATCH = 7e-3
_DISPATCH_BY_RECOMPUTE = {"none": 1, "full": 1.4, "selective": 1.8}

# All but the large matmuls and attention's scores takes as long as moving what a block saves, this many times.
_COMPILED_MOVES = 6
_EAGER_MOVES = 12
_MOVES_FOR_ADAPTERS = 3
_MOVES_FOR_FP8 = 3
_BYTES_TO_ROUND = 70  # that `qat` moves for each value of a weight

_DIMENSIONS_INSIDE_BLOCKS = ("tensor", "context", "expert")
_MIN_COMPUTING_SHARE = 0.1  # of the blocks' measured time, however slow their collectives were on their own


class Rates(NamedTuple):
    """The speeds that a device reaches under a plan."""

    matmuls: float  # FLOP/s, as are the next two
    head: float
    attention: float
    memory: float  # bytes a second
    dispatch: float  # seconds that the host spends on a block, forward and backward
    overlap: float  # the fraction of FSDP's traffic, and of the host's work, that the device's work can hide


class StepParts(NamedTuple):
    """The seconds that a rank spends on each part of a step, without its collectives."""

    blocks: float
    head: float
    optimizer: float


def rates_of(hardware: Hardware, plan: Plan) -> Rates:
    """Returns the speeds that a device reaches under a plan."""
    if hardware.kind == "cpu":
        peak = _NOMINAL_CPU_FLOPS
        return Rates(matmuls=peak, head=peak, attention=0.4 * peak, memory=peak / 8, dispatch=1e-3, overlap=0)

    half_peak = hardware.peak("bf16") or _NOMINAL_GPU_FLOPS
    peak = half_peak / 16 if plan.precision == "fp32" else half_peak
    head = _MATMUL_EFFICIENCY * peak
    if plan.is_fp8:
        fp8_peak = hardware.peak("fp8") or 2 * half_peak
        matmuls = _FP8_MATMUL_EFFICIENCY * fp8_peak
    else:
        matmuls = head
    attention = peak * (_FLASH_EFFICIENCY if plan.attention == "flash" else _TILED_EFFICIENCY)
    memory = half_peak / _FLOPS_PER_BYTE
    dispatch = _COMPILED_DISPATCH if plan.compile else _EAGER_DISPATCH
    return Rates(matmuls, head, attention, memory, dispatch, overlap=0.9)


def step_seconds(
    stats: ParamStats, hardware: Hardware, plan: Plan, work: Workload, corrections: Corrections | None = None
) -> float:
    """Returns the seconds of a usual step on the rank that takes longest.

    With `corrections` the figure is a forecast. Without them it serves to rank plans, and `calibration` makes it one.
    """
    time_model = _TimeModel(stats, hardware, plan, work, corrections or Corrections())
    return max(map(time_model.step_seconds, shares_of(stats, plan)))


def corrected_by(
    measured: StepParts, collectives: Corrections, stats: ParamStats, hardware: Hardware, plan: Plan, work: Workload
) -> Corrections:
    """Returns `collectives` with the further corrections under which a usual step's parts take the `measured` times.

    The plan has no pipeline. The blocks were timed with the collectives inside them, which are taken off here.
    """
    (share,) = shares_of(stats, plan)
    time_model = _TimeModel(stats, hardware, plan, work, collectives)
    modelled = time_model.step_parts(share)
    traffic_seconds = time_model.traffic_seconds(share)
    inside_blocks = sum(traffic_seconds.get(dimension, 0) for dimension in _DIMENSIONS_INSIDE_BLOCKS)
    computing = max(measured.blocks - inside_blocks, _MIN_COMPUTING_SHARE * measured.blocks)
    return replace(
        collectives,
        blocks=computing / modelled.blocks,
        head=measured.head / modelled.head,
        optimizer=measured.optimizer / modelled.optimizer,
    )


def calibration(hardware: Hardware, plan: Plan) -> float | None:
    """Returns the factor that turns `step_seconds` into a forecast, or None if the device's rate isn't known.

    A CPU's rate is measured.
    """
    if hardware.kind == "cpu":
        local_ranks = min(plan.layout.devices, hardware.per_machine)  # which share the cores
        return _NOMINAL_CPU_FLOPS / (0.8 * matmul_flops(plan.dtype) / local_ranks)
    return 1.0 if hardware.peak(plan.dtype) else None


class _TimeModel:
    """Estimates the time of a usual step under one plan, for any of the pipeline's ranks."""

    def __init__(
        self, stats: ParamStats, hardware: Hardware, plan: Plan, work: Workload, corrections: Corrections
    ) -> None:
        self._corrections = corrections
        self._stats = stats
        self._hardware = hardware
        self._plan = plan
        self._layout = plan.layout
        self._work = work
        self._rates = rates_of(hardware, plan)
        self._config = stats.model.config
        self._forests, self._nodes = work.usual_forests(plan)
        self._rows = self._nodes / plan.layout.ranks_per_forest  # a forest's nodes on one rank
        self._forward_fraction = 1 / 3 if stats.trains_all else 1 / 2  # the forward pass's part of the matmuls

    def step_seconds(self, share: RankShare) -> float:
        """Returns the seconds of a step on the rank that has this share of the model."""
        layout = self._layout
        forests = self._forests
        overlap = self._rates.overlap

        parts = self.step_parts(share)
        seconds_by_dimension = self.traffic_seconds(share)
        fsdp_seconds = seconds_by_dimension.pop("shards", 0) + seconds_by_dimension.pop("expert_shards", 0)
        once_a_step = seconds_by_dimension.pop("replicas", 0)
        # What isn't timed is taken to be as much faster or slower as the blocks are.
        tower = self._tower_seconds(share) * self._corrections.blocks
        rounding = self._rounding_seconds(share) * self._corrections.blocks
        per_forest = tower + (parts.blocks + parts.head + sum(seconds_by_dimension.values())) / forests
        if self._plan.keep_gathered:
            once_a_step += fsdp_seconds
        else:
            per_forest = overlapped(per_forest, fsdp_seconds / forests, overlap)

        # While a pipeline fills and drains, its ranks wait. With few forests, it never is full.
        ticks = max(forests * layout.interleave + layout.pipeline - 1, layout.stages + forests - 1)
        before_last_forest = per_forest * (ticks / layout.interleave - 1)
        last_forest = overlapped(per_forest, once_a_step, overlap)
        return before_last_forest + last_forest + parts.optimizer + rounding

    def step_parts(self, share: RankShare) -> StepParts:
        """Returns the seconds of a step's parts on the rank that has this share of the model."""
        corrections = self._corrections
        head = self._head_seconds() if share.blocks.has_head else 0
        blocks = self._forest_seconds(share) - head - self._tower_seconds(share)
        return StepParts(
            blocks=self._forests * blocks * corrections.blocks,
            head=self._forests * head * corrections.head,
            optimizer=self._optimizer_seconds(share) * corrections.optimizer,
        )

    def traffic_seconds(self, share: RankShare) -> dict[str, float]:
        """Returns the seconds of a step's collectives on the rank that has this share, by the layout's dimension."""
        traffic = Traffic(self._stats, self._plan, share, self._forests, self._nodes, self._work.usual_predicting)
        seconds_by_dimension = {}
        for dimension, sent in traffic.sent.items():
            modelled = communication_seconds(dimension, sent, *self._layout.group(dimension), self._hardware)
            seconds = modelled * self._corrections.collectives.get(dimension, 1)
            if sent.beside_matmuls:
                beside_matmuls = seconds * sent.beside_matmuls / sent.bytes
                seconds -= self._rates.overlap * min(beside_matmuls, self._hiding_seconds(dimension, share))
            seconds_by_dimension[dimension] = seconds
        return seconds_by_dimension

    def _hiding_seconds(self, dimension: str, share: RankShare) -> float:
        """Returns the seconds of a step's matmuls beside which tensor or expert parallelism's collectives run."""
        flops = 0.0
        for kind, count in share.counts.items():
            block = block_overlaps(self._stats, kind)
            flops += count * (block.halved_flops / 2 if dimension == "tensor" else block.shared_flops)
        return self._forests * self._rows * flops / self._rates.matmuls * self._corrections.blocks

    def _forest_seconds(self, share: RankShare) -> float:
        """Returns the seconds that one forest takes to compute, forward and backward, in all of this rank's stages."""
        plan = self._plan
        rates = self._rates
        weights = share.whole
        seconds = self._rows * sum(count * self._block_seconds_per_node(kind) for kind, count in share.counts.items())

        # The weights are read, and their gradients added up.
        gradient_numel = weights.reduced or weights.trained
        weight_bytes = 2 * weights.used + 12 * gradient_numel
        weight_bytes -= 2 * share.embedding.used
        weight_bytes += 2 * (plan.trained_itemsize + plan.itemsize) * weights.cast  # in each pass
        if plan.overlaps_tensor:  # each half of the tokens reads them, and the halves' gradients are added
            weight_bytes += 2 * weights.used + 3 * plan.itemsize * gradient_numel
        mlp_chunks = self._rows / plan.mlp_chunk if plan.mlp_chunk else 0
        seconds += weight_bytes * (1 + mlp_chunks) / rates.memory

        if plan.offloads("activations"):
            width = self._config.stream_count * self._config.hidden_size
            seconds += 2 * share.layers * self._rows * width * plan.itemsize / _HOST_BANDWIDTH
        if share.blocks.has_head:
            seconds += self._head_seconds()
        seconds += self._tower_seconds(share)

        dispatch = share.layers * rates.dispatch * _DISPATCH_BY_RECOMPUTE[plan.recompute]
        overlap = rates.overlap / 2 if plan.layout.expert > 1 else rates.overlap
        return overlapped(seconds, dispatch, overlap)

    def _tower_seconds(self, share: RankShare) -> float:
        """Returns the seconds that a vision tower takes for one forest, if this rank has one."""
        vision = self._config.vision
        if not share.blocks.has_embedding or not vision:
            return 0
        parameters, trained = self._stats.tower
        patches = self._rows * self._work.images.share * vision.patches_per_token
        return patches * (2 * parameters + 4 * trained) / self._rates.head

    def _block_seconds_per_node(self, kind: int) -> float:
        """Returns the seconds that one node takes in a block of this kind, forward and backward."""
        plan = self._plan
        rates = self._rates
        flops = self._stats.flops.layers[kind]

        attention_flops = flops.of_attention(self._work.attended)
        extra_forward_passes = 0.0
        repeated_moves = 1.0
        if plan.recompute == "full":
            extra_forward_passes += 1
            attention_flops *= 1 + 1 / 3
        if plan.recompute != "none":
            repeated_moves += 0.4
        if plan.mlp_chunk:
            extra_forward_passes += 0.7
            repeated_moves += 0.3
        projection_flops = flops.per_node
        if plan.is_fp8 and not plan.fp8_experts:  # the routed experts then run at the rate of bf16
            projection_flops += block_overlaps(self._stats, kind).routed_flops * (rates.matmuls / rates.head - 1)
        projection_flops *= 1 + self._forward_fraction * extra_forward_passes

        one_node = ActivationSizes(1, self._config.hidden_size, plan.itemsize, streams=self._config.stream_count)
        block = self._stats.block_memory(one_node)[kind]
        moves = _COMPILED_MOVES if plan.compile else _EAGER_MOVES
        if not self._stats.trains_all:
            moves += _MOVES_FOR_ADAPTERS
        if plan.is_fp8:
            moves += _MOVES_FOR_FP8
        moved_bytes = (block.mixer.saved + block.mlp.saved) * moves * repeated_moves
        return projection_flops / rates.matmuls + attention_flops / rates.attention + moved_bytes / rates.memory

    def _head_seconds(self) -> float:
        """Returns the seconds that the head and the loss take for one forest."""
        plan = self._plan
        tensor = self._layout.tensor
        rows = self._rows * tensor * self._work.usual_predicting
        outputs = (self._config.labels or self._config.vocab_size) / tensor

        logit_bytes = rows * outputs * (12 if plan.compile_loss else 30)
        bytes_per_weight = 2 * plan.itemsize
        if self._stats.trains_all:
            bytes_per_weight += 10
        weight_bytes = outputs * self._config.hidden_size * bytes_per_weight
        moved_bytes = logit_bytes + weight_bytes * math.ceil(rows / plan.logit_chunk)
        return rows * self._stats.flops.head / tensor / self._rates.head + moved_bytes / self._rates.memory

    def _rounding_seconds(self, share: RankShare) -> float:
        """Returns the seconds in which `qat` rounds the weights: once, or for each forest and its recomputation."""
        times = 1 if self._plan.keeps_rounded else 2 * self._forests
        return times * share.rounded * _BYTES_TO_ROUND / self._rates.memory

    def _optimizer_seconds(self, share: RankShare) -> float:
        state_bytes = 2 * share.whole.trained * self._plan.trained_itemsize
        seconds = 4 * state_bytes / self._rates.memory
        if self._plan.offloads("optimizer"):
            seconds += 2 * state_bytes / _HOST_BANDWIDTH
        return seconds


def overlapped(first: float, second: float, overlap: float) -> float:
    """Returns the seconds of two tasks, if the fraction `overlap` of the shorter is hidden behind the longer."""
    return first + second - overlap * min(first, second)


def ranks_in_a_machine(ranks: int, stride: int, hardware: Hardware) -> int:
    """Returns how many of a process group's ranks, which lie `stride` apart, are in one machine."""
    return min(max(hardware.per_machine // stride, 1), ranks)


def communication_seconds(dimension: str, sent: Sent, ranks: int, stride: int, hardware: Hardware) -> float:
    """Returns the seconds of a rank's traffic across one dimension, whose groups have `ranks` ranks `stride` apart."""
    local_ranks = ranks_in_a_machine(ranks, stride, hardware)
    is_within_machine = local_ranks == ranks
    link = _LINK_EFFICIENCY * hardware.link * 1e9
    network = _LINK_EFFICIENCY * hardware.network * 1e9

    if hardware.kind == "cpu":
        # gloo's reduce-scatter is a whole all-reduce.
        size = sent.bytes * 1.5 if dimension.endswith("shards") else sent.bytes
        bandwidth = link if is_within_machine else min(link, network)
        return size / bandwidth + sent.calls * 2e-4
    if dimension == "pipeline":
        bandwidth = link if is_within_machine else network
        return sent.bytes / bandwidth + sent.calls * _NETWORK_LATENCY
    if is_within_machine:
        return sent.bytes / link + sent.calls * ranks * _LINK_LATENCY
    if dimension == "expert":
        # Each rank's own network card carries what it sends to other machines.
        leaving = sent.bytes * (ranks - local_ranks) / (ranks - 1)
        return max(leaving / network, (sent.bytes - leaving) / link) + sent.calls * ranks * _LINK_LATENCY
    # Rings leave a machine once each, and a group's ranks there lend them a network card each.
    return sent.bytes / min(link, local_ranks * network) + sent.calls * ranks * _NETWORK_LATENCY
