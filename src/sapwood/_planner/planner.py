"""Resolves every speed and memory `auto` to the fastest choice that fits. None of them changes the result."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from sapwood._config.parallel_dims import ParallelDims
from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._config.values import size_in_bytes
from sapwood._errors import Refused
from sapwood._models.causal_lm import CausalLM, Feature
from sapwood._models.execution import DTYPES
from sapwood._planner.hardware import Hardware
from sapwood._planner.memory import ForestLoad, Memory, MemoryModel
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.sampling import SamplingLoad, WeightCopies, plan_sampling

_STEPS_THAT_REPAY_COMPILING = 50
_MLP_CHUNKS = (None, 4096, 512)
_OFFLOADS = ("none", "activations", "optimizer", "all")


@dataclass(frozen=True)
class Workload:
    """What the planner needs to know about the data."""

    longest: int  # the most tokens that must share a forest
    step_tokens: int  # in a large step
    mean_length: float
    steps: int | None
    run_tokens: int | None
    computed: float = 1.0  # the share of tokens that is left after sharing
    predicting: float = 1.0  # the largest share of a forest's nodes that have targets
    sampling: SamplingLoad | None = None  # on all devices together
    logit_copies: int = 1  # that the objective holds of each chunk
    other_bytes: Callable[[Plan, ForestLoad], float] = lambda *_: 0  # on a device, for models that don't train


@dataclass(frozen=True)
class PlanEstimate:
    """A plan with the memory that it needs, and the memory that there is."""

    plan: Plan
    memory: Memory
    host_memory: int  # for each rank
    limit: int | None  # of a device; nothing if the user has lifted it
    host_limit: int | None  # for each rank

    @property
    def between_steps(self) -> int:
        return int(self.memory.weights + self.memory.optimizer + self.memory.reserve)

    @property
    def peak(self) -> int:
        """In a step, or while it generates."""
        return max(self.memory.total, self.between_steps + self.plan.sampling.total_bytes if self.plan.sampling else 0)

    @property
    def fits(self) -> bool:
        within_host = self.host_limit is None or self.host_memory <= self.host_limit
        return self.limit is None or (self.peak <= self.limit and within_host)


def choose_plan(
    config: Config, hardware: Hardware, layout: ParallelDims, stats: ParamStats, work: Workload, frugal: bool = False
) -> PlanEstimate:
    """The fastest plan that fits, or else the smallest. `frugal` tries only the smallest, to learn if any fits."""
    is_cpu, asked = hardware.kind == "cpu", config.memory.limit
    ranks_here = min(layout.devices, hardware.count)
    limit = hardware.memory // (ranks_here if is_cpu else 1) if asked in ("auto", "none") else size_in_bytes(asked)
    host_limit = hardware.host_memory and hardware.host_memory // ranks_here
    most_nodes = min(-(-work.step_tokens // layout.dp_size) + work.longest, work.step_tokens)
    tried = []
    for plan in sorted(
        _candidates(config, hardware, layout, stats.model, work, frugal), key=partial(slowness, hardware)
    ):
        nodes = max(min(plan.micro_tokens, most_nodes), work.longest)
        load = ForestLoad(nodes, work.longest, work.predicting, accumulates=work.step_tokens > nodes)
        model = MemoryModel(stats, config.optimizer.name, plan, load)
        memory = model.on_device(hardware.kind)
        more_logits = (work.logit_copies - 1) * model.logit_chunk()
        memory = replace(
            memory, weights=memory.weights + work.other_bytes(plan, load), logits=memory.logits + more_logits
        )
        tried.append(PlanEstimate(plan, memory, model.on_host(), limit, host_limit))
        if work.sampling:
            tried[-1] = _with_sampling(config, hardware, stats.model, work.sampling, tried[-1], model.weight_copies())
        if tried[-1].fits:
            break
    best = tried[-1] if tried[-1].fits else min(tried, key=lambda one: one.peak)
    return replace(best, limit=None) if asked == "none" else best


def _with_sampling(
    config: Config, hardware: Hardware, model: CausalLM, load: SamplingLoad, found: PlanEstimate, copies: WeightCopies
) -> PlanEstimate:
    plan, room = found.plan, (found.limit or 0) - found.between_steps
    load = load._replace(replies=-(-load.replies // plan.layout.devices))
    sampling = plan_sampling(config, hardware, model, DTYPES[plan.dtype].itemsize, load, room, copies)
    return replace(found, plan=replace(plan, sampling=sampling))


def slowness(hardware: Hardware, plan: Plan) -> float:
    """Rough costs. Only their order matters for a choice."""
    overhead = 64 if hardware.kind == "cpu" else 256  # tokens' worth, for each forest
    if plan.layout.weight_shards > 1 and not plan.keep_gathered:
        overhead *= 4
    factor = {"none": 1, "selective": 1.08, "full": 1.35}[plan.recompute] * (1 + overhead / plan.micro_tokens)
    factor *= 1.25 + 64 / plan.mlp_chunk if plan.mlp_chunk else 1
    factor *= 1 + 16 / plan.logit_chunk
    return factor * (1.15 if plan.offloads("activations") else 1) * (1.5 if plan.offloads("optimizer") else 1)


def _fixed_choices(config: Config, hardware: Hardware, layout: ParallelDims, model: CausalLM, work: Workload) -> Plan:
    """Those that don't trade speed for memory."""
    precision = _precision(config, hardware)
    attention = _attention(config, hardware, precision)
    _refuse_what_it_lacks(config, layout, model)
    compiles = _compiles(config, hardware, precision, work)
    plan = Plan(
        layout=layout,
        precision=precision,
        micro_tokens=0,
        attention=attention,
        compile=compiles,
        compile_loss=compiles,
        # Before Ampere a loop over the experts is better than Triton, which uses no tensor cores there.
        grouped_experts=model.config.has_experts and (compiles or hardware.flash),
        fused_recurrence=model.config.has_scans and hardware.flash and precision != "fp32" and bool(find_spec("fla")),
        shares_prefixes=config.batch.share_prefixes,
        trained_dtype=config.optimizer.dtype,
        is_nf4=config.is_quantized,
        peak_flops=hardware.peak(precision),
    )
    return limited_to(model, plan)


