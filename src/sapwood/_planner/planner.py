"""Resolves every speed and memory `auto` to the fastest choice that fits. None of them changes the result.

For one layout of the devices, it lists the candidate plans, orders them by the time model, and takes the first that
fits by the memory model with room to spare. A forest is a microbatch, in which examples share their common prefixes.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from sapwood._config.values import Auto, size_in_bytes
from sapwood._errors import Refused
from sapwood._files import cache_folder
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._plan.parallel_dims import ParallelDims
from sapwood._plan.plan import FeatureCachePlan, Plan
from sapwood._planner.checks import refuse_uneven_division, refuse_unsupported_settings
from sapwood._planner.communicators import communicator_bytes
from sapwood._planner.cpu_memory import bytes_while_exporting
from sapwood._planner.estimate import PlanEstimate
from sapwood._planner.hardware import Hardware
from sapwood._planner.memory import MemoryModel
from sapwood._planner.overlaps import with_overlaps
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.passes import forward_seconds
from sapwood._planner.pinned_state import unused_in_slabs
from sapwood._planner.recurrence import choose_recurrence
from sapwood._planner.sampling import SamplingLoad, plan_sampling, rows_wanted
from sapwood._planner.sampling_time import sampling_seconds
from sapwood._planner.settings import PlanSettings
from sapwood._planner.shares import shares_of
from sapwood._planner.timing import step_seconds
from sapwood._planner.weight_copies import weight_copies
from sapwood._planner.workload import ForestLoad, Workload

_STEPS_THAT_REPAY_COMPILING = 50
# Tokens in a forest besides its longest example. Each forest reads every weight twice, which larger ones than this
# hardly notice.
_EXTRA_TOKENS_ON_A_CPU = 4096
_SHARES_LITTLE = 0.9  # of a step's tokens are nodes
_MLP_CHUNKS = (None, 4096, 512)
_OFFLOADS = ("none", "activations", "optimizer", "all")
# How far the memory model may be off, as a fraction of the limit. A plan with less than that to spare is tight.
_MEMORY_ERROR_ON_A_CPU = 0.1
_MEMORY_ERROR = 0.05


class _Options(NamedTuple):
    """The candidates for each field of `Plan` that trades speed for memory. Each runs from fastest to smallest."""

    micro_tokens: Sequence[int]
    recompute: Sequence[str]
    keep_gathered: Sequence[bool]
    logit_chunk: Sequence[int]
    offload: Sequence[str]
    mlp_chunk: Sequence[int | None]
    keeps_rounded: Sequence[bool]

    def pinned(self, **indices: int) -> "_Options":
        """Returns the options with each named field narrowed to its candidate at that index."""
        narrowed = {name: [getattr(self, name)[index]] for name, index in indices.items()}
        return self._replace(**narrowed)


class ModelsBeside(Protocol):
    """The models that don't train, such as a teacher."""

    def bytes(self, plan: Plan, load: ForestLoad) -> float:
        """Returns their memory on the device that has the most of it."""

    def seconds(self, policy: ParamStats, hardware: Hardware, plan: Plan, work: Workload) -> float:
        """Returns their seconds in a usual step. `policy` describes the model that trains."""


