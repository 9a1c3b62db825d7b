"""Estimates how long one device takes to sample a step's episodes. The figures are round ones, as for training."""

import math

from sapwood._plan.plan import Plan
from sapwood._planner.hardware import Hardware
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.timing import overlapped, rates_of
from sapwood._planner.workload import SampledStep

# Seconds that a block takes in a decoding pass however few its rows are, replayed from a graph or launched by the host.
_REPLAYED_BLOCK = 5e-5
_EAGER_BLOCK = 5e-4


def sampling_seconds(stats: ParamStats, hardware: Hardware, plan: Plan, step: SampledStep) -> float:
    """Returns the seconds of a usual step's sampling, before any calibration, and without waits for the user's code."""
    sampling = plan.sampling
    assert sampling
    rates = rates_of(hardware, plan)
    devices = plan.layout.devices
    episodes = math.ceil(step.episodes / devices)
    length = round(step.prompt_tokens / step.episodes + step.new_tokens / 2)
    forward_fraction = 1 / 3 if stats.trains_all else 1 / 2
    seconds_per_token = stats.flops.per_token(length) * forward_fraction / rates.head

    passes = math.ceil(episodes / sampling.rows) * step.new_tokens
    weight_bytes = stats.active * plan.itemsize
    cache_bytes = stats.model.cache_shapes().bytes_per_token(plan.itemsize) * length
    reading = (passes * weight_bytes + episodes * step.new_tokens * cache_bytes) / rates.memory
    if not sampling.holds_weights and devices > 1:  # they are gathered for each pass
        reading += passes * weight_bytes / (hardware.link * 1e9)
    computing = episodes * step.new_tokens * seconds_per_token
    launching = passes * len(stats.kind_of_layer) * (_REPLAYED_BLOCK if sampling.graphs else _EAGER_BLOCK)

    decoding = overlapped(max(reading, computing), launching, 0 if sampling.graphs else rates.overlap)
    prefilling = step.prompt_tokens / devices * seconds_per_token
    return step.draws * (prefilling + decoding)
