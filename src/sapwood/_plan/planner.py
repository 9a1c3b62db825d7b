"""Resolves every speed and memory `auto` to the fastest choice that fits. None of them changes the result."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sapwood._config.layout import Layout
from sapwood._config.plan import Plan
from sapwood._config.schema import Config
from sapwood._config.values import size_in_bytes
from sapwood._errors import Refused
from sapwood._model.foreign import LACKS, Foreign
from sapwood._plan.census import Census
from sapwood._plan.hardware import Hardware
from sapwood._plan.memory import ForeignMemory, Load, Memory, MemoryModel

_STEPS_THAT_REPAY_COMPILING = 50
_MLP_CHUNKS = (None, 4096, 512)
_OFFLOADS = ("none", "activations", "optimizer", "all")


@dataclass(frozen=True)
class Work:
    """What the planner needs to know about the data."""

    longest: int  # the most tokens that must share a forest
    step_tokens: int  # in a large step
    mean_length: float
    steps: int | None
    run_tokens: int | None
    computed: float = 1.0  # the share of tokens that is left after sharing
    predicting: float = 1.0  # the largest share of a forest's nodes that have targets


@dataclass(frozen=True)
class Assessment:
    plan: Plan
    memory: Memory
    host_memory: int  # for each rank
    limit: int | None  # of a device; nothing if the user has lifted it
    host_limit: int | None  # for each rank

    @property
    def fits(self) -> bool:
        within_host = self.host_limit is None or self.host_memory <= self.host_limit
        return self.limit is None or (self.memory.total <= self.limit and within_host)


def assess(
    config: Config, hardware: Hardware, layout: Layout, census: Census, work: Work, frugal: bool = False
) -> Assessment:
    """The fastest plan that fits, or else the smallest. `frugal` tries only the smallest, to learn if any fits."""
    is_cpu, asked = hardware.kind == "cpu", config.memory.limit
    ranks_here = min(layout.devices, hardware.count)
    limit = hardware.memory // (ranks_here if is_cpu else 1) if asked in ("auto", "none") else size_in_bytes(asked)
    host_limit = hardware.host_memory and hardware.host_memory // ranks_here
    most_nodes = min(-(-work.step_tokens // layout.streams) + work.longest, work.step_tokens)
    tried = []
    for plan in sorted(_candidates(config, hardware, layout, census, work, frugal), key=partial(slowness, hardware)):
        nodes = max(min(plan.micro_tokens, most_nodes), work.longest)
        load = Load(nodes, work.longest, work.predicting, accumulates=work.step_tokens > nodes)
        model = (ForeignMemory if isinstance(census.model, Foreign) else MemoryModel)(census, config, plan, load)
        tried.append(Assessment(plan, model.on_device(hardware.kind), model.on_host(), limit, host_limit))
        if tried[-1].fits:
            break
    best = tried[-1] if tried[-1].fits else min(tried, key=lambda one: one.memory.total)
    return replace(best, limit=None) if asked == "none" else best


def slowness(hardware: Hardware, plan: Plan) -> float:
    """Rough costs. Only their order matters for a choice."""
    overhead = 64 if hardware.kind == "cpu" else 256  # tokens' worth, for each forest
    if plan.layout.weight_shards > 1 and not plan.keep_gathered:
        overhead *= 4
    factor = {"none": 1, "selective": 1.08, "full": 1.35}[plan.recompute] * (1 + overhead / plan.micro_tokens)
    factor *= 1.25 + 64 / plan.mlp_chunk if plan.mlp_chunk else 1
    factor *= 1 + 16 / plan.logit_chunk
    return factor * (1.15 if plan.offloads("activations") else 1) * (1.5 if plan.offloads("optimizer") else 1)


def _candidates(
    config: Config, hardware: Hardware, layout: Layout, census: Census, work: Work, frugal: bool
) -> Iterator[Plan]:
    memory, is_cpu = config.memory, hardware.kind == "cpu"
    precision = _precision(config, hardware)
    first = Plan(layout, precision, 0, _attention(config, hardware, precision), peak_rate=hardware.peak(precision))
    first = replace(first, shares_prefixes=config.batch.share_prefixes)
    if isinstance(census.model, Foreign):
        _refuse_what_it_lacks(config, layout, census.model.reason)
        first = replace(first, attention="transformers", shares_prefixes=False)
        memory = memory.model_copy(update={"mlp_chunk": "none"})
    else:
        compiles = _compiles(config, hardware, first, work)
        has_experts = any(layer.experts for layer in census.model.shape.layers)
        # No graph can hold a loop over experts. Before Ampere the loop is better: Triton uses no tensor cores there.
        groups = has_experts and (compiles or hardware.flash)
        first = replace(first, compile=compiles, compile_loss=compiles, grouped_experts=groups)
    if memory.offload in ("activations", "all") and memory.recompute not in ("auto", "full"):
        raise Refused(f"memory.offload={memory.offload} moves the inputs that memory.recompute=full keeps. Use that.")
    # Room for the longest example's relatives beside it. A CPU gains from more only if each forest gathers the weights.
    room_on_cpu = 4096 if layout.weight_shards > 1 and not config.lora else 1024
    sizes = [work.longest + (room_on_cpu if is_cpu else 8192 * layout.per_forest)]
    while sizes[-1] > max(work.longest, 128):
        sizes.append(max(sizes[-1] * 3 // 4, work.longest))
    sizes = list(dict.fromkeys(_evened(size, work, layout.streams) for size in sizes))
    # Each from the fastest to the smallest.
    options: list[Sequence[Any]] = [
        sizes if config.batch.micro_tokens == "auto" else [config.batch.micro_tokens],
        ("none", "selective", "full") if memory.recompute == "auto" else [memory.recompute],
        (512, 128) if is_cpu else (4096, 1024, 256),
        (True, False) if config.lora and layout.replicas * layout.weight_shards > 1 else [False],
    ]
    options = [option[-1:] if frugal else option for option in options] + [
        _OFFLOADS[: 4 if hardware.kind in ("cuda", "xpu") else 1] if memory.offload == "auto" else [memory.offload],
        _MLP_CHUNKS if memory.mlp_chunk == "auto" else [None if memory.mlp_chunk == "none" else memory.mlp_chunk],
    ]
    for size, recompute, logit_chunk, keep_gathered, offload, chunk in itertools.product(*options):
        is_pointless = memory.mlp_chunk == "auto" and chunk is not None and (chunk >= size or recompute == "selective")
        if (recompute == "full" or offload in ("none", "optimizer")) and not is_pointless:
            choices = {"recompute": recompute, "offload": offload, "mlp_chunk": chunk, "keep_gathered": keep_gathered}
            yield replace(first, micro_tokens=size, logit_chunk=logit_chunk, **choices)


def _evened(size: int, work: Work, streams: int) -> int:
    """Examples of one length are dealt evenly, so a forest needs room for no more than its share of them."""
    if work.mean_length < work.longest:
        return size
    examples = math.ceil(work.step_tokens / work.longest / streams)
    forests = math.ceil(examples / (size // work.longest))
    return size if forests == 1 else math.ceil(examples / forests) * work.longest


def _compiles(config: Config, hardware: Hardware, plan: Plan, work: Work) -> bool:
    if config.compile != "auto":
        return config.compile
    repays = (work.steps or _STEPS_THAT_REPAY_COMPILING) >= _STEPS_THAT_REPAY_COMPILING
    return (hardware.flash and repays) or (plan.is_fp8 and hardware.kind != "cpu")


def _refuse_what_it_lacks(config: Config, layout: Layout, reason: str) -> None:
    asked = {
        "parallel.tensor or parallel.context": layout.per_forest > 1,
        "compile": config.compile is True,
        "fp8": config.precision.startswith("fp8"),
        "lora.quantize": config.is_quantized,
        "lora.dropout": config.lora and config.lora.dropout,
        "memory.mlp_chunk": isinstance(config.memory.mlp_chunk, int),
        "attention": config.attention != "auto",
    }
    if lacking := next((name for name, is_asked in asked.items() if is_asked), None):
        raise Refused(
            f"{lacking} can't be used: because of {reason}, this model trains through its transformers class, "
            f"which lacks {LACKS}."
        )


def _precision(config: Config, hardware: Hardware) -> str:
    """A CPU can do any of them, if slowly."""
    wide = "fp16" if hardware.kind != "cpu" and "fp16" in hardware.formats else "fp32"
    best = "bf16" if "bf16" in hardware.formats else wide
    needs_bf16 = config.optimizer.dtype == "bf16"
    precision = config.precision if config.precision != "auto" else "bf16" if needs_bf16 else best
    if hardware.kind != "cpu" and precision.removesuffix("_rowwise") not in hardware.formats:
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
    return "bf16" if "bf16" in hardware.formats else "fp16"


def learning_rate(config: Config, width: int, has_pairs: bool = False) -> float:
    """From the model and the kind of training alone, so that it is the same on any hardware."""
    if config.optimizer.lr != "auto":
        return config.optimizer.lr
    if config.init == "random":
        return min(0.6 / width, 3e-3)
    if has_pairs:
        return 2e-5 if config.lora else 1e-6
    return 2e-4 if config.lora else 2e-5