class PlanChooser:
    """Chooses among the plans for one layout. Its constructor refuses settings that the run can't have."""

    def __init__(
        self,
        settings: PlanSettings,
        hardware: Hardware,
        layout: ParallelDims,
        stats: ParamStats,
        work: Workload,
        others: ModelsBeside,
    ) -> None:
        self._settings = settings
        self._hardware = hardware
        self._stats = stats
        self._work = work
        self._others = others
        self._scoring_seconds: dict[tuple[int, bool, int], float] = {}
        self._error = _MEMORY_ERROR_ON_A_CPU if hardware.kind == "cpu" else _MEMORY_ERROR
        self._base_plan = self._make_base_plan(layout)
        self._options = _options(settings, hardware, layout, stats.model, work)

        local_ranks = min(layout.devices, hardware.per_machine)
        if settings.memory.limit not in ("auto", "none"):
            self._limit = size_in_bytes(settings.memory.limit)
        elif hardware.kind == "cpu":
            self._limit = hardware.memory // local_ranks
        else:
            self._limit = hardware.memory
        self._host_limit = hardware.host_memory_with(layout.devices) // local_ranks

    def choose(self) -> PlanEstimate:
        """Returns the fastest plan that fits, unless it is tight for too little gain, or the smallest if none fits."""
        return self._best(self._options)

    def smallest(self) -> PlanEstimate:
        """Returns the best plan among those that need the least memory. It shows quickly whether any plan fits."""
        return self._best(self._smallest_options)

    @property
    def _smallest_options(self) -> _Options:
        return self._options.pinned(micro_tokens=-1, recompute=-1, keep_gathered=-1, logit_chunk=-1, keeps_rounded=-1)

    def step_time_bounds(self) -> Iterator[float]:
        """Yields ever tighter lower bounds, or nearly that, on the seconds of a step in this layout.

        Each costs more to find than the one before. The last is infinite if no plan fits.
        """
        usual = self._options.pinned(logit_chunk=-2, offload=0, mlp_chunk=0, keeps_rounded=0)
        sizes = usual.micro_tokens

        def best_case_seconds(recompute: str, keep_gathered: bool) -> float:
            size = sizes[-1] if keep_gathered and self._base_plan.layout.pipeline > 1 else sizes[0]
            options = usual._replace(micro_tokens=[size], recompute=[recompute], keep_gathered=[keep_gathered])
            (plan,) = self._plans(options)
            return self._seconds(plan)

        # The first bound ignores memory.
        yield best_case_seconds(usual.recompute[0], usual.keep_gathered[0])

        *faster_plans, leanest_plan = self._plans(usual.pinned(micro_tokens=-1))
        if self._estimate(leanest_plan, 0).fits:
            fitting_plans = (plan for plan in faster_plans if self._estimate(plan, 0).fits)
            first_fitting = next(fitting_plans, leanest_plan)
            yield best_case_seconds(first_fitting.recompute, first_fitting.keep_gathered)
            every_other_size = usual._replace(micro_tokens=sizes[::-2])
            best = self._best(every_other_size)
            yield best.seconds + best.penalty
            return

        # None of the usual options fits, so only offloading or smaller chunks can help.
        yield self._seconds(leanest_plan)
        *_, smallest_plan = self._plans(self._smallest_options)
        if self._estimate(smallest_plan, 0).peak <= self._limit:
            estimate = self.smallest()
            yield estimate.seconds if estimate.fits else math.inf
        else:
            yield math.inf

    def _make_base_plan(self, layout: ParallelDims) -> Plan:
        """Returns a plan with the choices that don't trade speed for memory. `_plans` fills in the others."""
        settings = self._settings
        hardware = self._hardware
        model = self._stats.model

        precision = _precision(settings.precision, settings.optimizer_dtype, hardware)
        if settings.qat and precision == "fp16":  # which `auto` picked, and which would round the weights again
            precision = "fp32"
        attention = _attention(settings.attention, hardware, precision)
        refuse_unsupported_settings(
            model,
            layout,
            compile=settings.compile,
            precision=settings.precision,
            lora_quantize=settings.lora_quantize,
            lora_dropout=settings.lora_dropout,
            mlp_chunk=settings.memory.mlp_chunk,
            attention=settings.attention,
        )
        refuse_uneven_division(layout, self._stats)

        compiles = _should_compile(settings.compile, hardware, precision, self._work.steps)
        # Before Ampere a loop over the experts is better than Triton, which uses no tensor cores there.
        grouped_experts = model.config.has_experts and (compiles or hardware.flash)
        fused_recurrence = model.config.has_scans and choose_recurrence(hardware, precision).uses_fla
        plan = Plan(
            layout=layout,
            precision=precision,
            micro_tokens=0,
            attention=attention,
            compile=compiles,
            compile_loss=compiles,
            is_compile_required=settings.compile is True,
            is_flash_required=settings.attention == "flash",
            grouped_experts=grouped_experts,
            fused_recurrence=fused_recurrence,
            usual_length=self._work.usual_length,
            shares_prefixes=settings.share_prefixes,
            trained_dtype=settings.optimizer_dtype,
            quantize=settings.qat or settings.lora_quantize,
            peak_flops=hardware.peak(precision),
            feature_cache=_feature_cache(model, settings.data_cache, settings.vision_cache_size),
        )
        plan = with_overlaps(plan, settings.parallel_overlap, hardware, self._stats)
        return restrict_plan_to_model(model, plan)

    def _plans(self, options: _Options) -> Iterator[Plan]:
        """Yields a plan for each combination of the options that makes sense."""
        is_chunk_auto = self._settings.memory.mlp_chunk == "auto"
        for choices in itertools.product(*options):
            micro_tokens, recompute, keep_gathered, logit_chunk, offload, mlp_chunk, keeps_rounded = choices
            if self._settings.qat and not keeps_rounded and recompute == "none":
                continue  # the backward pass would keep every rounded weight all the same
            if recompute != "full" and offload not in ("none", "optimizer"):
                continue  # offloading activations moves the inputs that full recomputation keeps
            if is_chunk_auto and mlp_chunk and (mlp_chunk >= micro_tokens or recompute == "selective"):
                continue  # chunks would be pointless
            yield replace(
                self._base_plan,
                micro_tokens=micro_tokens,
                recompute=recompute,
                keep_gathered=keep_gathered,
                logit_chunk=logit_chunk,
                offload=offload,
                mlp_chunk=mlp_chunk,
                keeps_rounded=keeps_rounded,
            )

    def _best(self, options: _Options) -> PlanEstimate:
        """Returns the plan with these options that fits at the least cost, or the smallest if none fits."""
        timed_plans = [(self._seconds(plan), plan) for plan in self._plans(options)]
        timed_plans.sort(key=lambda pair: pair[0])
        tried = []
        seconds_to_beat = math.inf
        for seconds, plan in timed_plans:
            if seconds >= seconds_to_beat:
                break
            estimate = self._estimate(plan, seconds)
            tried.append(estimate)
            if estimate.fits and not self._crowds_sampling(estimate):
                seconds_to_beat = min(seconds_to_beat, seconds + estimate.penalty)
        if fitting := [estimate for estimate in tried if estimate.fits]:
            best = min(fitting, key=lambda estimate: estimate.cost)
        else:
            best = min(tried, key=lambda estimate: (estimate.peak > self._limit, estimate.peak))

        if self._settings.memory.limit == "none":
            return replace(best, limit=None)
        return best

    def _crowds_sampling(self, estimate: PlanEstimate) -> bool:
        """Returns whether a plan's activations leave the engines beside them too little room for all their rows."""
        sampling = estimate.plan.sampling
        if not sampling or not estimate.snapshots:
            return False
        return sampling.rows < rows_wanted(self._settings, self._hardware, self._sampling_load)

    @property
    def _sampling_load(self) -> SamplingLoad:
        """The most that one device generates at once."""
        load = self._work.sampling
        assert load
        return load._replace(replies=-(-load.replies // self._base_plan.layout.devices))

    def _seconds(self, plan: Plan) -> float:
        """Returns the seconds of a usual step's updates, and of its passes without a gradient."""
        arguments = (self._stats, self._hardware, plan, self._work)
        passes = self._work.passes
        key = (plan.micro_tokens, plan.keep_gathered, plan.logit_chunk)  # the other options serve the backward pass
        if key not in self._scoring_seconds:
            by_policy = passes.policy * forward_seconds(*arguments) if passes.policy else 0
            self._scoring_seconds[key] = by_policy + self._others.seconds(*arguments)
        return passes.updates * step_seconds(*arguments) + self._scoring_seconds[key]

    def _estimate(self, plan: Plan, seconds: float) -> PlanEstimate:
        """Returns a plan with the memory that it needs. If the run generates, the plan gains its sampling part."""
        work = self._work
        by_load = [self._with_memory(plan, seconds, load) for load in work.forest_loads(plan)]
        estimate = max(by_load, key=lambda estimate: estimate.memory.total)
        estimate = replace(estimate, host_memory=max(estimate.host_memory for estimate in by_load))
        if not work.sampling:
            return estimate

        up_to_the_limit = self._with_sampling(estimate, self._limit)
        if not up_to_the_limit.is_tight:
            return up_to_the_limit
        # The cache takes what it is given, so it needn't make a plan tight.
        with_room = self._with_sampling(estimate, int(self._limit * (1 - self._error)))
        return with_room if with_room.fits and with_room.cost < up_to_the_limit.cost else up_to_the_limit

    def _with_sampling(self, estimate: PlanEstimate, limit: int) -> PlanEstimate:
        """Returns an estimate with the plan's sampling part, which is sized for a device of `limit` bytes."""
        stats = self._stats
        plan = estimate.plan
        step = self._work.sampled_step
        snapshots = self._settings.staleness + 1 if self._settings.staleness else 0
        free_bytes = limit - estimate.between_steps
        if snapshots:
            free_bytes = (limit - estimate.memory.total) // snapshots
        copies = weight_copies(stats, plan, is_snapshot=bool(snapshots))
        sampling = plan_sampling(
            self._settings, self._hardware, stats.model, plan.itemsize, self._sampling_load, free_bytes, copies
        )
        plan = replace(plan, sampling=sampling)
        seconds = sampling_seconds(stats, self._hardware, plan, step) if step else 0
        return replace(estimate, plan=plan, snapshots=snapshots, sampling_seconds=seconds)

    def _with_memory(self, plan: Plan, seconds: float, load: ForestLoad) -> PlanEstimate:
        """Returns a plan with the memory that it needs for these forests, on the rank that needs the most."""
        stats = self._stats
        work = self._work
        other_weights = self._others.bytes(plan, load)
        is_cpu = self._hardware.kind == "cpu"
        min_total = bytes_while_exporting(stats) if is_cpu and self._settings.writes_model else 0

        memory_by_rank = {}
        host_memory = 0
        for share in shares_of(stats, plan):
            memory_model = MemoryModel(stats, self._settings.optimizer_name, plan, load, share, is_cpu)
            memory = memory_model.on_device(communicator_bytes(self._settings, stats, plan.layout, self._hardware))
            extra_logits = (work.logit_copies - 1) * memory_model.logit_chunk()
            memory = replace(memory, weights=memory.weights + other_weights, logits=memory.logits + extra_logits)
            memory_by_rank[share.rank] = replace(memory, reserve=memory.reserve + max(min_total - memory.total, 0))
            on_host = memory_model.on_host()
            if self._hardware.kind == "cuda":
                on_host += unused_in_slabs(stats, self._settings.optimizer_name, plan, share)
            host_memory = max(host_memory, on_host)
        fullest = max(memory_by_rank, key=lambda rank: memory_by_rank[rank].total)
        memory = memory_by_rank[fullest]
        return PlanEstimate(plan, seconds, memory, fullest, host_memory, self._limit, self._host_limit, self._error)


# The choices that trade speed for memory


def _options(
    settings: PlanSettings,
    hardware: Hardware,
    layout: ParallelDims,
    model: CausalLM,
    work: Workload,
) -> _Options:
    """Returns the candidates for each choice. A setting that the user gave has only that one."""
    memory = settings.memory
    micro_tokens = settings.micro_tokens
    is_cpu = hardware.kind == "cpu"
    offloads_activations = memory.offload in ("activations", "all")
    if offloads_activations and memory.recompute not in ("auto", "full"):
        raise Refused(f"memory.offload={memory.offload} moves the inputs that memory.recompute=full keeps. Use that.")

    recomputes: Sequence[str]
    if memory.recompute != "auto":
        recomputes = [memory.recompute]
    elif offloads_activations:
        recomputes = ["full"]
    else:
        recomputes = ["none", "selective", "full"]

    offloads: Sequence[str]
    if memory.offload != "auto":
        offloads = [memory.offload]
    elif hardware.kind in ("cuda", "xpu"):
        offloads = _OFFLOADS
    else:
        offloads = ["none"]

    mlp_chunks: Sequence[int | None]
    if memory.mlp_chunk == "auto":
        mlp_chunks = _MLP_CHUNKS if model.supports(Feature.CHUNKED_MLP) else [None]
    elif memory.mlp_chunk == "none":
        mlp_chunks = [None]
    else:
        mlp_chunks = [memory.mlp_chunk]

    keeps_rounded = [bool(settings.qat)]
    if settings.qat and memory.recompute != "none":
        keeps_rounded.append(False)

    uses_fsdp = layout.replicas * layout.weight_shards > 1
    return _Options(
        micro_tokens=_micro_token_choices(is_cpu, layout, work) if micro_tokens == "auto" else [micro_tokens],
        recompute=recomputes,
        keep_gathered=(True, False) if uses_fsdp else (False,),
        logit_chunk=(512, 128) if is_cpu else (4096, 1024, 256),  # rows at a time
        offload=offloads,
        mlp_chunk=mlp_chunks,
        keeps_rounded=keeps_rounded,
    )


def _micro_token_choices(is_cpu: bool, layout: ParallelDims, work: Workload) -> list[int]:
    """Returns the forest sizes to try, the largest first.

    They run from room for the longest example and those that share a prefix with it, down to that example alone.
    A pipeline needs many forests, so there they go down to a usual example, and a longer one stands alone.
    """
    extra_tokens = _EXTRA_TOKENS_ON_A_CPU if is_cpu else 8192 * layout.ranks_per_forest
    min_size = work.usual_length if layout.pipeline > 1 else work.longest_trained
    sizes = [work.longest + extra_tokens]
    while sizes[-1] > max(min_size, 128):
        sizes.append(max(sizes[-1] * 3 // 4, min_size))
    trimmed = [_trim_to_even_forests(size, work, layout.dp_size) for size in sizes]
    return list(dict.fromkeys(trimmed))  # without duplicates, in order


def _trim_to_even_forests(size: int, work: Workload, dp_size: int) -> int:
    """Returns a forest size without the room that would never be used.

    Examples of one length that share little are divided evenly, so a forest needs room only for its share of them.
    """
    if work.usual_length < work.longest or size < work.longest or work.computed < _SHARES_LITTLE:
        return size
    examples_per_rank = math.ceil(work.examples * work.mean_length / work.longest / dp_size)
    forests = math.ceil(examples_per_rank / (size // work.longest))
    if forests == 1:
        return size
    return math.ceil(examples_per_rank / forests) * work.longest


# The choices that don't


def _precision(asked: str, optimizer_dtype: str, hardware: Hardware) -> str:
    """Returns the precision to train in, or refuses one that the device lacks. A CPU can do any, if slowly."""
    if "bf16" in hardware.dtypes:
        best = "bf16"
    elif hardware.kind != "cpu" and "fp16" in hardware.dtypes:
        best = "fp16"
    else:
        best = "fp32"

    needs_bf16 = optimizer_dtype == "bf16"
    precision = asked
    if asked == "auto":
        precision = "bf16" if needs_bf16 else best

    if hardware.kind != "cpu" and precision.removesuffix("_rowwise") not in hardware.dtypes:
        also = ""
        if needs_bf16 and best != "bf16":
            also = " and optimizer.name=adamw8bit in place of optimizer.dtype=bf16"
        raise Refused(
            f"The {hardware.name} has no {precision} arithmetic. Use precision={best}, which auto picks{also}."
        )
    return precision


def _attention(asked: str, hardware: Hardware, precision: str) -> str:
    """Returns the attention kernels to use, or refuses flash where it can't run."""
    can_use_flash = hardware.flash and precision != "fp32"
    if asked == "flash" and not can_use_flash:
        raise Refused(f"The flash kernels don't run on the {hardware.name} in {precision}. Use attention=tiled.")
    return "flash" if can_use_flash and asked != "tiled" else "tiled"


def _should_compile(asked: bool | Auto, hardware: Hardware, precision: str, steps: int | None) -> bool:
    """Returns whether the blocks and the loss are compiled. A run of unknown length counts as long enough."""
    if asked != "auto":
        return asked
    is_long_enough = not steps or steps >= _STEPS_THAT_REPAY_COMPILING
    if hardware.flash and is_long_enough:
        return True
    return precision.startswith("fp8") and hardware.kind != "cpu"


def _feature_cache(model: CausalLM, data_cache: str | None, cache_size: str) -> FeatureCachePlan | None:
    """Returns where a vision tower's features are cached, or None if there is no tower or no cache is wanted."""
    if not model.tower or cache_size == "none":
        return None
    return FeatureCachePlan(cache_folder(data_cache) / "features", size_in_bytes(cache_size))


def restrict_plan_to_model(model: CausalLM, plan: Plan) -> Plan:
    """Returns the plan without the optimizations that the model doesn't support."""
    if not model.supports(Feature.SHARED_PREFIXES):
        plan = replace(plan, shares_prefixes=False)
    if not model.supports(Feature.ATTENTION_KERNELS):
        plan = replace(plan, attention="transformers")
    if not model.supports(Feature.COMPILATION):
        plan = replace(plan, compile=False, compile_loss=False)
    if not model.supports(Feature.CHUNKED_MLP):
        plan = replace(plan, mlp_chunk=None)
    return plan


def inference_precision(asked: str, hardware: Hardware, weight_bytes: int) -> str:
    """Returns the precision for a model that doesn't train.

    On a CPU it is fp32 while the model is small, because a reply then doesn't depend on what it is batched with.
    """
    if asked in ("fp32", "bf16", "fp16"):
        return asked
    if hardware.kind == "cpu":
        return "fp32" if 8 * weight_bytes < hardware.memory else "bf16"
    return "bf16" if "bf16" in hardware.dtypes else "fp16"