def limited_to(model: CausalLM, plan: Plan) -> Plan:
    """The plan without the ways to speed that the model lacks."""
    without: dict[Feature, dict[str, Any]] = {
        Feature.SHARED_PREFIXES: {"shares_prefixes": False},
        Feature.ATTENTION_KERNELS: {"attention": "transformers"},
        Feature.COMPILATION: {"compile": False, "compile_loss": False},
        Feature.CHUNKED_MLP: {"mlp_chunk": None},
    }
    for feature, changes in without.items():
        plan = plan if model.supports(feature) else replace(plan, **changes)
    return plan


def _candidates(
    config: Config, hardware: Hardware, layout: ParallelDims, model: CausalLM, work: Workload, frugal: bool
) -> Iterator[Plan]:
    """Every combination of the choices that trade speed for memory. Each list runs from fastest to smallest."""
    memory, is_cpu = config.memory, hardware.kind == "cpu"
    fixed = _fixed_choices(config, hardware, layout, model, work)
    if memory.offload in ("activations", "all") and memory.recompute not in ("auto", "full"):
        raise Refused(f"memory.offload={memory.offload} moves the inputs that memory.recompute=full keeps. Use that.")
    smallest_if_frugal: list[Sequence[Any]] = [
        _micro_token_choices(config, is_cpu, layout, work),
        ("none", "selective", "full") if memory.recompute == "auto" else [memory.recompute],
        (512, 128) if is_cpu else (4096, 1024, 256),  # rows of logits at a time
        (True, False) if config.lora and layout.replicas * layout.weight_shards > 1 else [False],  # keep_gathered
    ]
    offloads = _OFFLOADS if hardware.kind in ("cuda", "xpu") else _OFFLOADS[:1]
    mlp_chunks = _MLP_CHUNKS if model.supports(Feature.CHUNKED_MLP) else _MLP_CHUNKS[:1]
    choices: list[Sequence[Any]] = [
        *(choice[-1:] if frugal else choice for choice in smallest_if_frugal),
        offloads if memory.offload == "auto" else [memory.offload],
        mlp_chunks if memory.mlp_chunk == "auto" else [None if memory.mlp_chunk == "none" else memory.mlp_chunk],
    ]
    for size, recompute, logit_chunk, keep_gathered, offload, chunk in itertools.product(*choices):
        is_pointless = memory.mlp_chunk == "auto" and chunk is not None and (chunk >= size or recompute == "selective")
        if (recompute == "full" or offload in ("none", "optimizer")) and not is_pointless:
            chosen = {"recompute": recompute, "offload": offload, "mlp_chunk": chunk, "keep_gathered": keep_gathered}
            yield replace(fixed, micro_tokens=size, logit_chunk=logit_chunk, **chosen)


