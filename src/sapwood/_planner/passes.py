"""Estimates the time of the passes that some objectives make without a gradient, before any calibration."""

from dataclasses import replace

from sapwood._plan.plan import Plan
from sapwood._planner.hardware import Hardware
from sapwood._planner.param_stats import ParamStats
from sapwood._planner.timing import rates_of, step_seconds
from sapwood._planner.workload import Workload


def forward_seconds(stats: ParamStats, hardware: Hardware, plan: Plan, work: Workload) -> float:
    """Returns the seconds of a forward pass over a usual step, as its share of a step that recomputes nothing."""
    forward_fraction = 1 / 3 if stats.trains_all else 1 / 2
    plain = replace(plan, recompute="none", offload="none", mlp_chunk=None)
    return forward_fraction * step_seconds(stats, hardware, plain, work)


def reward_seconds(parameters: int, hardware: Hardware, plan: Plan, work: Workload) -> float:
    """Returns the seconds in which reward models of so many parameters score a usual step's episodes.

    They all run on the first device, while the others wait.
    """
    draws = work.sampled_step.draws if work.sampled_step else 1
    return 2 * parameters * draws * work.usual_tokens / rates_of(hardware, plan).head
