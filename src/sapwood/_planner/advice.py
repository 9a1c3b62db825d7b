"""Puts a plan into words: why each choice was made, how long the run takes, and what would make it fit."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from sapwood._config.schema import Memory
from sapwood._config.values import Auto
from sapwood._console import size
from sapwood._errors import Refused
from sapwood._planner.corrections import Measurement
from sapwood._planner.estimate import PlanEstimate
from sapwood._planner.hardware import GIB, Hardware
from sapwood._planner.settings import PlanSettings
from sapwood._planner.timing import calibration
from sapwood._planner.workload import Workload

_MAX_SUGGESTIONS = 6
_TIME_SPREAD = (0.8, 1.5)  # the range of real times, relative to the modelled one
_MEASURED_TIME_SPREAD = (0.8, 1.2)
_ATTENTION_REASONS = {
    "flash": "variable-length flash, or FlexAttention for what that can't express; checked at the start",
    "tiled": "tiles of queries against the keys they see, in memory linear in length",
}


@dataclass(frozen=True)
class Suggestion:
    """Settings with which a run would fit, as `key=value` overrides."""

    overrides: tuple[str, ...]
    changes_result: bool
    is_tight: bool = False  # whether it then fits by less than the memory model's error


_Ladder = list[Suggestion]  # one kind of change, from its mildest form to its strongest


def reasons(
    settings: PlanSettings, hardware: Hardware, estimate: PlanEstimate, work: Workload
) -> dict[str, tuple[object, str]]:
    """Returns, for each setting that the planner resolves, its value and the reason for that value."""
    plan = estimate.plan
    precision_reasons = {
        "bf16": f"the {hardware.name} is fastest in it",
        "fp16": f"the {hardware.name} has no bf16; the loss is scaled",
        "fp32": f"the {hardware.name} is no faster in bf16",
    }
    compile_reason = "the run repays it" if plan.compile else "it wouldn't repay its time"
    memory_reason = "needed to fit with room to spare"
    if not estimate.fits or estimate.is_tight:
        memory_reason = "needed to fit" if estimate.fits else "the least memory"
    size_reason = "the fastest size that fits" if estimate.fits else memory_reason
    # Each choice is what was asked for, what was chosen, and why `auto` would choose it.
    choices = {
        "precision": (settings.precision, plan.precision, precision_reasons.get(plan.precision, "")),
        "attention": (settings.attention, plan.attention, _ATTENTION_REASONS.get(plan.attention, "its own")),
        "compile": (settings.compile, plan.compile, compile_reason),
        "batch.micro_tokens": (settings.micro_tokens, plan.micro_tokens, size_reason),
        "memory.recompute": (settings.memory.recompute, plan.recompute, memory_reason),
        "memory.offload": (settings.memory.offload, plan.offload, memory_reason),
        "memory.mlp_chunk": (settings.memory.mlp_chunk, plan.mlp_chunk or "none", memory_reason),
    }

    explained: dict[str, tuple[object, str]] = {}
    for key, (asked, value, reason) in choices.items():
        if asked != "auto":
            explained[key] = (value, "as set")
        elif value == "none":
            explained[key] = (value, "not needed")
        else:
            explained[key] = (value, reason)

    if sampling := plan.sampling:
        if not sampling.holds_weights and sampling.weight_bytes:
            caveat = "weights are gathered for each token, which is slow"
        else:
            caveat = "fewer if the prompts are long"
        when = "for each engine" if estimate.snapshots else "between steps"
        explained["sampling.batch"] = (sampling.rows, f"in at most {size(sampling.total_bytes)} {when}; {caveat}")
    if estimate.snapshots:
        explained["grpo.staleness"] = (settings.staleness, f"as set; {about_snapshots(estimate)}")
    if settings.qat:
        if plan.keeps_rounded:
            explained["qat"] = (settings.qat, "as set; the weights are rounded once a step")
        else:
            explained["qat"] = (settings.qat, "as set; to fit, the weights are rounded again in each pass")
        if settings.precision == "auto" and plan.precision == "fp32" and hardware.kind != "cpu":
            explained["precision"] = (plan.precision, f"the {hardware.name} has no bf16, and qat can't use fp16")
    if plan.overlaps_tensor or plan.overlaps_experts:
        explained["parallel.overlap"] = (True, "as set" if plan.is_overlap_required else "matmuls can hide traffic")
    if plan.is_fp8 and hardware.kind == "cpu":
        explained["precision"] = (plan.precision, "as set; a CPU only emulates it, which is slow and meant for tests")
    return explained


def about_snapshots(estimate: PlanEstimate) -> str:
    """Returns a clause on the memory of the engines that sample ahead of training."""
    sampling = estimate.plan.sampling
    assert sampling
    return (
        f"{estimate.snapshots} engines last through the steps, "
        f"each with {size(sampling.weight_bytes)} of whole weights and up to {size(sampling.bytes)} of cache"
    )


def time_range(
    hardware: Hardware, estimate: PlanEstimate, work: Workload, measurement: Measurement | None
) -> tuple[list[float] | None, str]:
    """Returns a low and a high forecast of the whole run's seconds, and what they assume.

    If there can be no forecast, it returns None and the reason. A `measurement` has corrected the estimate already.
    """
    plan = estimate.plan
    factor = 1 if measurement else calibration(hardware, plan)
    if not factor:
        return None, f"no {plan.precision} rate is known for the {hardware.name}"
    if work.steps is None:
        return None, "give data.train or steps to say how long the run is"

    spreads = _MEASURED_TIME_SPREAD if measurement and not measurement.not_measured else _TIME_SPREAD
    seconds = [work.steps * estimate.total_seconds * factor * spread for spread in spreads]
    source = "the matrix rate just measured" if hardware.kind == "cpu" else f"the {hardware.name}'s {plan.dtype} peak"
    caveat = ", without the sampling" if work.sampling else ""
    if work.sampled_step:
        refills = " and every step refills once" if work.sampled_step.draws > 1 else ""
        share = estimate.sampling_seconds / estimate.total_seconds
        caveat = f"; {share:.0%} is sampling, if every reply reaches its limit{refills}; your own code isn't counted"
    origin = measurement.source if measurement else f"modelled from {source}"
    return seconds, origin + caveat


def suggestions(
    settings: PlanSettings, hardware: Hardware, devices: int, longest: int, fits: Callable[..., bool]
) -> list[Suggestion]:
    """Returns the smallest changes with which a run would fit. Those that keep its result come first.

    `fits` plans the run again with the overrides that it is given, and says whether it then fits.
    """
    candidates = [
        _auto_ladder(settings.memory, settings.micro_tokens),
        *_layout_ladders(settings.parallel_replicas, settings.parallel_context, settings.parallel_tensor, devices),
        *_hardware_ladders(hardware, devices),
        _ladder((f"grpo.staleness={steps}" for steps in reversed(range(settings.staleness))), changes_result=True),
        *_result_changing_ladders(settings.precision, settings.lora_rank, settings.lora_quantize, longest),
    ]
    ladders = [ladder for ladder in candidates if ladder]
    strongest_only = [ladder[-1:] for ladder in ladders]

    # Try one kind of change at a time, then two together, and then three in their strongest forms.
    for count, choices in [(1, ladders), (2, ladders), (3, strongest_only)]:
        fitting = []
        for combination in itertools.combinations(choices, count):
            if suggestion := _first_fit(combination, fits):
                fitting.append(suggestion)
        if fitting:
            return sorted(fitting, key=lambda suggestion: suggestion.changes_result)[:_MAX_SUGGESTIONS]
    return []


def _first_fit(ladders: Iterable[_Ladder], fits: Callable[..., bool]) -> Suggestion | None:
    """Returns the first combination of one change from each ladder that fits, or None if none does."""
    for changes in itertools.product(*ladders):
        overrides = tuple(override for change in changes for override in change.overrides)
        try:
            if fits(*overrides):
                return Suggestion(overrides, any(change.changes_result for change in changes))
        except Refused:
            continue
    return None


def _ladder(changes: Iterable[str], changes_result: bool = False) -> _Ladder:
    """Returns a suggestion for each change, which is one or more overrides with spaces between them."""
    return [Suggestion(tuple(change.split()), changes_result) for change in changes]


def _auto_ladder(memory: Memory, micro_tokens: int | Auto) -> _Ladder:
    """Returns the changes that leave to the planner what the user has fixed: each setting alone, and then all."""
    asked = {
        "memory.recompute": memory.recompute,
        "memory.offload": memory.offload,
        "memory.mlp_chunk": memory.mlp_chunk,
        "batch.micro_tokens": micro_tokens,
    }
    changes = [f"{key}=auto" for key, value in asked.items() if value != "auto"]
    if len(changes) > 1:
        changes.append(" ".join(changes))
    return _ladder(changes)


def _layout_ladders(replicas: int, context: int, tensor: int, devices: int) -> Iterator[_Ladder]:
    """Yields the changes that divide the work further among the same devices."""
    if replicas > 1:
        yield _ladder(["parallel.replicas=1"])
    yield _ladder(f"parallel.context={ranks}" for ranks in (2, 4, 8) if context < ranks <= devices)
    yield _ladder(f"parallel.tensor={ranks}" for ranks in (2, 4, 8) if tensor < ranks <= devices)


def _hardware_ladders(hardware: Hardware, devices: int) -> Iterator[_Ladder]:
    """Yields the changes that ask for more devices, or for more memory on the host."""
    if hardware.kind != "cpu":
        yield _ladder(f"parallel.devices={devices * factor}" for factor in (2, 4, 8, 16, 32, 64, 128))
    if not hardware.host_memory:
        assumed_gib = hardware.host_memory_with(devices) // GIB
        yield _ladder(f"machine.memory={gib}GiB" for gib in (64, 128, 256, 512, 1024, 2048) if gib > assumed_gib)


def _result_changing_ladders(precision: str, lora_rank: int | None, quantize: str, longest: int) -> Iterator[_Ladder]:
    """Yields the changes that save memory but change what is trained. `lora_rank` is None without LoRA."""
    if precision == "fp32":
        yield _ladder(["precision=bf16", "precision=fp16"], changes_result=True)
    if lora_rank is None:
        changes = ["optimizer.name=adamw8bit", "optimizer.dtype=bf16", "lora.rank=16", "lora.rank=16 lora.quantize=nf4"]
        yield _ladder(changes, changes_result=True)
    else:
        if quantize == "none":
            yield _ladder(["lora.quantize=nf4"], changes_result=True)
        lower_ranks = [f"lora.rank={rank}" for rank in (32, 16, 8) if rank < lora_rank]
        yield _ladder(lower_ranks, changes_result=True)
    shorter_lengths = [f"data.max_length={2**power}" for power in range(17, 7, -1) if 2**power < longest]
    yield _ladder(shorter_lengths, changes_result=True)