def _micro_token_choices(config: Config, is_cpu: bool, layout: ParallelDims, work: Workload) -> list[int]:
    """From room for the longest example's relatives beside it, down to that example alone."""
    if config.batch.micro_tokens != "auto":
        return [config.batch.micro_tokens]
    # A CPU gains from more room only if each forest gathers the weights.
    room_on_cpu = 4096 if layout.weight_shards > 1 and not config.lora else 1024
    sizes = [work.longest + (room_on_cpu if is_cpu else 8192 * layout.ranks_per_forest)]
    while sizes[-1] > max(work.longest, 128):
        sizes.append(max(sizes[-1] * 3 // 4, work.longest))
    return list(dict.fromkeys(_evened(size, work, layout.dp_size) for size in sizes))


def _evened(size: int, work: Workload, dp_size: int) -> int:
    """Examples of one length are dealt evenly, so a forest needs room for no more than its share of them."""
    if work.mean_length < work.longest:
        return size
    examples = math.ceil(work.step_tokens / work.longest / dp_size)
    forests = math.ceil(examples / (size // work.longest))
    return size if forests == 1 else math.ceil(examples / forests) * work.longest


def _compiles(config: Config, hardware: Hardware, precision: str, work: Workload) -> bool:
    if config.compile != "auto":
        return config.compile
    repays = (work.steps or _STEPS_THAT_REPAY_COMPILING) >= _STEPS_THAT_REPAY_COMPILING
    return (hardware.flash and repays) or (precision.startswith("fp8") and hardware.kind != "cpu")


def _refuse_what_it_lacks(config: Config, layout: ParallelDims, model: CausalLM) -> None:
    settings = [
        ("parallel.tensor or parallel.context", layout.ranks_per_forest > 1, Feature.SHARDED_FORESTS),
        ("compile", config.compile is True, Feature.COMPILATION),
        ("fp8", config.precision.startswith("fp8"), Feature.LOW_BIT_PROJECTIONS),
        ("lora.quantize", config.is_quantized, Feature.LOW_BIT_PROJECTIONS),
        ("lora.dropout", bool(config.lora and config.lora.dropout), Feature.LORA_DROPOUT),
        ("memory.mlp_chunk", isinstance(config.memory.mlp_chunk, int), Feature.CHUNKED_MLP),
        ("attention", config.attention != "auto", Feature.ATTENTION_KERNELS),
    ]
    for name, is_asked, feature in settings:
        if is_asked and not model.supports(feature):
            raise Refused(f"{name} can't be used: {model.why_limited()}.")


def _precision(config: Config, hardware: Hardware) -> str:
    """A CPU can do any of them, if slowly."""
    wide = "fp16" if hardware.kind != "cpu" and "fp16" in hardware.dtypes else "fp32"
    best = "bf16" if "bf16" in hardware.dtypes else wide
    needs_bf16 = config.optimizer.dtype == "bf16"
    precision = config.precision if config.precision != "auto" else "bf16" if needs_bf16 else best
    if hardware.kind != "cpu" and precision.removesuffix("_rowwise") not in hardware.dtypes:
        also = " and optimizer.name=adamw8bit in place of optimizer.dtype=bf16" if needs_bf16 and best != "bf16" else ""
        raise Refused(
            f"The {hardware.name} has no {precision} arithmetic. Use precision={best}, which auto picks{also}."
        )
    return precision


def _attention(config: Config, hardware: Hardware, precision: str) -> str:
    can = hardware.flash and precision != "fp32"
    if config.attention == "flash" and not can:
        raise Refused(f"The flash kernels don't run on the {hardware.name} in {precision}. Use attention=tiled.")
    return "flash" if can and config.attention != "tiled" else "tiled"


def inference_precision(asked: str, hardware: Hardware, weight_bytes: int) -> str:
    """On a CPU, fp32 while the model is small: a reply then doesn't depend on what it is batched with."""
    if asked in ("fp32", "bf16", "fp16"):
        return asked
    if hardware.kind == "cpu":
        return "fp32" if 8 * weight_bytes < hardware.memory else "bf16"
    return "bf16" if "bf16" in hardware.dtypes else "fp16"
